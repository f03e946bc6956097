"""DeepSpeed: ZeRO-3's partitioned parameters, and the master weights and counters of every stage."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat import deepspeed
from dist_tiedsave.compat import deepspeed_optimizers as optimizers
from dist_tiedsave.compat.base import instances
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.tensors import TensorSpec, in_stripe
from dist_tiedsave.engines.slots import NotPortableError, Slot

_ALONE = ShardIndex(None, 0)
_ON_NVME = Unrecognised("is offloaded to NVMe", "Pass state_dict=accelerator.get_state_dict(model).")
_QUANTIZED = Unrecognised("is held quantized by DeepSpeed", "Use trainable_only=True, or pass a gathered state_dict=.")
TRANSPOSED = Unrecognised(
    "is held transposed by ZenFlow under ZeRO-3",
    "Use ZenFlow with ZeRO-2, or pass a gathered state_dict= in which you have transposed every matrix back.",
)


def engine_classes() -> tuple[type[Any], ...]:
    return deepspeed.engine_classes()


def find_engines(model: nn.Module) -> list[Any]:
    """The engines that train any of the model's parameters."""
    if isinstance(model, engine_classes()):
        return [model]
    if not deepspeed.is_started():
        return []
    ids = {id(param) for param in model.parameters()}
    return instances(engine_classes(), lambda e: deepspeed.is_built(e) and any(id(p) in ids for p in e.parameters()))


def parallelism(engine: Any) -> str | None:
    """The kind of parallelism, if any, under which ranks hold different tensors by the same name."""
    if deepspeed.has_experts(engine):
        return "DeepSpeed expert parallelism"
    if deepspeed.pipeline_stages(engine):
        return "DeepSpeed pipeline parallelism"
    splits_weights = deepspeed.model_parallel_size(engine) > 1 and deepspeed.sequence_parallel_size(engine) == 1
    if deepspeed.autotp_size(engine) > 1 or splits_weights:
        return "DeepSpeed tensor parallelism"
    return None


def splits_nothing(engine: Any) -> bool:
    """Whether an engine that is set up for parallelism has only one rank in each group that would split the model."""
    stages = deepspeed.pipeline_stages(engine)
    if deepspeed.autotp_size(engine) > 1 or deepspeed.model_parallel_size(engine) > 1 or stages > 1:
        return False
    sizes = deepspeed.expert_group_sizes(engine)
    return all(size == 1 for size in sizes) and (bool(sizes) or stages == 1)


def holds_transposed(engine: Any) -> bool:
    """ZenFlow transposes every matrix before ZeRO-3 partitions it, and turns it back only for a forward pass."""
    has_optimizer = optimizers.wraps_optimizer(engine.optimizer)
    return deepspeed.is_stage3(engine) and has_optimizer and deepspeed.uses_zenflow(engine)


def describe_transposed(param: Any) -> TensorSpec:
    return TensorSpec("", param.dtype, tuple(reversed(deepspeed.full_shape(param))), placement=TRANSPOSED)


def describe(param: Any) -> TensorSpec:
    """The partition is always current, even while the parameter is gathered, so saving needs no collective."""
    shape, stripe = deepspeed.full_shape(param), deepspeed.partition(param)
    if stripe is None:
        return TensorSpec("", param.dtype, shape, placement=_ON_NVME)
    if deepspeed.is_quantized(stripe) or stripe.dtype != param.dtype:
        return TensorSpec("", param.dtype, shape, placement=_QUANTIZED)
    if not deepspeed.full_numel(param):
        return TensorSpec("", param.dtype, shape)
    return _partition(param, stripe.data)


def _partition(param: Any, stripe: torch.Tensor) -> TensorSpec:
    group, shape = deepspeed.partition_group(param), deepspeed.full_shape(param)
    return in_stripe(shape, stripe, 0, dist.get_world_size(group), ShardIndex(group, dist.get_rank(group)))


@contextmanager
def filling(engines: Sequence[Any], params: Sequence[Any]) -> Iterator[None]:
    """Drops ZeRO-3's gathered copies, which new values would leave stale. Collective."""
    stage3 = [engine.optimizer for engine in engines if deepspeed.is_stage3(engine)]
    for optimizer in stage3:
        optimizers.release_parameters(optimizer)
    for param in params:
        deepspeed.drop_gathered_copy(param)
    yield
    for param in params:
        deepspeed.drop_secondary_copy(param)
    for optimizer in filter(optimizers.wraps_optimizer, stage3):
        optimizers.gather_persistent_parameters(optimizer)


def check_refreshable(optimizer: Any) -> None:
    if not optimizers.can_refresh_masters(optimizer):
        raise UnsupportedError(
            f"The master weights of DeepSpeed's {type(optimizer).__name__} cannot be reached, and its next step would "
            "undo the load.",
            remedy="Nothing was loaded. Load the weights before you make the engine.",
        )


def slots(optimizer: Any) -> list[Slot]:
    """The master weights of one of DeepSpeed's optimizer wrappers."""
    kind = type(optimizer).__name__
    if optimizers.is_on_nvme(optimizer):
        raise NotPortableError("DeepSpeed offloads the optimizer to NVMe (its own resume from there is not exact)")
    if optimizers.uses_zenflow(optimizer):
        raise NotPortableError("DeepSpeed's ZenFlow holds matrices transposed, and has a second optimizer")
    if not type(optimizer).__module__.startswith("deepspeed.runtime."):
        raise NotPortableError(f"{kind} is a subclass of DeepSpeed's optimizer, and may keep its state in another way")
    groups = optimizers.masters(optimizer)
    if groups is None:
        raise NotPortableError(f"DeepSpeed's {kind} keeps its state in a way that is not known here")
    found = []
    for masters in groups:
        if optimizers.is_stage3(optimizer):
            cut = functools.partial(_cut_stage3, masters.params)
        else:
            cut = functools.partial(_cut_flat, _offsets(masters), masters.ranks)
        found.append(Slot(masters.values, masters.group, cut, masters.values.data, is_master=True))
    return found


def _offsets(masters: optimizers.Masters) -> list[tuple[Any, int]]:
    """Each parameter, with where it starts in the whole of the master weights."""
    flat = masters.flat
    if flat is None:
        return [(param, 0) for param in masters.params]
    if any(param.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr() for param in masters.params):
        raise NotPortableError("the parameters have left DeepSpeed's flat buffer")
    # DeepSpeed's own _hp_mapping is wrong under round_robin_gradients; the views are not.
    return [(param, param.storage_offset() - flat.storage_offset()) for param in masters.params]


def check_portable(optimizer: Any) -> None:
    if optimizers.is_partly_offloaded(optimizer):
        raise NotPortableError("DeepSpeed offloads only part of the optimizer")
    if optimizers.uses_muon(optimizer):
        raise NotPortableError("DeepSpeed's Muon state is not element-wise")


def state_was_made(optimizer: Any) -> None:
    if optimizers.keeps_views_of_state(optimizer):
        state = optimizers.inner(optimizer).state
        optimizers.renew_views_of_state(optimizer, now=all(state.get(slot.holder) for slot in slots(optimizer)))


def _cut_flat(members: Sequence[tuple[Any, int]], ranks: Any, stripe: torch.Tensor) -> list[TensorSpec]:
    parts, shard_index = (
        (1, _ALONE) if ranks is None else (dist.get_world_size(ranks), ShardIndex(ranks, dist.get_rank(ranks)))
    )
    return [replace(in_stripe(tuple(p.shape), stripe, offset, parts, shard_index), key=id(p)) for p, offset in members]


def _cut_stage3(params: Sequence[Any], flat: torch.Tensor) -> list[TensorSpec]:
    stripes = flat.detach().split([deepspeed.partition_numel(param) for param in params])
    return [replace(_partition(p, stripe), key=id(p)) for p, stripe in zip(params, stripes, strict=True)]


def counters(engine: Any) -> dict[str, Any]:
    _, scale = optimizers.dynamic_loss_scale(engine.optimizer)
    found: dict[str, Any] = deepspeed.step_counters(engine) | scale
    if autocast := optimizers.autocast_scaler(engine.optimizer):
        found["autocast_scaler"] = autocast.state_dict()
    return found


def restore_counters(engine: Any, saved: dict[str, Any]) -> None:
    """Those that both have: the save may be from another precision, or another release."""
    scaler, scale = optimizers.dynamic_loss_scale(engine.optimizer)
    for holder, names in ((engine, deepspeed.step_counters(engine)), (scaler, scale)):
        for name in names.keys() & saved.keys():
            setattr(holder, name, saved[name])
    if (autocast := optimizers.autocast_scaler(engine.optimizer)) and saved.get("autocast_scaler"):
        autocast.load_state_dict(saved["autocast_scaler"])
