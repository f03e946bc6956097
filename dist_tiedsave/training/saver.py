"""Saves the checkpoints of one front end, one at a time."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.checkpoint.afterwards import copy_and_prune
from dist_tiedsave.checkpoint.contents import Contents, Report
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.reentry import interrupting
from dist_tiedsave.checkpoint.save import rehearse, save
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import TensorSet
from dist_tiedsave.storage.disk import json_bytes
from dist_tiedsave.storage.run_state import RunState, optimizer_stem
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.optimizers import GROUPS, describe_state, optimizer_record
from dist_tiedsave.training.run import model_folders
from dist_tiedsave.training.rungs import DescribedRun, Rung, announce, choose_rung, model_files
from dist_tiedsave.training.schedulers import Schedule
from dist_tiedsave.transfer.host import HostMemory
from dist_tiedsave.transfer.store import world
from dist_tiedsave.transfer.team import Team

_REHEARSAL = ".tiedsave-rehearsal"


@dataclass(frozen=True)
class Target:
    """Where a checkpoint goes, and what is done once it is there."""

    # The user's call, for messages.
    call: str
    path: Path
    # The numbered checkpoints of which `limit` are kept.
    series: Series | None = None
    limit: int | None = None
    # None unless each node is to have a copy. It is then true on one rank of each node.
    leads_node: bool | None = None


@dataclass(frozen=True)
class HostFiles:
    """What a front end tells, after it has written its host's own files into the draft."""

    # The folder of each model, or None to leave it out.
    folders: Sequence[str | None]
    # Values that a hook has put in place of a model's own, by the model's number.
    state_dicts: Mapping[int, Any] = field(default_factory=dict)
    # The names of what the host's stock save writes. Left beside a newer checkpoint, a stock load would mix the two.
    stock_names: re.Pattern[str] | None = None
    # Checkpoints that are not to be pruned.
    keep: Sequence[Path] = ()
    # These go into the RunState.
    step: int = 0
    stamp: int | None = None
    only_model: bool | None = None
    global_step: int | None = None


class Saver:
    """Owns the host memory of background saves, which is kept from one to the next."""

    def __init__(self, options: Options, native: bool, in_background: bool) -> None:
        self.options, self.native, self.in_background = options, native, in_background
        self._memory = HostMemory()
        self._turn = threading.RLock()
        self._running: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.options, self.native, self.in_background)

    def release(self) -> None:
        """Frees the host memory. No save may be in flight."""
        self._memory.release()

    @contextmanager
    def exclusively(self, call: str) -> Iterator[None]:
        """Around a whole save or load. Other threads wait their turn, and a signal handler is refused.

        A front end hides the models from its host for part of a call, so a second call would find none.
        """
        with self._turn:
            if self._running:
                raise interrupting(call, self._running)
            try:
                self._running = call
                yield
            finally:
                self._running = None

    def save(
        self,
        target: Target,
        described: DescribedRun,
        write_host_files: Callable[[Draft, Rung], HostFiles],
        *,
        alone: bool = False,
        ended: Callable[[bool], None] | None = None,
    ) -> Report:
        """Collective unless `alone`. `ended` is told whether the save was committed, also by a background save."""
        options, keep = described.options, list[Path]()

        def compose(draft: Draft) -> Contents:
            rung = choose_rung(draft.team, described)
            announce(draft.team, rung)
            host = write_host_files(draft, rung)
            keep.extend(host.keep)
            if rung.per_rank:
                with draft.foreign_writes() as folder:
                    _write_own_optimizers(rung, folder)
            return _contents(draft.team, rung, host)

        def then(team: Team) -> None:
            copy_and_prune(team, target.path, options.timeout, target.leads_node, target.series, target.limit, keep)

        memory = self._memory if self.in_background else None
        return save(target.call, target.path, options, compose, alone=alone, memory=memory, then=then, ended=ended)

    def rehearse(
        self, call: str, folder: Path, described: DescribedRun, foresee: Callable[[Rung], None] | None = None
    ) -> None:
        """Does all of a save into `folder` but write its tensors. `foresee` raises what the host would. Collective."""

        def compose(draft: Draft) -> Contents:
            rung = choose_rung(draft.team, described)
            if foresee:
                foresee(rung)
            announce(draft.team, rung)
            return _contents(draft.team, rung, HostFiles(model_folders(len(described.run.models))))

        rehearse(call, folder / _REHEARSAL, described.options, compose)


def own_optimizer_file(index: int, rank: int) -> str:
    return f"{numbered('optimizer', index)}/rank{rank}.pt"


def _contents(team: Team, rung: Rung, host: HostFiles) -> Contents:
    """Collective."""
    described, run = rung.described, rung.described.run
    contents = Contents(replaces=host.stock_names)
    for index, (files, folder) in enumerate(zip(rung.weights, host.folders, strict=False)):
        if index in host.state_dicts:
            files = model_files(team, described, described.models[index], host.state_dicts[index])
        if folder is not None:
            contents.add(files.contents(folder))
    for index, portable in enumerate(rung.optimizers):
        contents.sets.append(TensorSet(optimizer_stem(index), tuple(describe_state(portable))))
        contents.before.append(functools.partial(_write_groups, index, optimizer_record(portable, run.scaler)))
    schedules = run.schedules or ()
    if not rung.stock_saves_optimizers:
        contents.before += [functools.partial(_write_schedule, schedule) for schedule in schedules]
    contents.state = RunState(
        engine=run.engine,
        ranks=world()[1],
        native=rung.native,
        models=[None] * len(run.models) if rung.stock_weights else list(host.folders),
        optimizers=len(run.real_optimizers()),
        schedulers=[schedule.record(run.batch_size) for schedule in schedules],
        stock_weights=rung.stock_weights,
        per_rank=rung.per_rank,
        step=host.step,
        stamp=host.stamp,
        only_model=host.only_model,
        global_step=host.global_step,
    ).to_json()
    return contents


def _write_own_optimizers(rung: Rung, root: Path) -> None:
    for index, optimizer in enumerate(rung.described.run.real_optimizers()):
        path = root / own_optimizer_file(index, world()[0])
        path.parent.mkdir(exist_ok=True)
        torch.save(optimizer.state_dict(), path)


def _write_groups(index: int, record: dict[str, Any], root: Path) -> None:
    (root / numbered("optimizer", index) / GROUPS).write_bytes(json_bytes(record))


def _write_schedule(schedule: Schedule, root: Path) -> None:
    torch.save(schedule.scheduler.state_dict(), root / schedule.file)
