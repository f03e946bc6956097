"""Sorts what a script hands to a Checkpointer into models, optimizers, schedulers and other objects."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.compat.deepspeed_optimizers import wraps_optimizer
from dist_tiedsave.core.errors import MismatchError, UsageError, abbreviate
from dist_tiedsave.engines.optimizer import is_optimizer
from dist_tiedsave.engines.zero import find_engines
from dist_tiedsave.format.run_state import PLAIN, EngineName, Names
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.training.run import Renamed, Run
from dist_tiedsave.training.state.plain_values import PlainDict, PlainGenerator
from dist_tiedsave.training.state.schedulers import Schedule


def run_of(state: Mapping[str, Any], front_end: FrontEnd, order: Names | None = None) -> Run:
    """With `order`, things of one kind are put in the order in which they were saved under the same names."""
    if not isinstance(state, Mapping):
        raise UsageError(f'state= is a {type(state).__name__}. Give a dict by name, such as {{"model": model}}.')
    models, optimizers, schedulers, objects = _sorted_by_role(state)
    if not models:
        raise UsageError("state= has no torch.nn.Module or DeepSpeed engine. A checkpoint needs weights.")
    _refuse_an_engines_optimizer(models, optimizers)
    renamed = []
    if order:
        models = _in_order(models, order.models, "models")
        optimizers = _in_order(optimizers, order.optimizers, "optimizers")
        schedulers = _in_order(schedulers, order.schedulers, "schedulers")
        # An engine's optimizer and scheduler go by the engine's name, which changes with the engine and is no clue.
        of_engines = {*models, *order.models}
        renamed = _renamed("model", list(models), order.models, set())
        renamed += _renamed("optimizer", list(optimizers), order.optimizers, of_engines)
        renamed += _renamed("scheduler", list(schedulers), order.schedulers, of_engines)
    engine = next((model for model in models.values() if isinstance(model, engine_classes())), None)
    return Run(
        front_end,
        list(models.values()),
        list(optimizers.values()),
        [Schedule(scheduler) for scheduler in schedulers.values()],
        PLAIN if engine is None else EngineName.of_zero(engine.zero_optimization_stage()),
        objects=objects,
        names=Names(list(models), list(optimizers), list(schedulers)),
        renamed=renamed,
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
            objects[name] = PlainDict(value)
        elif isinstance(value, torch.Generator):
            objects[name] = PlainGenerator(value)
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


def _renamed(kind: str, names: list[str], saved: list[str], exempt: set[str]) -> list[Renamed]:
    """Those that only their order matches to saved state. The only one of its kind cannot be mistaken."""
    if len(names) == len(saved) == 1:
        return []
    pairs = zip(names, saved, strict=False)
    return [Renamed(kind, name, old) for name, old in pairs if name != old and exempt.isdisjoint((name, old))]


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
    else:
        names = saved[: len(by_name)]
        if set(names) != by_name.keys():
            raise MismatchError(
                f"The checkpoint's {kind} are {abbreviate(saved)}, and state= has {abbreviate(by_name)}. Nothing was "
                "loaded. Only the last ones can be left out. For one model's weights, give its folder to load_model."
            )
    return {name: by_name[name] for name in names}
