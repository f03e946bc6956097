"""The core that every front end saves through. A front end gives it the live objects, and writes its host's files.

described = saver.describe(run)
with saver.begin(call, path, described) as (draft, rung):
    ...                                       the host's own files go into draft.folder
    saver.finish(draft, rung, host_files, aftercare)
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import our_errors
from dist_tiedsave.core.options import Options
from dist_tiedsave.pipeline.aftercare import Aftercare
from dist_tiedsave.pipeline.background import Background
from dist_tiedsave.pipeline.contents import Report
from dist_tiedsave.pipeline.draft import Draft, open_draft
from dist_tiedsave.pipeline.load import loading
from dist_tiedsave.pipeline.reentry import refuse_interruption
from dist_tiedsave.pipeline.save import begin_rehearsal, begin_save, finish, finish_in_background, plan_files
from dist_tiedsave.training.own_files import write_own_files
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.run_files import HostFiles, contents_of
from dist_tiedsave.training.rungs import DescribedRun, Rung, announce, choose_rung, describe_run
from dist_tiedsave.transfer.team import Team

__all__ = ["HostFiles", "Saver"]

_REHEARSAL = ".tiedsave-rehearsal"


class Saver:
    """Owns one front end's save in flight, with its host memory."""

    def __init__(self, options: Options, native: bool, in_background: bool) -> None:
        self.options, self.native, self.in_background = options, native, in_background
        self._background = Background()
        self._turn = threading.RLock()
        self._running: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.options, self.native, self.in_background)

    def wait(self) -> None:
        """Returns when the save in flight is on disk, or raises its failure."""
        self._background.wait()

    def close(self) -> None:
        """Waits, and frees the host memory."""
        try:
            self.wait()
        except Exception:  # after Ctrl-C the save is still in flight, and reading that memory
            self._background.memory.release()
            raise
        self._background.memory.release()

    @contextmanager
    def exclusively(self, call: str) -> Iterator[None]:
        """Around a whole save or load. Other threads wait their turn, and a signal handler is refused.

        A front end hides the models from its host for part of a call, so a second call would find none.
        """
        with self._turn:
            if self._running:
                refuse_interruption(call, self._running)
            try:
                self._running = call
                yield
            finally:
                self._running = None

    def loading(self, call: str, path: Path) -> AbstractContextManager[Team]:
        """Collective."""
        return loading(call, path, self.options.timeout)

    def describe(self, run: Run, options: Options | None = None) -> DescribedRun:
        """Local."""
        with our_errors():
            return describe_run(run, options or self.options, native=self.native and run.optimizers is not None)

    @contextmanager
    def begin(
        self,
        call: str,
        path: Path,
        described: DescribedRun,
        *,
        alone: bool = False,
        within: AbstractContextManager[object] | None = None,
    ) -> Iterator[tuple[Draft, Rung]]:
        """Meets, agrees on a rung, and opens a draft. Collective unless `alone`."""
        with begin_save(call, path, described.options, alone=alone, owner=self._background, within=within) as save:
            rung = choose_rung(save.team, described)
            announce(save.team, rung)
            yield open_draft(save), rung

    def finish(self, draft: Draft, rung: Rung, host: HostFiles, aftercare: Aftercare) -> Report:
        """Adds the run's state to what the host has written, and commits it. Collective."""
        if rung.has_own_files:
            with draft.foreign_writes() as folder:
                write_own_files(draft.team, rung.described.run, folder, with_weights=rung.has_own_weights)
        planned = plan_files(draft, contents_of(draft, rung, host))
        if not self.in_background:
            return finish(planned, aftercare)
        finish_in_background(planned, aftercare, self._background)
        return Report()

    def rehearse(self, call: str, folder: Path, described: DescribedRun) -> Rung:
        """Does all of a save into `folder` but write its tensors and the host's files. Collective."""
        with begin_rehearsal(call, folder / _REHEARSAL, described.options) as save:
            rung = choose_rung(save.team, described)
            announce(save.team, rung)
            draft = open_draft(save)
            plan_files(draft, contents_of(draft, rung, HostFiles()))
        return rung
