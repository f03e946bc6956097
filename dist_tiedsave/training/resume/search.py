"""Finds the checkpoint to resume from, and verifies it."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import DamagedError, NoCheckpointError, UsageError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import numbered
from dist_tiedsave.foreign.stock_folder import front_end_of
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.format.optimizer_record import GROUPS, OptimizerRecord
from dist_tiedsave.format.run_state import PLAIN, FrontEnd, RunState
from dist_tiedsave.pipeline.open.reader import CheckpointReader, Unusable, open_checkpoint, open_if_intact
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.storage.records import check_trainer_state, parse_run_state, read_optimizer_record, read_run_state
from dist_tiedsave.storage.series import (
    OPTIMIZER_FILES,
    Checkpoint,
    Series,
    checkpoints_in,
    in_order_of_choice,
    of_all_front_ends,
    optimizer_was_deleted,
)
from dist_tiedsave.training.history import Origin, origin_of
from dist_tiedsave.transfer.team import Team

_TRAINERS_OPTIONAL = re.compile(r"scheduler\.pt|rng_state(_\d+)?\.pth")
_STOCK_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|.*_states\.pt")


@dataclass(frozen=True)
class Translated:
    """What a stock checkpoint would have in its small files, if it were ours."""

    state: RunState
    optimizers: list[OptimizerRecord]
    schedulers: list[dict[str, Any]]


@dataclass(frozen=True)
class Resumable:
    path: Path
    opened: CheckpointReader
    # None for a folder that stock code wrote, unless it has been `translated`.
    state: RunState | None
    optimizer_deleted: bool = False
    # Newer checkpoints that are damaged or unfinished.
    skipped: tuple[Path, ...] = ()
    translated: Translated | None = None
    origin: Origin = field(default_factory=Origin)

    @property
    def weights_only(self) -> bool:
        return self.optimizer_deleted or bool(self.state and (self.state.only_model or self.state.thinned))

    @property
    def stock_loads_weights(self) -> bool:
        """An engine's own files hold the weights too, and it loads them along with the optimizer state."""
        state = self.state
        if state is None:
            return True
        if state.saved_through == "checkpointer":
            return False
        if state.stock_weights is not None:
            return True
        if state.native is None or state.engine == PLAIN:
            return False
        return not self.weights_only or None in state.models

    def local_files(self, team: Team, scratch: Path) -> Path:
        """A folder in which this rank finds all files that are read whole. Collective."""
        return self.opened.local_files(team, scratch, lambda name: not self.is_read_by_pieces(name))

    def is_read_by_pieces(self, name: str) -> bool:
        """Whether this is one of the files that no rank needs a copy of."""
        if self.state and self.state.stock_weights:
            return False
        if self.translated and _STOCK_WEIGHTS.fullmatch(name):
            return True  # a second copy, beside the engine's
        return any(name in listing.files for listing in self.opened.listings.values())

    def optimizer_record(self, index: int, files: Path) -> OptimizerRecord:
        if self.translated:
            return self.translated.optimizers[index]
        return read_optimizer_record(files / numbered("optimizer", index) / GROUPS)

    def scheduler_state(self, index: int, files: Path, unpickle: Callable[[Path], Any]) -> Any:
        assert self.state
        if self.translated:
            return copy.deepcopy(self.translated.schedulers[index])
        return unpickle(disk.real_path(files) / self.state.scheduler_file(index))


def find(team: Team, path: Path | None, series: Series) -> Resumable:
    """Opens and verifies `path`, or else the newest checkpoint in the folder of `series` that is valid. Collective.

    The newest is the one that was written last. One whose optimizer state was deleted is taken only by name, or if no
    other is left. One that is thinned or not finite is taken only by name.
    """
    found = _by_name(team, path, series) if path else _newest(team, series)
    if found is None:
        raise NoCheckpointError(f"There is no complete checkpoint in {series.parent}. Start the run without resuming.")
    return found


def find_if_any(team: Team, path: Path | None, series: Series, front_end: FrontEnd) -> Resumable | None:
    """As `find`, but None if the run has no checkpoint at all. Collective."""
    found = _by_name(team, path, series) if path else _newest(team, series)
    if found is None:
        unnumbered = team.lead(lambda: checkpoints_in(series.parent))
        _check_start_from_0(team, unnumbered, series, front_end)
    return found


def _by_name(team: Team, path: Path, series: Series) -> Resumable:
    found = _open(team, path, series, by_name=True)
    if isinstance(found, DamagedError):
        raise found
    if team.rank == 0 and found.state and found.state.non_finite:
        logger.warning("%s has NaN or infinity in %s.", path, abbreviate(found.state.non_finite, 3))
    return found


def _newest(team: Team, series: Series) -> Resumable | None:
    """If no checkpoint that is there can be taken, the error is not one that scripts catch to start anew."""
    checkpoints = team.lead(lambda: _listed(series))
    faults: dict[Path, DamagedError] = {}
    for candidate in in_order_of_choice(checkpoints):
        path = series.parent / candidate.path
        found = _open(team, path, series, by_name=False)
        if isinstance(found, Resumable):
            if team.rank == 0:
                _warn_of_newer(checkpoints[: checkpoints.index(candidate)], series)
            return replace(found, skipped=tuple(faults))
        faults[path] = found
        if team.rank == 0:
            logger.warning("Skipping %s: %s", path, found)
    if damage := next((fault for fault in faults.values() if not isinstance(fault, NoCheckpointError)), None):
        raise DamagedError(f"There is no complete checkpoint in {series.parent}. {damage}")
    if thinned := [series.parent / checkpoint.path for checkpoint in checkpoints if checkpoint.is_state_dropped]:
        raise DamagedError(
            f"No checkpoint in {series.parent} has optimizer state: keep_state took it out of those that are left. "
            f"To go on from the weights alone, give the path of one, such as {thinned[0]}."
        )
    if diverged := [series.parent / checkpoint.path for checkpoint in checkpoints if checkpoint.is_non_finite]:
        raise DamagedError(
            f"There is no finite checkpoint in {series.parent}: training had diverged when {diverged[0]} was saved. "
            "Delete it to start anew, or give its path to load it all the same."
        )
    return None


def _listed(series: Series) -> list[Checkpoint]:
    """With relative paths, since another node may mount the folder elsewhere."""
    checkpoints = of_all_front_ends(series)
    paths = {checkpoint.path for checkpoint in checkpoints}
    for path in itertools.takewhile(lambda path: path not in paths, series.highest_first()):
        logger.warning("Skipping %s: it holds no training state, or was never finished.", path)
    return [replace(checkpoint, path=checkpoint.path.relative_to(series.parent)) for checkpoint in checkpoints]


def _warn_of_newer(newer: list[Checkpoint], series: Series) -> None:
    for checkpoint in newer:
        if checkpoint.is_non_finite:
            logger.warning("Skipping %s: it holds NaN or infinity.", series.parent / checkpoint.path)
        elif checkpoint.has_only_weights:
            logger.warning("Skipping %s: its optimizer state was deleted.", series.parent / checkpoint.path)


def _check_start_from_0(team: Team, unnumbered: list[Checkpoint], series: Series, front_end: FrontEnd) -> None:
    """A script may keep a checkpoint such as `best` there. Another front end's shows that the script has changed."""
    for checkpoint in unnumbered:
        if checkpoint.state and checkpoint.state.saved_through != front_end:
            raise UsageError(
                f"{series.parent} has no numbered checkpoint, but {checkpoint.path} was saved through "
                f"{checkpoint.state.saved_through}. To go on from it, give resume() its path. To start from step 0, "
                "move it away or choose another folder."
            )
    if unnumbered and team.rank == 0:
        logger.warning(
            "This run starts from step 0, since no folder is named %s<number>. "
            "To go on from another checkpoint there, such as %s, give resume() its path.",
            series.prefix,
            unnumbered[-1].path,
        )


def find_weights(team: Team, path: Path) -> Resumable | None:
    """Opens and verifies only the weights of one of our checkpoints. None if they are not ours. Collective."""
    state = team.lead(lambda: parse_run_state(open_folder(path)))
    if state is None or None in state.models:
        return None
    opened = open_checkpoint(team, path, _model_stems)
    return Resumable(path, opened, state, optimizer_deleted=True)


def _open(team: Team, path: Path, series: Series, *, by_name: bool) -> Resumable | DamagedError:
    """Damage is returned and not raised, so that the team can go on to another checkpoint."""

    def survey() -> tuple[RunState | None, Origin, bool, list[str]] | DamagedError:
        try:
            if not disk.lexists(path):
                raise NoCheckpointError(f"{path} does not exist. Check the path.")
            folder = open_folder(path)
            state = read_run_state(folder)
            if state is None:
                _check_stock_folder(folder, series)
            origin = origin_of(path, state.lineage if state else None, series)
            return state, origin, *_deleted_on_purpose(folder, state, by_name=by_name)
        except DamagedError as error:
            return error

    surveyed = team.lead(survey)
    if isinstance(surveyed, DamagedError):
        return surveyed
    state, origin, deleted, gone = surveyed
    opened = open_if_intact(team, path, functools.partial(_stems_to_resume, deleted), whole=True, gone=gone)
    return opened.error if isinstance(opened, Unusable) else Resumable(path, opened, state, deleted, origin=origin)


def _deleted_on_purpose(folder: Folder, state: RunState | None, *, by_name: bool) -> tuple[bool, list[str]]:
    """Whether the optimizer starts anew, and the files whose absence is no damage. Stock resumes without these:

    absent                          is forgiven                    and then
    all of the optimizer state      always, with any small file    the optimizer and the scheduler start anew
    training_args.bin               always                         nothing: no resume reads it
    Trainer's scheduler.pt          in a checkpoint given by name  as without the optimizer state, as in stock
    Trainer's RNG files             in a checkpoint given by name  the generators stay as they are

    Where we choose the checkpoint, the last two more likely mean a copy that was cut short.
    """
    with disk.cached_listing(folder.path):
        absent = [name for name in folder.other_files() if not disk.lexists(folder.locate(name))]
    if optimizer_was_deleted(folder):
        return True, absent
    gone = [name for name in absent if name == "training_args.bin"]
    deleted = [name for name in absent if _TRAINERS_OPTIONAL.fullmatch(name)]
    if deleted and by_name and state and state.saved_through == "trainer":
        logger.warning("%s lacks %s, so this resume is not exact.", folder.path, abbreviate(deleted))
        gone += deleted
    return "scheduler.pt" in gone, gone


def _check_stock_folder(folder: Folder, series: Series) -> None:
    if disk.exists(folder.path / "optimizer" / GROUPS):
        raise DamagedError(
            f"{folder.path / MANIFEST} is missing or was replaced. "
            "Resume from another checkpoint, or take the weights with load_model."
        )
    front_end = front_end_of(folder.path)
    if front_end is None:
        if inside := checkpoints_in(folder.path):
            names = abbreviate(checkpoint.path.relative_to(folder.path) for checkpoint in inside)
            raise NoCheckpointError(f"{folder.path} is the folder of a run. Give one of its checkpoints: {names}.")
        held = "holds weights alone: use load_model" if folder.has_set("model") else "was never finished"
        lacking = "training state" if series.stock_marker == MANIFEST else series.stock_marker
        raise NoCheckpointError(f"{folder.path} has no {lacking} to resume from. It {held}.")
    if front_end == "trainer":
        check_trainer_state(folder, None)


def _model_stems(folder: Folder) -> list[str]:
    assert folder.manifest
    return [stem for stem in folder.manifest.sets if not OPTIMIZER_FILES.fullmatch(stem)]


def _stems_to_resume(optimizer_deleted: bool, folder: Folder) -> list[str]:
    if folder.manifest is None or not folder.has_run_state:
        return []
    return _model_stems(folder) if optimizer_deleted else list(folder.manifest.sets)
