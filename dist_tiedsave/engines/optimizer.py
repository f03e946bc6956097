"""Finds the slots of any optimizer, under any engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dist_tiedsave.compat import deepspeed_optimizers, eight_bit
from dist_tiedsave.compat.base import loaded
from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import fsdp1, muon, zero, zero_redundancy
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.slots import NotPortableError, Slot
from dist_tiedsave.engines.split import Split


@dataclass(frozen=True)
class DescribedOptimizer:
    # The one that holds `state` and `param_groups`, under all wrappers.
    basic: Any
    slots: list[Slot]
    # The counters of the DeepSpeed engine that steps it, if one does.
    engine_counters: zero.Counters | None = None
    # The ZeroRedundancyOptimizer around `basic`, if there is one.
    redundancy: Any = None

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Those whose options count, and that a scheduler sets."""
        groups: list[dict[str, Any]] = (self.redundancy or self.basic).param_groups
        return groups

    @property
    def class_name(self) -> str:
        """bitsandbytes' classes have the names of torch's, and other state."""
        return "bitsandbytes." * eight_bit.is_bitsandbytes(self.basic) + type(self.basic).__name__

    @property
    def is_sharded(self) -> bool:
        """Not so under ZeroRedundancyOptimizer, whose state a script may have gathered to save it on one rank."""
        return not self.redundancy and any(tensor.sharding for slot in self.slots for tensor in slot.members)

    @property
    def has_own_load_code(self) -> bool:
        """Whether its `load_state_dict` may do more than we do when we put its state back."""
        is_torchs = type(self.basic).load_state_dict is torch.optim.Optimizer.load_state_dict
        is_deepspeeds = deepspeed_optimizers.loads_as_cpu_optimizer(self.basic) or deepspeed_optimizers.is_muon(
            self.basic
        )
        return not (is_torchs or is_deepspeeds or eight_bit.is_bitsandbytes(self.basic))

    def state_dtype(self, slot: Slot, key: str, saved: torch.dtype, *, had_parameters_dtype: bool) -> torch.dtype:
        """The dtype in which saved state is loaded. As in torch, state that had its parameter's dtype follows it."""
        if key == muon.MOMENTUM and deepspeed_optimizers.is_muon(self.basic):
            # It has the dtype in which this engine's gradients come. One that makes it late also takes its masters'.
            dtype: torch.dtype = self.basic.state.get(slot.holder, {}).get(key, slot.like).dtype
            return dtype
        if saved.is_floating_point and deepspeed_optimizers.keeps_fp32_state(
            deepspeed_optimizers.adam_half(self.basic)
        ):
            return torch.float32
        return slot.like.dtype if had_parameters_dtype else saved

    def state_of(self, slot: Slot) -> Mapping[Any, Any]:
        """With each quantized moment as one value."""
        state = self.basic.state.get(slot.holder, {})
        if state and self._is_fused_adam and muon.MOMENTUM not in state:
            return {**state, "step": self._highest_steps[slot.group]}
        return eight_bit.opened(self.basic, state)

    @functools.cached_property
    def _is_fused_adam(self) -> bool:
        return deepspeed_optimizers.is_fused_adam(deepspeed_optimizers.adam_half(self.basic))

    @functools.cached_property
    def _highest_steps(self) -> dict[int, int]:
        """DeepSpeed's FusedAdam counts a group's steps on its last parameter alone."""
        steps: dict[int, int] = {}
        for slot in self.slots:
            steps[slot.group] = max(steps.get(slot.group, 0), self.basic.state.get(slot.holder, {}).get("step", 0))
        return steps

    def new_state(self, slot: Slot, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Zeros, since a flat buffer has padding that no parameter fills."""
        if tuple(shape) == tuple(slot.like.shape):
            return torch.zeros_like(slot.like, dtype=dtype)
        return slot.like.new_zeros(tuple(shape), dtype=dtype)

    def counters(self) -> dict[str, Any]:
        return {} if self.engine_counters is None else self.engine_counters.read()

    def restored(self, counters: dict[str, Any]) -> None:
        if self.engine_counters is not None:
            self.engine_counters.restore(counters)


def describe_optimizer(optimizer: Any, models: Sequence[DescribedModel]) -> DescribedOptimizer:
    while isinstance(optimizer, loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        optimizer = optimizer.optimizer
    dealt_out = zero_redundancy.open_optimizer(optimizer)
    basic, slots = dealt_out or zero.open_optimizer(optimizer) or (optimizer, _slots(optimizer, models))
    for split in (model.split for model in models if model.split):
        slots = [_in_whole_model(slot, split) for slot in slots]
    if eight_bit.is_bitsandbytes(basic):
        if any(is_dtensor(slot.like) or slot.is_patchy for slot in slots):
            raise NotPortableError("bitsandbytes keeps its state of these shards in a way that is not known here")
    elif type(basic).state_dict is not torch.optim.Optimizer.state_dict:
        raise NotPortableError(f"{type(basic).__name__} has a state_dict() of its own")
    counters = next(filter(None, (model.engines.zero.counters(optimizer) for model in models)), None)
    return DescribedOptimizer(basic, slots, counters, optimizer if dealt_out else None)


def _slots(optimizer: Any, models: Sequence[DescribedModel]) -> list[Slot]:
    """The slots of an optimizer that DeepSpeed has not wrapped."""
    of_fsdp1 = {key: slot for model in models for key, slot in model.engines.fsdp1.slots().items()}
    slots = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            flat = of_fsdp1.get(id(param))
            slots.append(replace(flat, group=index) if flat else _own_slot(param, index))
    return slots


def _in_whole_model(slot: Slot, split: Split) -> Slot:
    is_whole = slot.is_whole and not split.cuts(id(slot.holder))
    return replace(slot, cut=lambda value: list(map(split.share_of, slot.cut(value))), is_whole=is_whole)


def _own_slot(param: torch.Tensor, group: int) -> Slot:
    if fsdp1.is_flattened(param):
        raise NotPortableError("an optimizer holds parameters of an FSDP model that was not prepared")
    cut = functools.partial(_cut_own, id(param))
    return Slot(param, group, cut, param.detach(), is_whole=not is_dtensor(param))


def _cut_own(key: int, value: torch.Tensor) -> list[TensorSpec]:
    return [describe_value(value).but(key=key)]


def is_optimizer(optimizer: Any) -> bool:
    """A DeepSpeed engine with no optimizer has a stand-in, which Accelerate lists as one."""
    return isinstance(innermost(optimizer), torch.optim.Optimizer)


def innermost(optimizer: Any) -> Any:
    """The optimizer under Accelerate's and DeepSpeed's wrappers."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer
