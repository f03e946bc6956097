"""Numbered checkpoints for a script that uses neither Accelerate nor Trainer."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat import check_installed
from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.format.data_record import MOST_STEPS
from dist_tiedsave.format.run_state import Names
from dist_tiedsave.hosts.checkpointer import CHECKPOINTER
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training import roles
from dist_tiedsave.training.data.followed import FollowedInState
from dist_tiedsave.training.data.steps import StepCounter
from dist_tiedsave.training.policy import Interval, OnCommit, Policy, Signals, checked_policy
from dist_tiedsave.training.resume.phases import OwnSteps, Resume
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.live_values import note_infinite_weights, note_start_of_training
from dist_tiedsave.training.save.saver import FrameworkFiles, Saver
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.attempt import announce_start
from dist_tiedsave.transfer.team import Team

_Arguments = tuple[Path, Mapping[str, Any], int | None, Options, bool, Policy]


class Checkpointer:
    """Saves `state` as `folder/checkpoint-<step>`, and resumes it on any engine and number of ranks.

    `state` has, by name: modules, DeepSpeed engines, optimizers, schedulers, data loaders, plain dicts, and any
    object with state_dict() and load_state_dict(). It is read at each call, so an entry may be replaced. The first
    module is at the checkpoint's root. Making a Checkpointer is not collective.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        keep: int | None = None,
        every: Interval | None = None,
        signals: Signals | None = None,
        keep_state: int | None = None,
        keep_every: int | None = None,
        on_commit: OnCommit | None = None,
        fresh: Iterable[str] | None = None,
        strict: bool = True,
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
        roles.run_of(state, CHECKPOINTER)
        options = Options(max_shard_size, ties, writers, trainable_only, timeout, progress)
        policy = checked_policy(
            every=every,
            signals=signals,
            keep_state=keep_state,
            keep_every=keep_every,
            on_commit=on_commit,
            fresh=fresh,
            strict=strict,
            names=list(state),
        )
        self.__setstate__((as_path(folder), state, keep, options, background, policy))
        note_infinite_weights(self._run().models)
        self._followed.take_over_iterators()
        self._saver.triggers.listener.listen()

    def __getstate__(self) -> _Arguments:
        """A copy, as of an object that holds this one, has the same arguments and no save in flight."""
        saver = self._saver
        return self._series.parent, self._state, self._keep, saver.options, saver.in_background, saver.policy

    def __setstate__(self, arguments: _Arguments) -> None:
        folder, self._state, self._keep, options, background, policy = arguments
        self._series = Series(folder, CHECKPOINTER)
        self._saver = Saver(options, native=False, in_background=background, policy=policy)
        self._counter = StepCounter()
        self._followed = FollowedInState(self._counter, self._state)

    def save(self, step: int) -> Report:
        """Collective. With `background=True` it returns once the state is copied, and the report has no files.

        If `due()` was true because of a signal, it waits for the commit and raises SystemExit on every rank.
        """
        step, saver, call = _checked_step(step), self._saver, "Checkpointer.save"
        with saver.exclusively(call):
            path = self._series.path(step)
            self._credit_unseen_steps(step)
            with saver.begin(call, path, saver.describe_on_all(call, path, self._run())) as (staged, save_format):
                staged.team.agree({"the step": str(step)})
                staged.write(*rng.own_file())
                after_commit = saver.after_commit(self._series, self._keep)
                report = saver.finish(staged, save_format, FrameworkFiles(global_step=step), after_commit)
        saver.exit_if_signalled()
        return report

    def due(self) -> bool:
        """Whether to save now, because of `every` or `signals`. Collective, and the same on all ranks."""
        engines = [value for value in self._state.values() if isinstance(value, engine_classes())]
        # The script may have replaced one.
        self._counter.watch(engines, [v for v in self._state.values() if isinstance(v, torch.optim.Optimizer)])
        is_accumulating = self._counter.is_accumulating(self._followed.loaders())
        is_accumulating |= any(engine.micro_steps % engine.gradient_accumulation_steps() for engine in engines)
        if is_due := self._saver.due(is_accumulating=is_accumulating):
            self._followed.note_due()
        return is_due

    def resume(self, path: str | os.PathLike[str] | None = None) -> Position:
        """Loads `path`, or the newest valid checkpoint if there is one, and makes a dry run of a save. Collective."""
        given, saver, call = None if path is None else as_path(path), self._saver, "Checkpointer.resume"
        with saver.exclusively(call):
            with saver.loading(call, given or self._series.parent) as team:
                resume = Resume.open_if_any(team, self._series, given)
                position = self._load(team, resume) if resume else self._start_anew()
            self._counter.unseen_steps(position.step)
            self._followed.note_resume()
            saver.dry_run(call, self._series.parent, self._for_dry_run(resumed=resume is not None))
        return position

    def wait(self) -> Report | None:
        """Returns the last checkpoint's report once it is on disk, or raises the failure of a background save."""
        return self._saver.wait()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._saver.close()
        finally:
            self._counter.stop()
            self._followed.stop()

    def _run(self, order: Names | None = None) -> Run:
        run, policy = roles.run_of(self._state, CHECKPOINTER, order), self._saver.policy
        self._counter.watch(run.models, run.real_optimizers())
        return replace(
            run,
            loaders=self._followed.loaders(),
            waiting_places=self._followed.waiting,
            fresh=policy.fresh,
            strict=policy.strict,
        )

    def _credit_unseen_steps(self, step: int) -> None:
        """The script's own count comes first: a captured graph, for one, runs no hook."""
        if unseen := self._counter.unseen_steps(step):
            for follower in self._followed.loaders():
                follower.track.credit_steps(unseen)

    def _for_dry_run(self, *, resumed: bool) -> Run:
        """An object's state_dict() may change it. After a resume we know that it can be saved, and do not call it."""
        run = replace(self._run(), loaders=(), waiting_places=None)
        return replace(run, objects={}) if resumed else run

    def _start_anew(self) -> Position:
        self._saver.started_anew = True
        self._followed.loaders()
        self._followed.start_anew()
        note_start_of_training(self._run().models)
        return Position()

    def _load(self, team: Team, resume: Resume) -> Position:
        assert resume.state
        resume.settle_fresh(self._saver)
        run = self._run(resume.state.names)

        def count_from(position: Position) -> None:
            if run.fresh_optimizers:
                self._counter.go_to(position.step)

        with resume:
            resume.check(team, run)
            resume.fill(team, run)
            return resume.finish(team, run, self._saver, OwnSteps(count_from=count_from))


def _checked_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= operator.index(step) <= MOST_STEPS:
            return operator.index(step)
    except TypeError:
        pass
    raise UsageError(f"step={step!r} is not a count of optimizer steps. Give a whole number from 0 to 2**63 - 1.")
