"""torch's FSDP1. A unit is one wrapper, whose handle keeps its parameters in one flat buffer."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.base import Mark, check_class, check_mentions, imported, loaded, need
from dist_tiedsave.compat.modules import Wrapper

_need = functools.partial(need, library="torch")
_FSDP = "torch.distributed.fsdp"
_FLAT_PARAM = f"{_FSDP}._flat_param"

_IS_FLAT = Mark("_is_flat_param", _FLAT_PARAM)
_FLATTENED = Mark("_fsdp_flattened", f"{_FSDP}._common_utils")
_MANAGED = Mark("_is_fsdp_managed_module", f"{_FSDP}._dynamo_utils")
_SYNCED = Mark("_fsdp_synced", f"{_FSDP}._init_utils")
# Set at the first forward pass. Until then the flat parameter is itself the shard.
_LOCAL_SHARD = Mark("_local_shard", _FLAT_PARAM)


@dataclass(frozen=True)
class Member:
    """One original parameter of a unit."""

    module: nn.Module
    name: str
    shape: tuple[int, ...]
    # Where it starts in the whole flat buffer.
    offset: int
    is_contiguous: bool
    # None unless the unit was made with use_orig_params=True.
    original: nn.Parameter | None
    # The other modules that have a tied parameter, each with its name there.
    aliases: list[tuple[nn.Module, str]] = field(default_factory=list)


def check() -> None:
    wrapper_classes()
    check_class(_FLAT_PARAM, "FlatParamHandle", "uses_sharded_strategy", "needs_unshard", "reshard")
    check_mentions(_FLAT_PARAM, "_param_infos", "_shared_param_infos", "_params", "_shapes", "_contiguities")
    check_mentions(_FLAT_PARAM, "_numels_with_padding", "_is_padding_mask", "_param_extensions", "_prefetched")
    for mark in (_IS_FLAT, _FLATTENED, _MANAGED, _SYNCED, _LOCAL_SHARD):
        mark.check()


def wrapper_classes() -> tuple[type[Any], ...]:
    return loaded(_FSDP, "FullyShardedDataParallel")


def wrapper() -> Wrapper:
    return Wrapper(wrapper_classes(), "_fsdp_wrapped_module")


def is_flat(value: object) -> bool:
    return bool(_IS_FLAT.on(value))


def is_flattened(value: object) -> bool:
    """Whether it is a flat buffer, or an original parameter that is now a view of one."""
    return bool(_FLATTENED.on(value))


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP, of either version, has taken the module."""
    return bool(_MANAGED.own(module))


def was_broadcast(buffer: torch.Tensor) -> bool:
    """Whether `sync_module_states` has written rank 0's values into it."""
    return bool(_SYNCED.on(buffer))


def has_parameters(unit: Any) -> bool:
    """The functions below take only units that have parameters, except for `buffer_dtypes`."""
    return _handle(unit) is not None


def _handle(unit: Any) -> Any:
    return _need(unit, "_handle")


def flat_parameter(unit: Any) -> nn.Parameter:
    flat: nn.Parameter = _need(_handle(unit), "flat_param")
    return flat


def local_shard(unit: Any) -> torch.Tensor:
    """This rank's stripe, even while the unit is gathered."""
    flat = flat_parameter(unit)
    shard = _LOCAL_SHARD.on(flat)
    return (flat if shard is None else shard).data


def is_sharded(unit: Any) -> bool:
    return bool(_need(_handle(unit), "uses_sharded_strategy"))


def process_group(unit: Any) -> Any:
    return _need(_handle(unit), "process_group")


def stripe_position(unit: Any) -> tuple[int, int]:
    """The number of this rank's stripe, and how many stripes there are."""
    handle = _handle(unit)
    return (_need(handle, "rank"), _need(handle, "world_size")) if is_sharded(unit) else (0, 1)


def has_tensor_parallelism(unit: Any) -> bool:
    return any(extension is not None for extension in _need(flat_parameter(unit), "_param_extensions"))


def members(unit: Any) -> list[Member]:
    """The unit's parameters, in the order in which they lie in the flat buffer."""
    flat = flat_parameter(unit)
    offsets, offset = [], 0
    for numel, is_padding in zip(_need(flat, "_numels_with_padding"), _need(flat, "_is_padding_mask"), strict=True):
        if not is_padding:
            offsets.append(offset)
        offset += numel
    shapes, contiguous, originals = _need(flat, "_shapes"), _need(flat, "_contiguities"), _need(flat, "_params")
    found = {}
    for index, info in enumerate(_need(flat, "_param_infos")):
        module, name = _need(info, "module"), _need(info, "param_name")
        original = originals[index] if originals else None
        found[id(module), name] = Member(
            module, name, tuple(shapes[index]), offsets[index], contiguous[index], original
        )
    for info in _need(flat, "_shared_param_infos"):
        first = found[id(_need(info, "prim_module")), _need(info, "prim_param_name")]
        first.aliases.append((_need(info, "module"), _need(info, "param_name")))
    return list(found.values())


def is_gathered(unit: Any) -> bool:
    if _LOCAL_SHARD.on(flat_parameter(unit)) is None or not is_sharded(unit):
        return False
    return not _need(_handle(unit), "needs_unshard")()


def computes_with_copy(unit: Any) -> bool:
    """Whether the next forward pass would not see what is written into the shard.

    A forward pass with no backward leaves the root gathered. CPU offload makes the shard a pinned copy of the flat
    parameter, which goes on in the old memory until the end of its first forward pass.
    """
    return is_gathered(unit) or flat_parameter(unit).data_ptr() != local_shard(unit).data_ptr()


def reshard(unit: Any) -> None:
    """Frees any gathered copy, and has the next forward pass begin from the shard."""
    handle = _handle(unit)
    _need(handle, "reshard")(is_gathered(unit))
    _need(handle, "_prefetched")
    handle._prefetched = False


def buffer_dtypes(unit: Any) -> dict[int, torch.dtype]:
    """Mixed precision casts buffers in place. These are the dtypes that they had, by the buffer's id."""
    if unit.mixed_precision.buffer_dtype is None:
        return {}
    clean_name = imported(f"{_FSDP}._common_utils", "clean_tensor_name")
    dtypes = _need(unit, "_buffer_name_to_orig_dtype")
    return {id(buffer): dtypes[clean_name(name)] for name, buffer in unit.named_buffers() if clean_name(name) in dtypes}
