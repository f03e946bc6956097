"""FSDP1, with original or flat parameters. Each unit is one flat buffer, cut evenly over its ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import fsdp1 as upstream
from dist_tiedsave.compat.base import instances
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.tensors import Piece, TensorSpec, in_stripe
from dist_tiedsave.engines import plain
from dist_tiedsave.engines.slots import Slot

_TENSOR_PARALLEL = Unrecognised(
    "is under both FSDP1 and tensor parallelism", "Use FSDP2, or pass a gathered state_dict=."
)


def find_wrappers(model: nn.Module) -> list[Any]:
    """The FSDP1 units that own any of the model's parameters, inside it or above it."""
    classes = upstream.wrapper_classes()
    modules = list(model.modules()) if classes else []
    found = [module for module in modules if isinstance(module, classes)]
    if not isinstance(model, classes) and any(map(_looks_flattened, modules)):
        ids = {id(module) for module in modules}
        found = instances(classes, lambda wrapper: any(id(module) in ids for module in wrapper.modules()))
        if not found and any(map(holds_flattened, model.parameters())):
            raise UnsupportedError(
                "FSDP has flattened this model's parameters, but its wrapper cannot be found.",
                remedy="Pass the wrapped model.",
            )
    return [wrapper for wrapper in found if upstream.has_parameters(wrapper)]


def holds_flattened(param: torch.Tensor) -> bool:
    """Whether it is a unit's flat buffer, or a view of one."""
    return upstream.is_flat(param) or upstream.is_flattened(param)


def _looks_flattened(module: nn.Module) -> bool:
    if any(map(upstream.is_flattened, parameters_of(module).values())):
        return True
    # A view stands where a parameter stood. Other modules keep plain tensors too, and the search walks the whole heap.
    return upstream.is_managed(module) and torch.Tensor in map(type, vars(module).values())


def parameters(wrappers: Iterable[Any]) -> dict[int, dict[str, TensorSpec]]:
    """The parameters that the units took, by the id of their module and then by attribute."""
    found: dict[int, dict[str, TensorSpec]] = {}
    for unit in wrappers:
        pairs = list(zip(upstream.members(unit), _cut(unit, upstream.local_shard(unit)), strict=True))
        for member, tensor in pairs:
            found.setdefault(id(member.module), {})[member.name] = tensor
        for member, tensor in pairs:
            for module, name in member.aliases:
                found.setdefault(id(module), {})[name] = tensor
    return found


def buffer_dtypes(wrappers: Iterable[Any]) -> dict[int, torch.dtype]:
    """Mixed precision casts buffers in place. These are the dtypes that they had, by the buffer's id."""
    return {key: dtype for unit in wrappers for key, dtype in upstream.buffer_dtypes(unit).items()}


def reshard(wrappers: Iterable[Any]) -> None:
    """A forward with no backward leaves the root gathered, and the next forward would use that stale copy."""
    for unit in wrappers:
        if upstream.is_gathered(unit):
            upstream.reshard(unit)


def slots(wrappers: Iterable[Any]) -> dict[int, Slot]:
    """A slot for everything of these units that an optimizer may hold, by its id, as if in group 0."""
    found = {}
    for unit in wrappers:
        flat, shard = upstream.flat_parameter(unit), upstream.local_shard(unit)
        found[id(flat)] = Slot(flat, 0, functools.partial(_cut, unit), shard)
        for member, tensor in zip(upstream.members(unit), _cut(unit, shard), strict=True):
            param = member.original
            if param is None:
                continue
            local = tensor.pieces[0].data if tensor.pieces else shard[:0]
            # NO_SHARD leaves the original shapes.
            like = local if upstream.is_sharded(unit) else local.view(tensor.shape)
            found[id(param)] = Slot(param, 0, functools.partial(_like, tensor), like, is_patchy=True)
    return found


def _cut(unit: Any, stripe: torch.Tensor) -> list[TensorSpec]:
    flat = upstream.flat_parameter(unit)
    part, parts = upstream.stripe_position(unit)
    shard_index = ShardIndex(upstream.process_group(unit), part)
    problem = _TENSOR_PARALLEL if upstream.has_tensor_parallelism(unit) else plain.describe(stripe).problem
    tensors = []
    for index, member in enumerate(upstream.members(unit)):
        param = member.original
        tensor = replace(
            in_stripe(member.shape, stripe, member.offset, parts, shard_index),
            key=(id(flat), index) if param is None else id(param),
            trainable=(flat if param is None else param).requires_grad,
        )
        if problem:
            tensor = tensor.refused(problem.cause, problem.remedy)
        elif not member.is_contiguous:
            tensor = tensor.refused(
                "is not contiguous (channels_last?), so FSDP1 holds it in another order", "Pass a gathered state_dict=."
            )
        tensors.append(tensor)
    return tensors


def _like(tensor: TensorSpec, local: torch.Tensor) -> list[TensorSpec]:
    return [replace(tensor, dtype=local.dtype, pieces=tuple(Piece(p.span, local.detach()) for p in tensor.pieces))]
