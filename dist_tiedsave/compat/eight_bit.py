"""The optimizers of bitsandbytes, and the 8-bit ones of torchao. It imports neither."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from dist_tiedsave.compat.base import need
from dist_tiedsave.compat.dtensor import held_here
from dist_tiedsave.core.quantized import LEVELS, Quantized

_BITSANDBYTES = "bitsandbytes.optim."
_BITSANDBYTES_BLOCK = 256


def is_bitsandbytes(optimizer: object) -> bool:
    """Not a subclass from elsewhere, which may do anything, and not AdEMAMix, which stacks two moments."""
    module = type(optimizer).__module__
    return module.startswith(_BITSANDBYTES) and module != f"{_BITSANDBYTES}ademamix"


def is_torchaos(optimizer: object) -> bool:
    return type(optimizer).__module__ == "torchao.optim.adam" and type(optimizer).__name__.endswith("8bit")


def opened(optimizer: object, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """One parameter's state, with each quantized moment as one value. What is in another form stays as it is."""
    if is_torchaos(optimizer):
        return {key: _of_torchao(value) for key, value in state.items()}
    if not is_bitsandbytes(optimizer):
        return state
    found = dict(state)
    for number in "12":
        codes, scales, levels = (found.get(f"{word}{number}") for word in ("state", "absmax", "qmap"))
        if _are_in_blocks(codes, scales, levels, _BITSANDBYTES_BLOCK):
            scales, levels = found.pop(f"absmax{number}"), found.pop(f"qmap{number}")
            found[f"state{number}"] = Quantized(found[f"state{number}"].view(-1), scales, levels, _BITSANDBYTES_BLOCK)
    return found


def _of_torchao(value: Any) -> Any:
    local = held_here(value)
    if type(local).__name__ != "OptimState8bit":
        return value
    codes, scales, levels, block = (need(local, n, library="torchao") for n in ("codes", "scale", "qmap", "block_size"))
    return Quantized(codes.view(-1), scales, levels, block) if _are_in_blocks(codes, scales, levels, block) else value


def _are_in_blocks(codes: Any, scales: Any, levels: Any, block: int) -> bool:
    if not all(type(tensor) is torch.Tensor and tensor.is_contiguous() for tensor in (codes, scales, levels)):
        return False
    is_power_of_two = block & (block - 1) == 0
    shapes = (-(-codes.numel() // block),), (LEVELS,)
    return is_power_of_two and codes.dtype == torch.uint8 and (scales.shape, levels.shape) == shapes


def new_state(optimizer: Any, holder: torch.Tensor, group: int, moments: Collection[str]) -> dict[str, Any]:
    """What the optimizer would make at its first step. It quantizes by the size, and is not changed."""
    if is_torchaos(optimizer):
        new_buffer = need(optimizer, "_new_buffer", library="torchao")
        return {key: new_buffer(holder, key == "exp_avg") for key in moments}
    need(optimizer, "check_overrides", library="bitsandbytes")()
    # Between steps, ZeRO-3 takes the tensors out of their groups.
    params = optimizer.param_groups[group]["params"] or [holder]
    groups = [{**options, "params": params} for options in optimizer.param_groups]
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    position = next((at for at, param in enumerate(params) if param is holder), 0)
    need(twin, "init_state", library="bitsandbytes")(groups[group], holder, group, position)
    state: dict[str, Any] = twin.state[holder]
    return state
