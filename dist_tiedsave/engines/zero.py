"""DeepSpeed: ZeRO-3's partitioned parameters, and the master weights and counters of every stage."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat import deepspeed
from dist_tiedsave.compat import deepspeed_optimizers as optimizers
from dist_tiedsave.compat.base import instances
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.placement import REPLICATED, Unrecognised
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.tensors import TensorSpec, in_stripe
from dist_tiedsave.engines.base import DEEPSPEED_EXPERTS, DEEPSPEED_PIPELINE, DEEPSPEED_TENSOR, HoldingEngine, Purpose
from dist_tiedsave.engines.slots import NotPortableError, Slot

_ALONE = ShardIndex(None, 0)
_ON_NVME = Unrecognised("is offloaded to NVMe", "Pass state_dict=accelerator.get_state_dict(model).")
_QUANTIZED = Unrecognised("is held quantized by DeepSpeed", "Use trainable_only=True, or pass a gathered state_dict=.")
_MISFIT = Unrecognised(
    "has a ZeRO-3 partition whose size does not fit the number of ranks in its process group",
    "Load the weights before the model is partitioned, and save them by passing a gathered state_dict=.",
)
_TRANSPOSED = Unrecognised(
    "is held transposed by ZenFlow under ZeRO-3",
    "Use ZenFlow with ZeRO-2, or pass a gathered state_dict= in which you have transposed every matrix back.",
)


class Zero(HoldingEngine):
    """In this file, `engine` is a DeepSpeedEngine. A model has several if its submodules are trained apart."""

    def __init__(self, model: nn.Module, purpose: Purpose) -> None:
        self._engines = [] if purpose is Purpose.TIES else find_engines(model)
        self._transposed_ids = {
            id(param)
            for engine in filter(_holds_transposed, self._engines)
            for param in engine.parameters()
            if len(deepspeed.full_shape(param)) == 2
        }

    @staticmethod
    def holds(value: object) -> bool:
        return deepspeed.is_partitioned(value)

    @staticmethod
    def describe(value: Any) -> TensorSpec:
        """The partition is always current, even while the parameter is gathered, so saving needs no collective."""
        shape, stripe = deepspeed.full_shape(value), deepspeed.partition(value)
        if stripe is None:
            return _out_of_reach(value, _ON_NVME)
        if deepspeed.is_quantized(stripe) or stripe.dtype != value.dtype:
            return _out_of_reach(value, _QUANTIZED)
        if not deepspeed.full_numel(value):
            return TensorSpec("", value.dtype, shape, placement=REPLICATED)
        if stripe.numel() != _stripe_size(value):
            return _out_of_reach(value, _MISFIT)
        return _partition(value, stripe.data)

    @staticmethod
    def shards(model: nn.Module) -> bool:
        return any(map(deepspeed.is_partitioned, model.parameters()))

    def amend(self, value: torch.Tensor, tensor: TensorSpec) -> TensorSpec:
        if id(value) in self._transposed_ids:
            return replace(tensor, shape=tensor.shape[::-1], pieces=(), placement=_TRANSPOSED)
        return tensor

    @property
    def is_used(self) -> bool:
        return bool(self._engines)

    def parallelism(self) -> list[str]:
        """The kinds of parallelism under which DeepSpeed gives the ranks different tensors."""
        return [kind for engine in self._engines for kind in parallelism(engine)]

    def splits_nothing(self) -> bool:
        """Whether every group of DeepSpeed's that would split the model has only one rank."""
        return self.is_used and all(map(_splits_nothing, self._engines))

    def refuse_transposed(self, name: str, shape: tuple[int, ...], live_shape: tuple[int, ...]) -> None:
        """Refuses an entry of a gathered state dict whose `shape` shows that it is still as ZenFlow holds it."""
        if self._transposed_ids and shape != live_shape and shape == live_shape[::-1]:
            _TRANSPOSED.refuse(name)

    @contextmanager
    def filling(self, bare: nn.Module) -> Iterator[None]:
        """Drops ZeRO-3's gathered copies, which new values would leave stale. Collective."""
        params = list(filter(deepspeed.is_partitioned, bare.parameters()))
        stage3 = [engine.optimizer for engine in self._engines if deepspeed.is_stage3(engine)]
        for optimizer in stage3:
            optimizers.release_parameters(optimizer)
        for param in params:
            deepspeed.drop_gathered_copy(param)
        yield
        for param in params:
            deepspeed.drop_secondary_copy(param)
        for optimizer in filter(optimizers.wraps_optimizer, stage3):
            optimizers.gather_persistent_parameters(optimizer)

    def masters(self) -> dict[Hashable, TensorSpec]:
        """The master weights, by the key of their parameter. Raises NotPortableError if they cannot be reached."""
        slots = [slot for optimizer in self._optimizers() for slot in _slots(optimizer)]
        return {tensor.key: tensor for slot in slots for tensor in slot.members}

    def check_refreshable(self) -> None:
        """Raises UnsupportedError unless `refresh_masters` would work."""
        for optimizer in self._optimizers():
            if not optimizers.can_refresh_masters(optimizer):
                raise UnsupportedError(
                    f"The master weights of DeepSpeed's {type(optimizer).__name__} cannot be reached, and its next "
                    "step would undo the load.",
                    remedy="Nothing was loaded. Load the weights before you make the engine.",
                )

    def refresh_masters(self) -> None:
        """Has DeepSpeed copy the weights into master weights that we cannot reach."""
        for optimizer in self._optimizers():
            optimizers.refresh_masters(optimizer)

    def counters(self, optimizer: Any) -> Counters | None:
        """What DeepSpeed counts beside `optimizer`, if an engine of this model steps it."""
        return next((Counters(engine) for engine in self._engines if engine.optimizer is optimizer), None)

    def _optimizers(self) -> list[Any]:
        """The optimizers that keep master weights."""
        return [engine.optimizer for engine in self._engines if optimizers.wraps_optimizer(engine.optimizer)]


@dataclass(frozen=True)
class Counters:
    """An engine's steps and samples so far, and its loss scale."""

    engine: Any

    def read(self) -> dict[str, Any]:
        _, scale = optimizers.dynamic_loss_scale(self.engine.optimizer)
        found: dict[str, Any] = deepspeed.step_counters(self.engine) | scale
        if autocast := optimizers.autocast_scaler(self.engine.optimizer):
            found["autocast_scaler"] = autocast.state_dict()
        return found

    def restore(self, saved: dict[str, Any]) -> None:
        """Call this once the optimizer has its saved state.

        It sets only the counters that both sides have, since the save may be from another precision or release.
        """
        optimizer = self.engine.optimizer
        scaler, scale = optimizers.dynamic_loss_scale(optimizer)
        for holder, names in ((self.engine, deepspeed.step_counters(self.engine)), (scaler, scale)):
            for name in names.keys() & saved.keys():
                setattr(holder, name, saved[name])
        if (autocast := optimizers.autocast_scaler(optimizer)) and saved.get("autocast_scaler"):
            autocast.load_state_dict(saved["autocast_scaler"])
        # The load may have replaced the state's tensors, and DeepSpeed's views would still show the old ones.
        if optimizers.keeps_views_of_state(optimizer):
            state = optimizers.inner(optimizer).state
            optimizers.renew_views_of_state(optimizer, now=all(state.get(slot.holder) for slot in _slots(optimizer)))


def open_optimizer(optimizer: Any) -> tuple[Any, list[Slot]] | None:
    """If `optimizer` is DeepSpeed's wrapper, the optimizer inside it and its slots. Raises NotPortableError."""
    if not optimizers.wraps_optimizer(optimizer):
        return None
    if optimizers.is_partly_offloaded(optimizer):
        raise NotPortableError("DeepSpeed offloads only part of the optimizer")
    if optimizers.uses_muon(optimizer) and (reason := optimizers.why_muon_is_not_portable(optimizer)):
        raise NotPortableError(reason)
    return optimizers.inner(optimizer), _slots(optimizer)


def find_engines(model: nn.Module) -> list[Any]:
    """The engines that train any of the model's parameters."""
    classes = deepspeed.engine_classes()
    if isinstance(model, classes):
        return [model]
    if not deepspeed.is_started():
        return []
    ids = {id(param) for param in model.parameters()}
    return instances(classes, lambda e: deepspeed.is_built(e) and any(id(p) in ids for p in e.parameters()))


def parallelism(engine: Any) -> list[str]:
    """The kinds of parallelism under which ranks hold different tensors by the same name."""
    splits_weights = deepspeed.model_parallel_size(engine) > 1 and deepspeed.sequence_parallel_size(engine) == 1
    found = {
        DEEPSPEED_EXPERTS: deepspeed.has_experts(engine),
        DEEPSPEED_PIPELINE: deepspeed.pipeline_stages(engine) > 0,
        DEEPSPEED_TENSOR: deepspeed.autotp_size(engine) > 1 or splits_weights,
    }
    return [kind for kind, is_used in found.items() if is_used]


def _splits_nothing(engine: Any) -> bool:
    """Whether an engine that is set up for parallelism has only one rank in each group that would split the model."""
    stages = deepspeed.pipeline_stages(engine)
    if deepspeed.autotp_size(engine) > 1 or deepspeed.model_parallel_size(engine) > 1 or stages > 1:
        return False
    sizes = deepspeed.expert_group_sizes(engine)
    return all(size == 1 for size in sizes) and (bool(sizes) or stages == 1)


def _holds_transposed(engine: Any) -> bool:
    """ZenFlow transposes every matrix before ZeRO-3 partitions it, and turns it back only for a forward pass."""
    has_optimizer = optimizers.wraps_optimizer(engine.optimizer)
    return deepspeed.is_stage3(engine) and has_optimizer and deepspeed.uses_zenflow(engine)


def _partition(param: Any, stripe: torch.Tensor) -> TensorSpec:
    group, shape = deepspeed.partition_group(param), deepspeed.full_shape(param)
    members: Any = group or dist.group.WORLD
    return in_stripe(shape, stripe, 0, members.size(), ShardIndex(group, members.rank()))


def _stripe_size(param: Any) -> int:
    """ZeRO-3 pads a parameter until it divides among the ranks."""
    members: Any = deepspeed.partition_group(param) or dist.group.WORLD
    return math.ceil(deepspeed.full_numel(param) / int(members.size()))


def _out_of_reach(param: Any, why: Unrecognised) -> TensorSpec:
    """Describes a parameter that cannot be read. It counts as sharded, so that all ranks meet to hear the refusal."""
    stripe = torch.empty(_stripe_size(param) or 1, dtype=param.dtype, device="meta")
    partition = _partition(param, stripe)
    return replace(partition, pieces=(), placement=replace(why, within=partition.sharded))


def _slots(optimizer: Any) -> list[Slot]:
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
        values, is_muons = masters.values, optimizers.keeps_whole_matrices(optimizer, masters.group)
        found.append(Slot(values, masters.group, cut, values.data, is_master=True, has_whole_matrices=is_muons))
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


def _cut_flat(members: Sequence[tuple[Any, int]], ranks: Any, stripe: torch.Tensor) -> list[TensorSpec]:
    if ranks is None:
        parts, shard_index = 1, _ALONE
    else:
        parts, shard_index = dist.get_world_size(ranks), ShardIndex(ranks, dist.get_rank(ranks))
    return [in_stripe(tuple(p.shape), stripe, offset, parts, shard_index).but(key=id(p)) for p, offset in members]


def _cut_stage3(params: Sequence[Any], flat: torch.Tensor) -> list[TensorSpec]:
    stripes = flat.detach().split([deepspeed.partition_numel(param) for param in params])
    return [_partition(p, stripe).but(key=id(p)) for p, stripe in zip(params, stripes, strict=True)]
