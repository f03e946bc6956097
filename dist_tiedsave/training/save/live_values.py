"""Looks for NaN and infinity in this rank's live tensors, on their own device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.deepspeed import is_partitioned, partition
from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.engines.optimizer import innermost
from dist_tiedsave.pipeline.save.divergence import have_spread
from dist_tiedsave.storage.finite import NonFinite
from dist_tiedsave.training.run import Run

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# For each model that has been looked at, its trained weights that were not finite before it was trained.
_at_start: weakref.WeakKeyDictionary[nn.Module, dict[str, NonFinite]] = weakref.WeakKeyDictionary()


def note_infinite_weights(models: Iterable[nn.Module]) -> None:
    """At the first sight of a model. Such weights are meant so, as a CRF's forbidden transitions are."""
    for model in map(unwrap, models):
        if model not in _at_start:
            _at_start[model] = {name: kind for name, kind in _non_finite_weights(model).items() if kind == "infinity"}


def note_start_of_training(models: Iterable[nn.Module], *, once: bool = False) -> None:
    """Here NaN is no sign of divergence either: a parameter that is never used may never have been initialized."""
    for model in map(unwrap, models):
        if not (once and model in _at_start):
            _at_start[model] = _non_finite_weights(model)


def began_non_finite(models: Iterable[nn.Module]) -> dict[str, NonFinite]:
    found = [_at_start.get(unwrap(model), {}) for model in models]
    return {f"{number}:{name}": kind for number, of_model in enumerate(found) for name, kind in of_model.items()}


def non_finite_state(run: Run, *, with_weights: bool) -> list[str]:
    """For what the engine's or the optimizer's own code writes, and which our writer therefore never sees."""
    found = []
    for optimizer in map(innermost, run.real_optimizers()):
        for state in list(optimizer.state.values()):
            values = state.items() if isinstance(state, dict) else ()
            found += [f"{type(optimizer).__name__}'s {key}" for key, value in values if _non_finite(value)]
    if with_weights:
        for model in map(unwrap, run.models):
            weights = _non_finite_weights(model)
            found += weights if have_spread(weights, _at_start.get(model, {})) else []
    return list(dict.fromkeys(found))


def _non_finite_weights(model: nn.Module) -> dict[str, NonFinite]:
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: kind for name, weight in trained if (kind := _non_finite(weight))}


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
