"""FSDP1, with original or flat parameters. Each unit is one flat buffer, cut evenly over its ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.base import instances, loaded
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.sharding import Seat
from dist_tiedsave.core.tensors import Piece, Tensor, in_stripe
from dist_tiedsave.engines import plain
from dist_tiedsave.engines.slots import Slot


def wrapper_classes() -> tuple[type[Any], ...]:
    return loaded("torch.distributed.fsdp", "FullyShardedDataParallel")


def is_flat(value: object) -> bool:
    return bool(getattr(value, "_is_flat_param", False))


def find_wrappers(model: nn.Module) -> list[Any]:
    """The FSDP1 units that own any of the model's parameters, inside it or above it."""
    classes = wrapper_classes()
    modules = list(model.modules()) if classes else []
    found = [module for module in modules if isinstance(module, classes)]
    if not isinstance(model, classes) and any(map(_looks_flattened, modules)):
        ids = {id(module) for module in modules}
        found = instances(classes, lambda wrapper: any(id(module) in ids for module in wrapper.modules()))
        if not found and any(is_flat(param) or hasattr(param, "_fsdp_flattened") for param in model.parameters()):
            raise UnsupportedError(
                "FSDP has flattened this model's parameters, but its wrapper cannot be found. Pass the wrapped model."
            )
    return [wrapper for wrapper in found if wrapper._handle]


def _looks_flattened(module: nn.Module) -> bool:
    if any(getattr(param, "_fsdp_flattened", False) for param in module._parameters.values()):
        return True
    # A view stands where a parameter stood. Other modules keep plain tensors too, and the search walks the whole heap.
    return "_is_fsdp_managed_module" in vars(module) and torch.Tensor in map(type, vars(module).values())


def parameters(wrappers: Iterable[Any]) -> dict[int, dict[str, Tensor]]:
    """The parameters that the units took, by the id of their module and then by attribute."""
    found: dict[int, dict[str, Tensor]] = {}
    for handle in (wrapper._handle for wrapper in wrappers):
        flat = handle.flat_param
        for info, tensor in zip(flat._param_infos, _cut(handle, _local_shard(flat)), strict=True):
            found.setdefault(id(info.module), {})[info.param_name] = tensor
        for info in flat._shared_param_infos:
            found.setdefault(id(info.module), {})[info.param_name] = found[id(info.prim_module)][info.prim_param_name]
    return found


def buffer_dtypes(wrappers: Iterable[Any]) -> dict[int, torch.dtype]:
    """Mixed precision casts buffers in place. These are the dtypes that they had, by the buffer's id."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    return {
        id(buffer): wrapper._buffer_name_to_orig_dtype[clean]
        for wrapper in wrappers
        if wrapper.mixed_precision.buffer_dtype is not None
        for name, buffer in wrapper.named_buffers()
        if (clean := clean_tensor_name(name)) in wrapper._buffer_name_to_orig_dtype
    }


def reshard(wrappers: Iterable[Any]) -> None:
    """A forward with no backward leaves the root gathered, and the next forward would use that stale copy."""
    for handle in (wrapper._handle for wrapper in wrappers):
        if hasattr(handle.flat_param, "_local_shard") and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
            handle._prefetched = False


def slots(wrappers: Iterable[Any]) -> dict[int, Slot]:
    """A slot for everything of these units that an optimizer may hold, by its id, as if in group 0."""
    found = {}
    for handle in (wrapper._handle for wrapper in wrappers):
        flat = handle.flat_param
        shard = _local_shard(flat)
        found[id(flat)] = Slot(flat, 0, functools.partial(_cut, handle), shard)
        if flat._params is None:
            continue
        for param, tensor in zip(flat._params, _cut(handle, shard), strict=True):
            local = tensor.pieces[0].data if tensor.pieces else shard[:0]
            # NO_SHARD leaves the original shapes.
            like = local if handle.uses_sharded_strategy else local.view(tensor.shape)
            found[id(param)] = Slot(param, 0, functools.partial(_like, tensor), like, is_patchy=True)
    return found


def _local_shard(flat: Any) -> torch.Tensor:
    shard: torch.Tensor = getattr(flat, "_local_shard", flat).data
    return shard


def _cut(handle: Any, stripe: torch.Tensor) -> list[Tensor]:
    flat = handle.flat_param
    parts, part = (handle.world_size, handle.rank) if handle.uses_sharded_strategy else (1, 0)
    problem = plain.describe(stripe).problem
    if any(extension is not None for extension in flat._param_extensions):
        problem = "is under both FSDP1 and tensor parallelism. Use FSDP2, or pass a gathered state_dict=."
    tensors: list[Tensor] = []
    offset = 0
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            index = len(tensors)
            shape, param = tuple(flat._shapes[index]), flat._params[index] if flat._params else flat
            tensor = in_stripe(shape, stripe, offset, parts, Seat(handle.process_group, part))
            tensors.append(
                replace(
                    tensor,
                    key=id(param) if flat._params else (id(flat), index),
                    trainable=param.requires_grad,
                    problem=problem or _layout_problem(flat, index),
                )
            )
        offset += numel
    return tensors


def _layout_problem(flat: Any, index: int) -> str | None:
    if flat._contiguities[index]:
        return None
    return "is not contiguous (channels_last?), so FSDP1 holds it in another order. Pass a gathered state_dict=."


def _like(tensor: Tensor, local: torch.Tensor) -> list[Tensor]:
    return [replace(tensor, dtype=local.dtype, pieces=tuple(Piece(p.span, local.detach()) for p in tensor.pieces))]
