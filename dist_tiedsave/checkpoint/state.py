"""Saving all that a run needs to resume. The Accelerator and the Trainer both come through here."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_tiedsave.checkpoint import optimizers
from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.checkpoint.optimizers import GROUPS, STATE, Names
from dist_tiedsave.checkpoint.schedulers import Schedule
from dist_tiedsave.checkpoint.values import encode
from dist_tiedsave.checkpoint.weights import arrange, choose_weights
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.tensors import TensorSet
from dist_tiedsave.engines.model import Model, describe
from dist_tiedsave.engines.optimizer import Optimizer, describe_optimizer, is_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.storage.disk import json_bytes
from dist_tiedsave.transfer.store import world
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class Run:
    """The live objects of a training run."""

    models: Sequence[nn.Module]
    # None where a load is to leave them as they are.
    optimizers: Sequence[Any] | None
    schedules: Sequence[Schedule] | None
    # The engine that has files of its own, such as "DeepSpeed ZeRO-2" or "FSDP2"; otherwise "plain".
    engine: str
    # Samples per optimizer step over all ranks, if the data loaders tell.
    batch_size: int | None = None
    scaler: Any = None

    def real_optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self.optimizers or () if is_optimizer(optimizer)]


@dataclass
class _Portable:
    optimizer: Optimizer
    names: Names
    groups: list[dict[str, Any]]
    states: dict[str, Any]


@dataclass
class State:
    """A run, described. `native` says why the engine's own files are needed, if they are."""

    run: Run
    options: Options
    models: list[Model]
    native: str | None = None
    exportable: bool = True
    portable: list[_Portable] = field(default_factory=list)

    @property
    def needs_all_ranks(self) -> bool:
        if self.native and self.run.engine != "plain":
            return True
        sharded = any(tensor.sharding for model in self.models for tensor in model.tensors.values())
        return sharded or any(part.optimizer.is_sharded for part in self.portable)

    def settle(self, team: Team) -> None:
        """Agrees on whether the state is portable. Collective."""
        counts = len(self.run.models), len(self.run.real_optimizers()), len(self.run.schedules or ())
        team.agree({"the number of models, optimizers and schedulers": str(counts)})
        asked = self.native == ASKED
        self.native = team.decide(self.native, lambda reasons: next(filter(None, reasons), None))
        self.exportable = team.decide(self.exportable, all)
        for part in self.portable if self.native is None else ():
            merged = optimizers.merge_states(team, part.optimizer, part.names, part.states)
            if merged is None:
                self.native = f"{type(part.optimizer.basic).__name__}'s state differs from rank to rank"
                break
            part.states = merged
        if self.native and not asked and team.rank == 0:
            warn_once(
                f"Checkpoints of this run keep the engine's own files, because {self.native}. "
                "They resume only under the same engine."
            )

    def contents(self, team: Team, state_dicts: Mapping[int, Any], folders: Sequence[str | None]) -> Contents:
        """`folders` has the place of each model, or None to leave it out. Collective."""
        contents, schedules = Contents(), self.run.schedules or ()
        # A parameter that has state was trained, even if it is frozen at this moment.
        stepped = {key for part in self.portable for key in part.names.stepped if part.names[key] in part.states}
        for index, (model, folder) in enumerate(zip(self.models, folders, strict=True)):
            if folder is not None and self.exportable:
                weights = choose_weights(model, self.options, state_dicts.get(index), stepped)
                contents.add(arrange(team, weights, self.options, folder, to_resume=True))
        for index, part in enumerate(self.portable if self.native is None else ()):
            folder = numbered("optimizer", index)
            tensors = optimizers.describe_state(part.optimizer, part.names, part.states)
            contents.sets.append(TensorSet(posixpath.join(folder, STATE), tuple(tensors)))
            contents.before.append(functools.partial(_write_groups, folder, self._record(part)))
        if self.native is None:
            contents.before += [functools.partial(_write_schedule, schedule) for schedule in schedules]
        contents.state = {
            "engine": self.run.engine,
            "ranks": world()[1],
            "native": self.native,
            "models": [folder if self.exportable else None for folder in folders],
            "optimizers": len(self.portable),
            "schedulers": [schedule.record(self.run.batch_size) for schedule in schedules],
        }
        return contents

    def _record(self, part: _Portable) -> dict[str, Any]:
        counters = part.optimizer.counters()
        if self.run.scaler is not None:
            counters["cur_scale"] = self.run.scaler.get_scale()
        return {
            "class": type(part.optimizer.basic).__name__,
            "groups": part.groups,
            "counters": encode(counters, "a counter"),
            "params": part.states,
        }


ASKED = "native=True was given"


def describe_run(run: Run, options: Options, *, native: bool) -> State:
    """Local: nothing is written, and no collective starts."""
    state = State(run, options, [describe(model) for model in run.models], ASKED if native else None)
    for model in state.models if run.engine != "plain" else ():
        try:
            for tensor in model.tensors.values():
                if tensor.trainable or not (options.trainable_only or "peft_config" in dir(model.bare)):
                    check(tensor)
        except UnsupportedError as error:
            state.native = state.native or (
                f"it uses {model.parallelism}" if model.parallelism else str(error).split(". ")[0]
            )
            state.exportable = False
    try:
        for live in run.real_optimizers() if state.native is None else ():
            optimizer = describe_optimizer(live, state.models)
            names = Names(state.models, optimizer)
            groups, states = optimizers.read_groups(optimizer, names), optimizers.read_state(optimizer, names)
            state.portable.append(_Portable(optimizer, names, groups, states))
    except NotPortableError as error:
        state.native = str(error)
    return state


def default_folders(count: int) -> list[str]:
    return [numbered("model", index) if index else "" for index in range(count)]


def _write_groups(folder: str, record: dict[str, Any], root: Path) -> None:
    (root / folder / GROUPS).write_bytes(json_bytes(record))


def _write_schedule(schedule: Schedule, root: Path) -> None:
    torch.save(schedule.scheduler.state_dict(), root / schedule.file)
