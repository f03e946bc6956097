"""The default random number generators of this node's accelerators, of whichever kind."""

from __future__ import annotations

from typing import Any, TypedDict

import torch

# Each is a module of torch, once its plugin is imported.
_KINDS = ("cuda", "xpu", "npu", "mlu", "musa", "hpu", "mps")


class Generators(TypedDict):
    """Those of one kind of device, by number. A model need not be on the `current` one."""

    current: int
    states: list[torch.Tensor]


def device_states() -> dict[str, Generators]:
    """For each kind of device that this process uses. Reading a generator allocates nothing on its device."""
    found = {}
    for kind in _KINDS:
        module = getattr(torch, kind, None)
        if module is not None and getattr(module, "is_initialized", module.is_available)():
            states = [module.get_rng_state(number) for number in range(module.device_count())]
            found[kind] = Generators(current=_current(module), states=states)
    return found


def set_device_states(saved: dict[str, Generators]) -> None:
    """Each device gets the state of its number. The current one gets that of the one that was current."""
    for kind, generators in saved.items():
        module, states = getattr(torch, kind, None), generators["states"]
        if kind not in _KINDS or module is None or not module.is_available():
            continue
        by_number = dict(enumerate(states[: module.device_count()]))
        if generators["current"] < len(states):
            by_number[_current(module)] = states[generators["current"]]
        for number, state in by_number.items():
            module.set_rng_state(state, number)


def _current(module: Any) -> int:
    """Apple's one GPU has no such function."""
    return int(module.current_device()) if hasattr(module, "current_device") else 0
