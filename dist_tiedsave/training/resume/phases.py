"""The one resume, as four phases. They are separate calls because Trainer makes them from different places.

open      finds a checkpoint, verifies it, and translates it if it is a stock one that the stock load would not take
check     fetches the small files, and refuses what does not fit. Nothing live has changed so far
fill      loads the weights, the optimizers and the schedulers
finish    restores all the rest, in one order for every front end
"""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import MismatchError, NoCheckpointError
from dist_tiedsave.core.log import logger
from dist_tiedsave.foreign.stock_load import StockLoad
from dist_tiedsave.format.run_state import RunState, StateKind
from dist_tiedsave.pipeline.open.stand_in_folders import real_folder
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.records import read_progress
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.notices import tell_of_resume
from dist_tiedsave.training.resume import decisions, search
from dist_tiedsave.training.resume.checks.losses import check_losses
from dist_tiedsave.training.resume.checks.random_states import check_rng_file
from dist_tiedsave.training.resume.fresh import AsBuilt
from dist_tiedsave.training.resume.from_stock import as_portable, progress_in_stock
from dist_tiedsave.training.resume.loaders import Places, places_in
from dist_tiedsave.training.resume.objects import MatchedObjects
from dist_tiedsave.training.resume.parts import Parts
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.resume.pruned_ranks import PrunedRanks, check_pruned_ranks
from dist_tiedsave.training.resume.restore import loading_more, restore
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run, Unpickle
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team

_EVERYTHING = Parts()
_unpickle_safely = functools.partial(torch.load, map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class OwnSteps:
    """The steps of `finish` that a front end takes in its own way, in their order."""

    # Has the stock code load the files that are its own.
    load_stock_files: Callable[[], None] | None = None
    # Tells the front end how many steps were done.
    count_from: Callable[[Position], None] | None = None
    # Without this step, the run's loaders go to the places that `check` has found for them.
    move_loaders: Callable[[], None] | None = None
    # Without this step, the generators are set from our own RNG files, if the front end uses those.
    set_generators: Callable[[], None] | None = None


class Resume:
    """One resume from one checkpoint. As a context manager it removes its temporary files at the end."""

    def __init__(self, found: Resumable, seconds_to_open: float = 0.0) -> None:
        self.found = found
        # A script may do much else between `open` and `check`, which is not the resume's time.
        self._seconds_to_open, self._checked_at = seconds_to_open, time.monotonic()
        # From `check` on, a real folder in which this rank has all files that are read whole.
        self.files = found.path
        self._scratch = ExitStack()
        self._built: AsBuilt | None = None
        self._objects: MatchedObjects = []
        self._places = Places()
        self._pruned: list[PrunedRanks] = []
        self._progress: tuple[int, int] | None = None

    @property
    def path(self) -> Path:
        return self.found.path

    @property
    def state(self) -> RunState | None:
        """None if the checkpoint is a stock one that is left to the stock load."""
        return self.found.state

    @classmethod
    def open(cls, team: Team, series: Series, path: Path | None, stock: StockLoad | None = None) -> Resume:
        """Opens `path`, or else the newest valid checkpoint. `stock` is the front end's stock load. Collective."""
        began, found = time.monotonic(), search.find(team, series, path)
        if found is None:
            raise NoCheckpointError(
                f"There is no complete checkpoint in {series.parent}. Start the run without resuming."
            )
        return cls._of(team, found, stock, began)

    @classmethod
    def open_if_any(
        cls, team: Team, series: Series, path: Path | None, stock: StockLoad | None = None
    ) -> Resume | None:
        """As `open`, but None if the run has no checkpoint at all, and so starts from step 0. Collective."""
        began, found = time.monotonic(), search.find(team, series, path)
        if found is None:
            search.check_start_from_0(team, series)
            return None
        return cls._of(team, found, stock, began)

    @classmethod
    def open_weights(cls, team: Team, path: Path) -> Resume | None:
        """Opens only the weights, which `fill` then loads. None if they are not ours. Collective."""
        found = search.find_weights(team, path)
        return cls(found) if found else None

    @classmethod
    def _of(cls, team: Team, found: Resumable, stock: StockLoad | None, began: float) -> Resume:
        found = as_portable(team, found, stock)
        if found.state is None and stock is None:
            raise NoCheckpointError(f"{found.path} holds weights alone, and no training state. Use load_model.")
        return cls(found, time.monotonic() - began)

    def settle_fresh(self, saver: Saver) -> None:
        """Takes out of `saver.policy.fresh` what has been applied already. Call it before the `Run` is made."""
        found, lacking = self.found, []
        if found.weights_only or found.lacks_schedulers:
            names = found.state.names if found.state else None
            lacking = ["optimizer", "scheduler", *(names.optimizers + names.schedulers if names else ())]
        spent = decisions.spent_fresh(saver.policy.fresh_once, found.origin.fresh, lacking)
        saver.policy = saver.policy.with_spent(spent)
        if spent and world()[0] == 0:
            logger.warning(
                "%s comes from a run that began with fresh=%s, so that is not applied again. "
                "To apply it again, give this run another folder.",
                found.path, sorted(spent),
            )  # fmt: skip

    def check(self, team: Team, run: Run, parts: Parts = _EVERYTHING) -> None:
        """Collective."""
        found, state, self._checked_at = self.found, self.state, time.monotonic()
        if run.optimizers is not None:
            self.note_as_built(run)
        if state is None:
            self.files = real_folder(team, found.path, self.scratch_folder())
            self._places = places_in(None, self.files, run, lambda: team.lead(lambda: progress_in_stock(self.files)))
            self._check_pruned_ranks(team, run, parts)
            return

        misfit = decisions.misfit_of_own_files(
            state, run.front_end, run.engine, team.size, weights_only=found.weights_only
        )
        if misfit:
            raise MismatchError(
                f"{found.path} holds the engine's own files, because {state.native}. They are {misfit}. "
                "Resume as it was saved, or take the weights alone with load_model."
            )

        def is_needed(name: str) -> bool:
            if hosts.is_late_file(name):
                return name in hosts.late_files(team.rank)
            return not found.is_read_by_pieces(name)

        self.files = found.opened.local_files(team, self.scratch_folder(), is_needed)
        check_losses(found, run, parts, self.files, say=team.rank == 0)
        self._check_files_read_later(team.rank, state, run)
        self._places = places_in(state, self.files, run, lambda: (state.global_step, state.ranks))
        self._check_pruned_ranks(team, run, parts)

    def _check_pruned_ranks(self, team: Team, run: Run, parts: Parts) -> None:
        is_exact = run.strict and parts.exact and not parts.leaves_out_optimizers(run)
        self._pruned = check_pruned_ranks(team, self.found, run, self.files, is_exact=is_exact)
        for pruned in self._pruned:
            if not pruned.has_all_weights:
                pruned.restore()  # the load puts the kept ranks where the live pattern has them

    def _check_files_read_later(self, rank: int, state: RunState, run: Run) -> None:
        """These are read when it is too late to change nothing."""
        manifest = self.found.opened.manifest
        if self.found.has_portable_optimizer:
            self.found.optimizer_record(0, self.files)  # the position comes from it, even if no optimizer is loaded
        if manifest is None or self.found.translated:
            return
        if run.front_end.rng and "rng" not in run.fresh:
            check_rng_file(self.files, run.front_end.rng, rank, state.ranks, manifest.files)

    def note_as_built(self, run: Run) -> None:
        """Remembers the optimizers and schedulers for `fresh=`. Call it if they did not yet exist at `check`."""
        if self._built is None and run.front_end.takes_fresh:
            self._built = AsBuilt(run)

    def fill(self, team: Team, run: Run, parts: Parts = _EVERYTHING, unpickle: Unpickle = _unpickle_safely) -> None:
        """Loads what is ours to load. `unpickle` reads the files of schedulers and of each rank. Collective."""
        if self.state:
            self._objects = restore(team, self.found, run, self.files, unpickle, parts)

    def finish(self, team: Team, run: Run, saver: Saver, own: OwnSteps, *, steps_in_stock: int = 0) -> Position:
        """Collective. `steps_in_stock` are the steps done, if only the stock load could tell them.

        The objects come before `fresh` is put back, since one of them may set a learning rate. The generators come
        last, since any other step may draw from them.
        """
        if own.load_stock_files:
            own.load_stock_files()
        for pruned in self._pruned:
            pruned.restore()
        for target, state_dict in self._objects:
            with loading_more(type(target).__name__, self.loaded_so_far()):
                target.load_state_dict(state_dict())
        if self._built:
            self._built.put_back(self.path)
        self._objects, self._built = [], None

        position = self.position(run, steps_in_stock)
        if own.count_from:
            own.count_from(position)
        if own.move_loaders:
            own.move_loaders()
        else:
            self._places.move_loaders(run)
        if "rng" not in run.fresh:
            self._set_generators(run, own)

        self.found.opened.confirm_unchanged(team)
        saver.begin_run(run, self.found.origin, self.state)
        if team.rank == 0:
            seconds = self._seconds_to_open + time.monotonic() - self._checked_at
            tell_of_resume(run.front_end, self.path, position.step, self._nbytes(), seconds)
        return position

    def _nbytes(self) -> int:
        """As the report of its save counted them."""
        if self.state is None or self.state.kind is not StateKind.PORTABLE:
            return disk.total_size(self.path)
        return sum(t.nbytes for listing in self.found.opened.listings.values() for t in listing.tensors.values())

    def _set_generators(self, run: Run, own: OwnSteps) -> None:
        if own.set_generators:
            own.set_generators()
        elif self.state and run.front_end.rng is hosts.OUR_RNG_FILES:
            rng.restore_own_states(self.files, self.state.ranks)

    def position(self, run: Run, steps_in_stock: int = 0) -> Position:
        """Where the run will stand. Before `check`, only a rank that sees the folder can tell."""
        if derived := self._places.derived:
            step = self.steps_and_samples()[0] if self.state else steps_in_stock
            return Position(step, derived.epoch, derived.samples, self.path)
        if self.state:
            step, samples = self.steps_and_samples()
            return decisions.position_of(self.state, run.front_end, run.fresh, self.path, step=step, samples=samples)
        if run.front_end.progress_file:
            step, epochs = read_progress(self.files, run.front_end)
            return Position(step, int(epochs), path=self.path)
        return Position(steps_in_stock, path=self.path)

    def steps_and_samples(self) -> tuple[int, int]:
        """As the checkpoint counts them, whatever its data loaders recorded."""
        self._progress = self._progress or self.found.steps_and_samples(self.files)
        return self._progress

    def loaded_so_far(self) -> str:
        """What `fill` has loaded, in words for a message."""
        return "the weights" if self.found.weights_only else "the weights, the optimizer state and the schedulers"

    def scratch_folder(self) -> Path:
        """A new temporary folder that lasts as long as this resume."""
        return Path(self._scratch.enter_context(tempfile.TemporaryDirectory()))

    def __enter__(self) -> Resume:
        return self

    def __exit__(self, *_: object) -> None:
        self.found.opened.release()
        self._scratch.close()
