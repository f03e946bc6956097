"""Gives state_dict() and load_state_dict() to what a Checkpointer takes without them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.deepspeed import is_partitioned
from dist_tiedsave.training.state.stateful import leaves


@dataclass(frozen=True)
class PlainDict:
    """Its parameters, and the dicts and lists around them, stay the same objects: an optimizer may step them."""

    values: dict[Any, Any]

    def state_dict(self) -> dict[Any, Any]:
        return dict(self.values)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        _merged(self.values, state)

    def misfits(self, saved: Mapping[str, tuple[int, ...]]) -> list[str]:
        """What is wrong with each parameter that cannot be filled, given the saved shapes. A load skips those."""
        params = {name: p for name, p in leaves(self.values).items() if _is_parameter(p) and not is_partitioned(p)}
        return [
            f"{name} is {saved.get(name, 'absent')} there and {tuple(param.shape)} here"
            for name, param in params.items()
            if saved.get(name) != param.shape
        ]


def _is_parameter(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or (
        isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
    )


def _has_parameter(value: Any) -> bool:
    return any(map(_is_parameter, leaves(value).values()))


def _merged(live: Any, saved: Any) -> Any:
    """`live` with the saved values in it, or else `saved`."""
    if _is_parameter(live):
        if isinstance(saved, torch.Tensor) and saved.shape == live.shape:
            live.detach().copy_(saved.detach())
        return live
    if isinstance(live, dict) and isinstance(saved, dict):
        entries = {key: _merged(live.get(key), value) for key, value in saved.items()}
        entries |= {key: value for key, value in live.items() if key not in saved and _has_parameter(value)}
        live.clear()
        for key, value in entries.items():
            live[key] = value
        return live
    if type(live) in (list, tuple) and type(saved) in (list, tuple) and _has_parameter(live):
        items = [_merged(live[i] if i < len(live) else None, value) for i, value in enumerate(saved)]
        items += filter(_has_parameter, live[len(saved) :])
        if type(live) is list and type(saved) is list:
            live[:] = items
            return live
        return type(saved)(items)
    return live if _has_parameter(live) else saved


@dataclass(frozen=True)
class PlainGenerator:
    generator: torch.Generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["state"])
