"""An optimizer's state as another tool saved it, described by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.names import WRAPPER_ATTRIBUTES
from dist_tiedsave.core.tensors import TensorSpec, whole
from dist_tiedsave.core.views import read
from dist_tiedsave.format.optimizer_record import position_name


@dataclass
class SavedGroup:
    options: dict[str, Any]
    params: list[str]


@dataclass
class SavedOptimizer:
    """A parameter goes by its name in the model, or by `position_name` where the files do not have that."""

    groups: list[SavedGroup]
    # Each parameter's state. A tensor of its own is a TensorSpec, and anything else is the value itself.
    states: dict[str, dict[str, Any]]
    files: list[Path]
    masters: dict[str, TensorSpec] = field(default_factory=dict)
    # The steps and samples so far, and the loss scale, under DeepSpeed's names for them.
    counters: dict[str, Any] = field(default_factory=dict)


def from_state_dict(saved: Any, where: Path, files: list[Path]) -> SavedOptimizer:
    """Takes what torch's state_dict() gives, which has positions, or what FSDP's does, which has names."""
    if not isinstance(saved, Mapping) or not {"param_groups"} <= saved.keys() <= {"param_groups", "state"}:
        raise UnsupportedError(f"{where} was written by an optimizer that has a state_dict() of its own.")
    groups = [
        SavedGroup(options_of(group), [parameter_name(key) for key in group["params"]])
        for group in saved["param_groups"]
    ]
    states = {parameter_name(key): _state(state) for key, state in saved.get("state", {}).items() if state}
    if strays := states.keys() - {name for group in groups for name in group.params}:
        raise UnsupportedError(f"{where} has state that belongs to no parameter, such as {min(strays)}.")
    return SavedOptimizer(groups, states, files)


def nested(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state dict as torch.distributed.checkpoint has it, in the form of an optimizer's own.

    That turns positions into text. A flattened one, as torchtitan's, has `state.<parameter>.<key>` and
    `param_groups.<parameter>.<option>`, and there the parameters with equal options make a group.
    """
    if "param_groups" in saved:
        positions = {str(key): key for group in saved["param_groups"] for key in group["params"]}
        return {**saved, "state": {positions.get(key, key): own for key, own in saved.get("state", {}).items()}}
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for name, value in saved.items():
        part, _, rest = name.partition(".")
        parameter, _, key = rest.rpartition(".")
        if key != "param_names":
            parts.setdefault(part, {}).setdefault(parameter, {})[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for parameter, own in parts["param_groups"].items():
        options = options_of(own)
        groups.setdefault(repr(sorted(options.items())), {**options, "params": []})["params"].append(parameter)
    return {**parts, "param_groups": list(groups.values())}


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _value(value) for key, value in group.items() if key != "params"}


def parameter_name(key: int | str) -> str:
    """DDP's `module.` never reaches an optimizer's names, and a layer may really be called so."""
    if isinstance(key, int):
        return position_name(key)
    return ".".join(part for part in key.split(".") if part == "module" or part not in WRAPPER_ATTRIBUTES)


def _state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor with no dimension is a scalar, such as a count of steps, unless the parameter has none either."""
    state = {key: whole(key, v.detach()) if _is_plain_tensor(v) else v for key, v in saved.items()}
    has_dimensions = any(isinstance(value, TensorSpec) and value.shape for value in state.values())
    return {
        key: _value(value) if key == "step" or (has_dimensions and getattr(value, "shape", None) == ()) else value
        for key, value in state.items()
    }


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _value(value: Any) -> Any:
    return read(value, 0, value.numel).view(value.shape) if isinstance(value, TensorSpec) else value
