"""Traces ZeRO-3's placeholders in an object's state back to the parameters that have the values.

`state_dict()` of a module that was built under `zero.Init` gives an empty tensor for each parameter. That tensor still
shares its memory with the parameter, whose partitions can then be saved and filled in its place. A clone of it does
not, and has no values anywhere.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import deepspeed
from dist_tiedsave.compat.base import instances
from dist_tiedsave.core.errors import UnsupportedError

# How far an object's attributes are searched for modules and parameters.
_DEPTH, _BREADTH = 3, 10_000


def parameters_behind(values: Mapping[str, Any], stateful: object) -> dict[str, nn.Parameter]:
    """The partitioned parameter that each of an object's `values` is, or is a view of, if there is one."""
    if not deepspeed.is_started():
        return {}
    found = {name: value for name, value in values.items() if deepspeed.is_partitioned(value)}
    views = {name: value for name, value in values.items() if name not in found and _is_plain(value)}
    found |= _matched(views, _held_by(stateful, _DEPTH))
    if empty := {name: value for name, value in views.items() if name not in found and _is_empty(value)}:
        found |= _matched(empty, instances((nn.Parameter,), deepspeed.is_partitioned))
    return found


def parameters_to_save(
    values: Mapping[str, Any], stateful: object, models: Sequence[nn.Module]
) -> dict[str, nn.Parameter]:
    """The parameter to save in place of each placeholder. Those of `models` are saved with their models."""
    empty = {name: value for name, value in values.items() if _is_empty(value)}
    if not empty or not deepspeed.is_started():
        return {}
    behind = parameters_behind(empty, stateful)
    in_models = {id(param) for model in models for param in model.parameters()}
    if copies := [name for name in empty if name not in behind]:
        known = in_models | {id(param) for param in behind.values()}
        unsaved = {id(param) for param in _held_by(stateful, _DEPTH) if id(param) not in known and _is_empty(param)}
        if 0 < len(unsaved) <= len(copies) or _could_be_a_model(copies, models):
            raise UnsupportedError(
                f"The state_dict() of {type(stateful).__name__} has copies of ZeRO-3's placeholders, such as "
                f"{copies[0]}, which hold no weights.",
                remedy="Let it give the module's own state_dict() without copying it, or copy the weights inside "
                "deepspeed.zero.GatheredParameters.",
            )
    return {name: param for name, param in behind.items() if id(param) not in in_models}


def refuse_copied_models(models: Sequence[nn.Module]) -> None:
    """copy.deepcopy of a partitioned model gives one that has only the placeholders."""
    if not deepspeed.is_started():
        return
    for model in models:
        copies = [name for name, param in model.named_parameters() if _has_no_elements(param)]
        if copies and _could_be_a_model(copies, models):
            raise UnsupportedError(
                f"This {type(model).__name__} has copies of ZeRO-3's placeholders for parameters, such as "
                f"{copies[0]}, which hold no weights. copy.deepcopy of a partitioned model gives those.",
                remedy="Build it under deepspeed.zero.Init as you build the model, or copy the model before it is "
                "partitioned.",
            )


def _is_empty(value: Any) -> bool:
    """Whether it has the form of a placeholder. A tensor that is really empty may have that too."""
    return _is_plain(value) and value.shape == (0,) and value.is_floating_point()


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def _has_no_elements(param: nn.Parameter) -> bool:
    return deepspeed.full_shape(param) == (0,) if deepspeed.is_partitioned(param) else _is_empty(param)


def _could_be_a_model(empty: Collection[str], models: Sequence[nn.Module]) -> bool:
    """Whether there are as many empty tensors as one of the models has placeholders for what it trains."""
    for model in models:
        trained = [p for p in model.parameters() if p.requires_grad and deepspeed.is_partitioned(p)]
        if 1 < sum(_is_empty(param) and not _has_no_elements(param) for param in trained) <= len(empty):
            return True
    return False


def _matched(views: Mapping[str, torch.Tensor], params: Iterable[nn.Parameter]) -> dict[str, nn.Parameter]:
    by_memory = {_memory(param): param for param in params}
    return {name: by_memory[_memory(view)] for name, view in views.items() if _memory(view) in by_memory}


def _memory(tensor: torch.Tensor) -> Hashable:
    """Not its address, which is 0 for every empty tensor."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _held_by(value: Any, depth: int) -> Iterator[Any]:
    """The partitioned parameters among an object's attributes."""
    if isinstance(value, nn.Module):
        yield from filter(deepspeed.is_partitioned, value.parameters())
    elif isinstance(value, torch.Tensor):
        yield from filter(deepspeed.is_partitioned, [value])
    elif depth:
        for inner in itertools.islice(_contents(value), _BREADTH):
            yield from _held_by(inner, depth - 1)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    return attributes.values()
