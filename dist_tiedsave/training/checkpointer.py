"""Numbered checkpoints for a script that uses neither Accelerate nor Trainer."""

from __future__ import annotations

import functools
import operator
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from dist_tiedsave.compat import check_installed
from dist_tiedsave.core.errors import NoCheckpointError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.pipeline.aftercare import Aftercare
from dist_tiedsave.pipeline.contents import Report
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series, checkpoints_in
from dist_tiedsave.training import rng, roles
from dist_tiedsave.training.finding import Resumable, find
from dist_tiedsave.training.resume import check_native, restore, saved_progress, warn_if_weights_only
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.saver import HostFiles, Saver
from dist_tiedsave.transfer.attempt import announce_start
from dist_tiedsave.transfer.team import Team

_unpickle = functools.partial(torch.load, map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class Position:
    """Where a resumed run stands. It is all zeros and None if there was no checkpoint."""

    # Optimizer steps done.
    step: int = 0
    # These two are 0 unless the checkpoint records them. Samples are counted over all ranks.
    epoch: int = 0
    samples: int = 0
    path: Path | None = None


class Checkpointer:
    """Saves `state` as `folder/checkpoint-<step>`, and resumes it on any engine and number of ranks.

    `state` has, by name: modules, DeepSpeed engines, optimizers, schedulers, plain dicts, and any object with
    state_dict() and load_state_dict(). It is read at each call, so an entry may be replaced. The first module is at
    the checkpoint's root. Making a Checkpointer is not collective.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        keep: int | None = None,
        background: bool = False,
        trainable_only: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        writers: int | str = "auto",
        ties: str = "once",
        progress: bool | None = None,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep={keep!r} is not a number of checkpoints. Give 1 or more, or None to keep all.")
        check_installed()
        announce_start()
        roles.run_of(state, "checkpointer")
        options = Options(max_shard_size, ties, writers, trainable_only, timeout, progress)
        self._state, self._keep = state, keep
        self._series = Series(as_path(folder), "checkpoint-", MANIFEST)
        self._saver = Saver(options, native=False, in_background=background)

    def save(self, step: int) -> Report:
        """Collective. With `background=True` it returns once the state is copied, and the report is empty."""
        step, saver = _checked_step(step), self._saver
        with saver.exclusively("Checkpointer.save"):
            described = saver.describe(roles.run_of(self._state, "checkpointer"))
            with saver.begin("Checkpointer.save", self._series.path(step), described) as (draft, rung):
                draft.team.agree({"the step": str(step)})
                if draft.team.rank == 0:
                    self._warn_of_later_checkpoints(step)
                draft.write(rng.rng_file(draft.team.rank), rng.rng_states())
                aftercare = Aftercare(series=self._series, limit=self._keep)
                return saver.finish(draft, rung, HostFiles(global_step=step), aftercare)

    def resume(self, path: str | os.PathLike[str] | None = None) -> Position:
        """Loads `path`, or the newest sound checkpoint if there is one, and then rehearses a save. Collective."""
        given, saver, call = None if path is None else as_path(path), self._saver, "Checkpointer.resume"
        with saver.exclusively(call):
            with saver.loading(call, given or self._series.parent) as team:
                found = self._find(team, given)
                position = Position() if found is None else self._load(team, found)
            saver.rehearse(call, self._series.parent, saver.describe(self._to_rehearse(resumed=found is not None)))
        return position

    def wait(self) -> None:
        """Returns when a background save is on disk, or raises its failure."""
        self._saver.wait()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *_: object) -> None:
        self._saver.close()

    def _to_rehearse(self, *, resumed: bool) -> Run:
        """An object's state_dict() may change it: a loader's starts the epoch, before the script has set which.

        So it is not called on loaders, nor on any object after a resume, which shows that it was saved before.
        """
        run = roles.run_of(self._state, "checkpointer")
        if resumed:
            return replace(run, objects={})
        return replace(run, objects={name: o for name, o in run.objects.items() if not isinstance(o, DataLoader)})

    def _warn_of_later_checkpoints(self, step: int) -> None:
        """After a run has gone back to an earlier step. They may be the user's best, so they are not deleted."""
        if later := self._series.sound_after(step):
            warn_once(
                f"{later[0]} has a higher step than this run, so resume() would take it, and `keep` counts it as "
                "newer. If you have gone back on purpose, move the later checkpoints away."
            )

    def _find(self, team: Team, path: Path | None) -> Resumable | None:
        if path is None and team.lead(self._series.is_empty):
            if team.rank == 0 and (others := checkpoints_in(self._series.parent)):
                logger.warning(
                    "This run starts from step 0, since no folder is named checkpoint-<step>. "
                    "To go on from another checkpoint there, such as %s, give resume() its path.",
                    others[-1],
                )
            return None
        found = find(team, path, self._series)
        if found.state is None:
            raise NoCheckpointError(f"{found.path} holds weights alone, and no training state. Use load_model.")
        return found

    def _load(self, team: Team, found: Resumable) -> Position:
        assert found.state
        run = roles.run_of(self._state, "checkpointer", found.state.names)
        check_native(found, run, team.size)
        warn_if_weights_only(team, found)
        with tempfile.TemporaryDirectory() as scratch:
            files = found.local_files(team, Path(scratch))
            restore(team, found, run, files, _unpickle).load_objects()
            if team.rank < found.state.ranks and disk.exists(files / rng.rng_file(team.rank)):
                rng.restore_rng_states(files / rng.rng_file(team.rank))
            else:
                rng.seed_new_rank(files / rng.rng_file(0), team.rank)
            step, samples = saved_progress(found, files)
            found.opened.confirm_unchanged(team)
        return Position(step, samples=samples, path=found.path)


def _checked_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and operator.index(step) >= 0:
            return operator.index(step)
    except TypeError:
        pass
    raise UsageError(f"step={step!r} is not a count of optimizer steps. Give a whole number, 0 or more.")
