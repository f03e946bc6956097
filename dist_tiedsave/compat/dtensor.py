"""torch's DTensor and FSDP2."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch

from dist_tiedsave.compat.base import check_class, check_mentions, imported, instances, loaded, need
from dist_tiedsave.compat.tensors import is_ordinary
from dist_tiedsave.core.errors import UnsupportedError

_TENSOR = "torch.distributed.tensor"
_PLACEMENTS = "torch.distributed.tensor.placement_types"
_FSDP_PARAM = "torch.distributed.fsdp._fully_shard._fsdp_param"
_FSDP_GROUP = f"{_FSDP_PARAM}_group"
_COLLECTIVES = "torch.distributed._functional_collectives"
_GATHERED = "_unsharded_param"


def check() -> None:
    loaded(_TENSOR, "DTensor")
    check_class(_COLLECTIVES, "AsyncCollectiveTensor", "wait")
    loaded(_PLACEMENTS, "_StridedShard")
    check_mentions("torch.distributed.tensor._api", "_local_tensor")
    check_mentions(_PLACEMENTS, "split_factor")
    fsdp2_classes()
    check_class(_FSDP_PARAM, "FSDPParam", "reset_sharded_param")
    check_mentions(_FSDP_PARAM, "sharded_param", "offload_to_cpu", "_module_info", _GATHERED)


def is_dtensor(value: object) -> bool:
    return not is_ordinary(value) and isinstance(value, loaded(_TENSOR, "DTensor"))


def local_tensor(value: Any) -> torch.Tensor:
    """The very tensor that this rank holds. `to_local()` would give a view that autograd tracks."""
    local: torch.Tensor = need(value, "_local_tensor", library="torch")
    return local


def held_here(value: Any) -> Any:
    """A DTensor's local tensor, and any other value as it is."""
    return local_tensor(value) if is_dtensor(value) else value


def own_shard(whole: torch.Tensor, *, like: Any) -> torch.Tensor:
    """A DTensor that is sharded as `like` is. It only slices, so it starts no collective and keeps a subclass."""
    mesh, local = like.device_mesh, whole
    for mesh_dimension, placement in enumerate(like.placements):
        if _is_strided(placement):
            raise UnsupportedError(
                "Quantized optimizer state cannot be cut from a full state dict under tensor parallelism",
                remedy='Save with SHARDED_STATE_DICT, or give fresh=["optimizer"].',
            )
        if placement.is_shard():
            length = local.shape[placement.dim]
            size = math.ceil(length / mesh.size(mesh_dimension))
            start = min(size * mesh.get_local_rank(mesh_dimension), length)
            local = torch.ops.aten.slice.Tensor(local, placement.dim, start, min(start + size, length))
    if type(local) is torch.Tensor:
        local = local.clone()  # a slice would keep the whole alive
    from_local = imported(_TENSOR, "DTensor").from_local
    shard: torch.Tensor = from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())
    return shard.to(like.device)


def replicated_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """A DTensor on the mesh of `like`, of which every rank has all, in this very memory."""
    placements = [imported(_TENSOR, "Replicate")()] * like.device_mesh.ndim
    replicated: torch.Tensor = imported(_TENSOR, "DTensor").from_local(local, like.device_mesh, placements)
    return replicated


def waited_for(value: Any) -> Any:
    """A gathered state dict, in which each gather has ended. Its dicts and tensors are changed in place.

    `full_tensor()` does not wait for the tensors inside a subclass, such as the codes of a quantized one. torch.save
    would write them as far as they have come, and as a class that torch.load refuses.
    """
    while isinstance(value, loaded(_COLLECTIVES, "AsyncCollectiveTensor")):
        value = value.wait()
    if isinstance(value, dict):
        for key, item in list(value.items()):
            if (done := waited_for(item)) is not item:
                value[key] = done
    elif isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__") and not is_dtensor(value):
        for name in value.__tensor_flatten__()[0]:
            setattr(value, name, waited_for(getattr(value, name)))
    return value


def is_cut(placement: Any) -> bool:
    """Whether it splits the dimension `placement.dim`. In newer releases a strided shard denies being a shard."""
    return bool(placement.is_shard()) or _is_strided(placement)


def split_factor(placement: Any) -> int:
    """The number of blocks that a cut splits separately."""
    return int(need(placement, "split_factor", library="torch")) if _is_strided(placement) else 1


def _is_strided(placement: Any) -> bool:
    return isinstance(placement, loaded(_PLACEMENTS, "_StridedShard"))


def fsdp2_classes() -> tuple[type[Any], ...]:
    """What `fully_shard` mixes into a module's class."""
    return loaded("torch.distributed.fsdp", "FSDPModule")


def fsdp2_records(ids: Collection[int]) -> dict[int, Any]:
    """What FSDP2 keeps of each of these parameters, by its id. The module that it wrapped may be above the model."""
    classes = loaded(_FSDP_PARAM, "FSDPParam")
    if not classes or not ids:
        return {}
    found = instances(classes, lambda record: id(vars(record).get("sharded_param")) in ids)
    return {id(record.sharded_param): record for record in found}


def fsdp2_records_of(module: Any) -> list[Any]:
    """The records of the parameters that `fully_shard(module)` has taken."""
    state = need(module, "_get_fsdp_state", library="torch")()
    groups = vars(state).get("_fsdp_param_groups")
    if groups is None:  # older releases have one group at most
        groups = [need(state, "_fsdp_param_group", library="torch")]
    return [record for group in groups if group for record in need(group, "fsdp_params", library="torch")]


def split_record(record: Any, module: torch.nn.Module, name: str, own: torch.Tensor, undo: ExitStack) -> None:
    """Takes one place of a tied parameter out of its record, and gives it one for `own`. Before any forward pass."""
    [group] = instances(loaded(_FSDP_GROUP, "FSDPParamGroup"), lambda g: record in vars(g).get("fsdp_params", ()))
    info = need(record, "_module_info", library="torch")
    places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
    first, *rest = (place for place in places if place != (module, name))
    twin = copy.copy(record)
    twin._module_info, twin.sharded_param = type(info)(module, name), own
    twin.all_gather_outputs, twin._unsharded_inner_tensors = [], []
    # The first forward pass refuses two records with one number.
    twin._orig_param_uid = id(own)
    hook = module.register_load_state_dict_post_hook(lambda *_: notice_new_memory(twin))
    undo.callback(hook.remove)
    undo.callback(setattr, record, "_module_info", info)
    undo.callback(group.fsdp_params.remove, twin)
    record._module_info = type(info)(*first, [owner for owner, _ in rest], [attribute for _, attribute in rest])
    group.fsdp_params.append(twin)


def stray_copy(record: Any) -> torch.Tensor | None:
    """The whole parameter that forward passes use, if it has left the memory that FSDP2 gathers into."""
    whole = vars(record).get(_GATHERED)
    outputs = need(record, "all_gather_outputs", library="torch")
    # A tensor subclass is gathered in its own way, and a DTensor's data is not replaced by an assignment.
    if type(whole) is not torch.nn.Parameter or len(outputs) != 1:
        return None
    if need(record, "_unsharded_inner_tensors", library="torch"):
        return None
    return None if whole.untyped_storage() is outputs[0].untyped_storage() else whole.detach()


def drop_stray_copy(record: Any) -> None:
    """FSDP2 then makes the whole parameter anew, at its next gather."""
    del vars(record)[_GATHERED]


def is_offloaded(record: Any) -> bool:
    return bool(need(record, "offload_to_cpu", library="torch"))


def notice_new_memory(record: Any) -> None:
    """FSDP2 gathers from a flat view of the shard, which it pads and pins. This has it make that view again."""
    with torch.no_grad():
        need(record, "reset_sharded_param", library="torch")()
