"""Looks for NaN and infinity in this rank's live tensors, on their own device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.deepspeed import is_partitioned, partition
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.engines.optimizer import innermost
from dist_tiedsave.storage.finite import NonFinite
from dist_tiedsave.training.run import Run

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# For each model that has been looked at: whether trained weights were infinite before it was trained.
_began_infinite: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def note_infinite_weights(models: Iterable[nn.Module], *, again: bool = False) -> None:
    """Before training, and `again` after a load. Such weights are meant so, as a CRF's forbidden transitions are."""
    for model in map(unwrap, models):
        if again or model not in _began_infinite:
            _began_infinite[model] = any(_non_finite(weight) == "infinity" for _, weight in _trained(model))


def began_infinite(models: Iterable[nn.Module]) -> bool:
    return any(_began_infinite.get(unwrap(model), False) for model in models)


def non_finite_state(run: Run, *, with_weights: bool) -> list[str]:
    """For what the engine's or the optimizer's own code writes, and which our writer therefore never sees."""
    found = []
    for optimizer in map(innermost, run.real_optimizers()):
        for state in list(optimizer.state.values()):
            values = state.items() if isinstance(state, dict) else ()
            found += [f"{type(optimizer).__name__}'s {key}" for key, value in values if _non_finite(value)]
    if with_weights:
        counted = ("NaN",) if began_infinite(run.models) else ("NaN", "infinity")
        for model in map(unwrap, run.models):
            whole = [(name, weight) for name, weight in _trained(model) if not is_partitioned(weight)]
            found += [name for name, weight in whole if _non_finite(weight) in counted]  # a partition has padding
    return list(dict.fromkeys(found))


def _trained(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)


def _non_finite(value: object) -> NonFinite | None:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    local = partition(value) if is_partitioned(value) else value
    data: Any = None if local is None else local.detach()
    if is_dtensor(data):
        data = data.to_local()
    if type(data) is not torch.Tensor or data.dtype not in _DTYPES or data.layout != torch.strided:
        return None
    if data.is_meta or not data.numel() or not data.untyped_storage().nbytes():
        return None
    bounds = torch.stack(data.aminmax()).tolist()
    if any(map(math.isnan, bounds)):
        return "NaN"
    return "infinity" if any(map(math.isinf, bounds)) else None
