"""The core that every front end saves through. A front end gives it the live objects, and writes its own files.

described = saver.describe(run)
with saver.begin(call, path, described) as (staged, save_format):
    ...                                       the framework's own files go into staged.folder
    saver.finish(staged, save_format, framework_files, after_commit)
"""

from __future__ import annotations

import gc
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dist_tiedsave.core.errors import RankError, TiedSaveError, our_errors
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.run_state import RunState, StateKind
from dist_tiedsave.pipeline.load.load_plan import loading
from dist_tiedsave.pipeline.reentry import refuse_interruption
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.background import Background, wait_for_all
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.pipeline.save.kept_plan import KeptPlan
from dist_tiedsave.pipeline.save.phases import begin_dry_run, begin_save, finish, finish_in_background, plan_files
from dist_tiedsave.pipeline.save.staged_save import StagedSave, begin_staging
from dist_tiedsave.storage.series import Checkpoint, Series
from dist_tiedsave.training.data.saved_places import rank_files
from dist_tiedsave.training.history import History, Origin, history_of
from dist_tiedsave.training.policy import Policy
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.commits import Commits, call_on_commit, call_on_commit_of_all
from dist_tiedsave.training.save.fallback import DescribedRun, SaveFormat, announce, choose_format, describe_run
from dist_tiedsave.training.save.live_values import note_start_of_training
from dist_tiedsave.training.save.run_files import FrameworkFiles, contents_of
from dist_tiedsave.training.state.optimizers import bytes_to_come
from dist_tiedsave.training.state.own_files import write_own_files
from dist_tiedsave.training.state.stock_pickles import check_stock_files
from dist_tiedsave.training.triggers.due import Triggers
from dist_tiedsave.transfer.cpu_memory import reserve_snapshot
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team, meet

__all__ = ["FrameworkFiles", "Saver"]

_DRY_RUN = ".tiedsave-rehearsal"
_LAST_SAVE = "the save before the job ends"
_SECONDS_FOR_OTHERS = 10


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A description is many small objects, none of them garbage. Searching them would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Saver:
    """Owns one front end's save in flight, with its CPU memory, and the triggers that say when to save."""

    def __init__(self, options: Options, native: bool, in_background: bool, policy: Policy | None = None) -> None:
        self.options, self.native, self.in_background = options, native, in_background
        self.policy = policy or Policy()
        self.triggers = Triggers(self.policy, options.timeout)
        self.commits = Commits(self.policy.on_commit)
        self._background = Background()
        self._plan = KeptPlan()
        self._settled: dict[Path, Checkpoint] = {}
        self._turn = threading.RLock()
        self._running: str | None = None
        self._running_since: float | None = None
        self._has_saved_alone = False
        self._id = uuid.uuid4().hex
        self._history: History | None = None
        # Whether a resume has found no checkpoint, so that all is as the script built it.
        self.started_anew = False
        # That of the checkpoint that this run has last saved or loaded.
        self.lineage: Lineage | None = None

    def wait(self) -> Report | None:
        """Returns the last checkpoint's report once the save in flight is on disk, or raises its failure."""
        self._background.wait()
        call_on_commit()
        return self.commits.last

    def due(self, *, is_accumulating: bool) -> bool:
        """Collective."""
        call_on_commit()
        return self.triggers.due(is_accumulating=is_accumulating)

    def has_succeeded(self) -> bool:
        """Whether the last save is on disk. It does not wait."""
        return self._background.has_succeeded()

    def close(self) -> None:
        """Waits, and frees the CPU memory and the signal handlers."""
        try:
            self.wait()
        except Exception:  # after Ctrl-C the save is still in flight, and reading that memory
            self._background.memory.release()
            raise
        finally:
            self.triggers.stop()
        self._background.memory.release()

    def exit_if_signalled(self) -> None:
        """After a save. If all ranks have agreed to stop for a signal, it is collective, and raises SystemExit."""
        number = self.triggers.take_signal()
        if number is None:
            return
        # A launcher ends all ranks when one exits, so none may exit before the commit.
        if self._has_saved_alone and world()[0] == 0:
            self.wait()
            # The script may save on the main process only. The other ranks are then in their next step.
            with suppress(RankError), loading(_LAST_SAVE, Path(), min(self.options.timeout, _SECONDS_FOR_OTHERS)):
                pass
        else:
            with self.loading(_LAST_SAVE, Path()):
                pass
        call_on_commit()
        if world()[0] == 0:
            logger.warning("The checkpoint is saved. Exiting for %s.", signal.Signals(number).name)
        raise SystemExit(128 + number)

    @contextmanager
    def exclusively(self, call: str, *, since: float | None = None) -> Iterator[None]:
        """Around a whole save or load. Other threads wait their turn, and a signal handler is refused.

        A front end hides the models from its framework for part of a call, so a second call would find none.
        `since` is when training stopped, if that was before this call.
        """
        since = since or time.monotonic()
        with self._turn:
            if self._running:
                refuse_interruption(call, self._running)
            call_on_commit_of_all()  # before their checkpoints can be pruned
            with self.triggers.listener.holding_back(), _without_garbage_collection():
                try:
                    self._running, self._running_since = call, since
                    yield
                finally:
                    self._running = self._running_since = None
            call_on_commit()

    def after_commit(self, series: Series | None, limit: int | None, leads_node: bool | None = None) -> AfterCommit:
        policy = self.policy
        return AfterCommit(
            leads_node, series, limit, keep_state=policy.keep_state, keep_every=policy.keep_every, settled=self._settled
        )

    def loading(self, call: str, path: Path) -> AbstractContextManager[Team]:
        """Collective."""
        return loading(call, path, self.options.timeout)

    def describe(self, run: Run, options: Options | None = None) -> DescribedRun:
        """Local."""
        with our_errors():
            return describe_run(run, options or self.options, native=self.native and run.optimizers is not None)

    def describe_on_all(self, call: str, path: Path, run: Run, options: Options | None = None) -> DescribedRun:
        """Before a collective `call`. If a `state_dict()` raises on one rank, the others hear of it in that call."""
        try:
            return self.describe(run, options)
        except TiedSaveError as error:
            self.fail_on_all(error, call, path, options or self.options)

    def fail_on_all(self, error: TiedSaveError, call: str, path: Path, options: Options) -> NoReturn:
        """Meets the other ranks only to tell them. They would wait for this one until their timeout."""
        wait_for_all(self._background)
        with meet(call, path.name, options.timeout, alone=False, facts=options.shared()):
            raise error

    def begin_run(self, run: Run, origin: Origin | None = None, saved: RunState | None = None) -> None:
        """Once a checkpoint has been loaded into `run`, or without arguments where training starts anew."""
        history = self._history_of(run)
        history.begin(origin or Origin())
        history.note_fresh(self.policy.fresh_once)
        self.lineage = saved.lineage if saved else None
        if not (saved and saved.non_finite):
            note_start_of_training(run.models)

    def _history_of(self, run: Run) -> History:
        if self._history is None:
            self._history = history_of(unwrap(run.models[0])) if run.models else History()
        return self._history

    @contextmanager
    def begin(
        self,
        call: str,
        path: Path,
        described: DescribedRun,
        *,
        alone: bool = False,
        within: AbstractContextManager[object] | None = None,
        neighbours: Path | None = None,
    ) -> Iterator[tuple[StagedSave, SaveFormat]]:
        """Meets the other ranks, agrees on a format, and makes the staging folder. Collective unless `alone`."""
        self._has_saved_alone = alone
        options, began = described.options, self._running_since
        with begin_save(call, path, options, alone=alone, owner=self._background, within=within, began=began) as save:
            save_format = choose_format(save.team, described)
            announce(save.team, save_format)
            yield begin_staging(save, neighbours), save_format

    def finish(
        self,
        staged: StagedSave,
        save_format: SaveFormat,
        framework: FrameworkFiles,
        after_commit: AfterCommit,
        *,
        reports: bool = True,
        waits: bool = False,
    ) -> Report:
        """Adds the run's state to what the framework has written, and commits it. Collective.

        Unless this rank `reports`, it leaves it to the others to raise a failure in the background. A save that
        `waits` is not made in the background.
        """
        run = save_format.described.run
        if save_format.kind is StateKind.PER_RANK:
            with_weights = not (save_format.has_our_weights or run.front_end.has_stock_save)
            with staged.foreign_writes() as folder:
                write_own_files(staged.team, run, folder, with_weights=with_weights)
        elif save_format.kind is StateKind.STOCK:
            with staged.team.waiting_for_disk():
                staged.team.lead(lambda: check_stock_files(run, staged.folder))
        for name, data in rank_files(save_format.described.places, run).items():
            staged.write(name, data)
        history = self._history_of(run)
        if self.started_anew:
            history.note_fresh(self.policy.fresh_once)
        with staged.team.waiting_for_disk():
            self.lineage = staged.team.lead(lambda: history.next_lineage(staged.path, after_commit.series, self._id))
        planned = plan_files(staged, contents_of(staged, save_format, framework, self.lineage), self._plan)
        front_end, is_rank_0 = run.front_end, staged.team.rank == 0

        def note_commit(report: Report) -> None:
            if report.files:
                self.commits.note(front_end, report, is_rank_0=is_rank_0)

        if self.in_background and not waits:
            stall = finish_in_background(planned, after_commit, self._background, note_commit, reports=reports)
            report = Report(path=staged.path, step=framework.global_step, stall_seconds=stall)
        else:
            report = finish(planned, after_commit)
            note_commit(report)
        self.triggers.restart_clock()
        return report

    def dry_run(self, call: str, folder: Path, run: Run, options: Options | None = None) -> SaveFormat:
        """Does all of a save into `folder` but write its tensors and the framework's files. Collective."""
        described = self.describe_on_all(call, folder / _DRY_RUN, run, options)
        with begin_dry_run(call, folder / _DRY_RUN, described.options) as save:
            save_format = choose_format(save.team, described)
            announce(save.team, save_format)
            staged = begin_staging(save)
            staged.try_uploading()
            planned = plan_files(staged, contents_of(staged, save_format, FrameworkFiles()), self._plan)
            if self.in_background:
                more = sum(bytes_to_come(optimizer, save.team.size) for optimizer in save_format.optimizers)
                plan, is_supplied = planned.with_own_files(), planned.is_supplied_here()
                with save.team.waiting_for_disk():
                    reserve_snapshot(plan, self._background.memory, is_supplied, more)
        self.triggers.restart_clock()
        return save_format
