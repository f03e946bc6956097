"""Finds the slots of any optimizer, under any engine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dist_tiedsave.compat import deepspeed_optimizers
from dist_tiedsave.compat.base import loaded
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import dtensor, fsdp1, zero
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.slots import NotPortableError, Slot


@dataclass(frozen=True)
class DescribedOptimizer:
    # The one that holds `state` and `param_groups`, under all wrappers.
    basic: Any
    slots: list[Slot]
    # The DeepSpeed engine that steps it.
    engine: Any = None

    @property
    def is_sharded(self) -> bool:
        return any(tensor.sharding for slot in self.slots for tensor in slot.members)

    def state_of(self, slot: Slot) -> dict[Any, Any]:
        state: dict[Any, Any] = self.basic.state.get(slot.holder, {})
        if state and deepspeed_optimizers.is_fused_adam(self.basic):
            return {**state, "step": self._highest_steps[slot.group]}
        return state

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
        return {} if self.engine is None else zero.counters(self.engine)

    def restored(self, counters: dict[str, Any]) -> None:
        if self.engine is not None:
            zero.restore_counters(self.engine, counters)
            zero.state_was_made(self.engine.optimizer)


def describe_optimizer(optimizer: Any, models: Sequence[DescribedModel]) -> DescribedOptimizer:
    while isinstance(optimizer, loaded("accelerate.optimizer", "AcceleratedOptimizer")):
        optimizer = optimizer.optimizer
    engine = next((e for model in models for e in model.deepspeed if e.optimizer is optimizer), None)
    if deepspeed_optimizers.wraps_optimizer(optimizer):
        zero.check_portable(optimizer)
        basic, slots = deepspeed_optimizers.inner(optimizer), zero.slots(optimizer)
    else:
        flattened = fsdp1.slots(unit for model in models for unit in model.fsdp1)
        basic, slots = (
            optimizer,
            [
                replace(flattened[id(param)], group=index) if id(param) in flattened else _own_slot(param, index)
                for index, group in enumerate(optimizer.param_groups)
                for param in group["params"]
            ],
        )
    if type(basic).state_dict is not torch.optim.Optimizer.state_dict:
        raise NotPortableError(f"{type(basic).__name__} has a state_dict() of its own")
    return DescribedOptimizer(basic, slots, engine)


def _own_slot(param: torch.Tensor, group: int) -> Slot:
    if fsdp1.holds_flattened(param):
        raise NotPortableError("an optimizer holds parameters of an FSDP model that was not prepared")
    cut = functools.partial(_cut_own, id(param))
    return Slot(param, group, cut, param.detach(), is_whole=not dtensor.is_dtensor(param))


def _cut_own(key: int, value: torch.Tensor) -> list[TensorSpec]:
    return [replace(describe_value(value), key=key)]


def is_optimizer(optimizer: Any) -> bool:
    """A DeepSpeed engine with no optimizer has a stand-in, which Accelerate lists as one."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return isinstance(optimizer, torch.optim.Optimizer)
