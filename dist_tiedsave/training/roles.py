"""Sorts what a script hands to a Checkpointer into models, optimizers, schedulers and other objects."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.compat.deepspeed_optimizers import wraps_optimizer
from dist_tiedsave.core.errors import MismatchError, UsageError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.engines.optimizer import is_optimizer
from dist_tiedsave.engines.zero import find_engines
from dist_tiedsave.format.run_state import PLAIN, EngineName, Names
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state.schedulers import Schedule


@dataclass(frozen=True)
class _UpdatedInPlace:
    """Makes a plain dict stateful."""

    values: dict[Any, Any]

    def state_dict(self) -> dict[Any, Any]:
        return dict(self.values)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        _update(self.values, state)


def _update(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Parameters and the dicts that hold them stay the same objects, since an optimizer may be stepping them."""
    before = dict(live)
    live.clear()
    for key, value in saved.items():
        old = before.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            _update(old, value)
            value = old
        elif isinstance(old, torch.Tensor) and old.is_leaf and old.requires_grad:
            old.detach().copy_(value.detach())
            value = old
        live[key] = value


@dataclass(frozen=True)
class _OfGenerator:
    """Makes a torch.Generator stateful."""

    generator: torch.Generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["state"])


def run_of(state: Mapping[str, Any], front_end: FrontEnd, order: Names | None = None) -> Run:
    """With `order`, things of one kind are put in the order in which they were saved under the same names."""
    if not isinstance(state, Mapping):
        raise UsageError(f'state= is a {type(state).__name__}. Give a dict by name, such as {{"model": model}}.')
    models, optimizers, schedulers, objects = _sorted_by_role(state)
    if not models:
        raise UsageError("state= has no torch.nn.Module or DeepSpeed engine. A checkpoint needs weights.")
    _refuse_an_engines_optimizer(models, optimizers)
    if order:
        models = _in_order(models, order.models, "models")
        optimizers = _in_order(optimizers, order.optimizers, "optimizers")
        schedulers = _in_order(schedulers, order.schedulers, "schedulers")
    engine = next((model for model in models.values() if isinstance(model, engine_classes())), None)
    return Run(
        front_end,
        list(models.values()),
        list(optimizers.values()),
        [Schedule(scheduler) for scheduler in schedulers.values()],
        PLAIN if engine is None else EngineName.of_zero(engine.zero_optimization_stage()),
        objects=objects,
        names=Names(list(models), list(optimizers), list(schedulers)),
    )


def _sorted_by_role(state: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    models: dict[str, Any] = {}
    optimizers: dict[str, Any] = {}
    schedulers: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    engines = [value for value in state.values() if isinstance(value, engine_classes())]
    brought = [part for e in engines for part in (e.optimizer, e.basic_optimizer, e.lr_scheduler) if part is not None]
    for name, value in state.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"{name!r} cannot be a name in state=, since it names a folder. Use letters and digits.")
        if any(value is part for part in brought):
            continue
        if isinstance(value, engine_classes()):
            models[name] = value
            if value.optimizer is not None and is_optimizer(value.optimizer):
                optimizers[name] = value.optimizer
            if value.lr_scheduler is not None:
                schedulers[name] = value.lr_scheduler
        elif wraps_optimizer(value):
            raise UsageError(f"{name!r} is a DeepSpeed optimizer. Put its engine into state=, which brings it along.")
        elif isinstance(value, DataLoader):
            continue  # the Checkpointer follows it
        elif isinstance(value, nn.Module):
            models[name] = value
        elif isinstance(value, torch.optim.Optimizer):
            optimizers[name] = value
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            schedulers[name] = value
        elif callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
            objects[name] = value
        elif isinstance(value, dict):
            objects[name] = _UpdatedInPlace(value)
        elif isinstance(value, torch.Generator):
            objects[name] = _OfGenerator(value)
        else:
            raise UsageError(
                f"{name!r} is a {type(value).__name__}, which has no state_dict() and load_state_dict(). "
                "Put plain values into a dict, which a resume updates in place."
            )
    return models, optimizers, schedulers, objects


def _refuse_an_engines_optimizer(models: dict[str, Any], optimizers: dict[str, Any]) -> None:
    """deepspeed.initialize puts flat partitions into the torch optimizer, and only the engine knows them."""
    engines = [engine for model in models.values() for engine in find_engines(model)]
    for name, optimizer in optimizers.items():
        if any(optimizer is engine.basic_optimizer and optimizer is not engine.optimizer for engine in engines):
            raise UsageError(
                f"{name!r} was taken over by deepspeed.initialize. Put the engine into state= in place of the model "
                "and the optimizer."
            )


def _in_order(by_name: dict[str, Any], saved: list[str], kind: str) -> dict[str, Any]:
    """Things are loaded by number, so each has to stand where the one of its name was saved.

    saved            live             result
    actor, critic    critic, actor    actor, critic
    actor, critic    actor            actor
    actor, critic    critic           refused, since it would get the actor's state
    model            engine           engine: a new name takes the place that is left
    """
    if len(by_name) >= len(saved):
        new = iter([name for name in by_name if name not in saved])
        names = [name if name in by_name else next(new) for name in saved] + list(new)
        renamed = [f"{name} gets that of {old}" for name, old in zip(names, saved, strict=False) if name != old]
        if renamed and len(saved) > 1:
            warn_once(f"The checkpoint's {kind} have other names. By their order, {abbreviate(renamed)}.")
    else:
        names = saved[: len(by_name)]
        if set(names) != by_name.keys():
            raise MismatchError(
                f"The checkpoint's {kind} are {abbreviate(saved)}, and state= has {abbreviate(by_name)}. Nothing was "
                "loaded. Only the last ones can be left out. For one model's weights, give its folder to load_model."
            )
    return {name: by_name[name] for name in names}
