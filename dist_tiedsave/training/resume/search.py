"""Finds the checkpoint to resume from, and verifies it."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, NoCheckpointError, UsageError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.foreign.stock_folder import front_end_of, why_not_another_tools
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.format.optimizer_record import GROUPS
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import Role, has_role, is_optimizer_file, saved_through
from dist_tiedsave.pipeline.open.reader import Unusable, open_checkpoint, open_if_intact
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, parse_run_state
from dist_tiedsave.storage.series import (
    Checkpoint,
    Series,
    check_progress_file,
    checkpoints_in,
    in_order_of_choice,
    of_all_front_ends,
    optimizer_was_deleted,
    read_run_state,
)
from dist_tiedsave.training.history import Origin, origin_of
from dist_tiedsave.training.resume.decisions import Forgiven, forgive
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.transfer.team import Team


def find(team: Team, series: Series, path: Path | None) -> Resumable | None:
    """Opens and verifies `path`, or else the newest valid checkpoint in the folder of `series`. Collective.

    The newest is the one that was written last. One whose optimizer state was deleted is taken only by name, or if no
    other is left. One that `keep_state` has cut down to its weights, or that is not finite, is taken only by name.
    The result is None if the run has no checkpoint at all.
    """
    return _by_name(team, path, series) if path else _newest(team, series)


def _by_name(team: Team, path: Path, series: Series) -> Resumable:
    found = _open(team, path, series, by_name=True)
    if isinstance(found, Unusable):
        raise found.error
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
        faults[path] = found.error
        if team.rank == 0:
            logger.warning("Skipping %s: %s", path, found.error)
    if damage := next((fault for fault in faults.values() if not isinstance(fault, NoCheckpointError)), None):
        raise DamagedError(f"There is no complete checkpoint in {series.parent}. {damage}")
    if weights_only := [series.parent / checkpoint.path for checkpoint in checkpoints if checkpoint.is_state_dropped]:
        raise DamagedError(
            f"No checkpoint in {series.parent} has optimizer state: keep_state took it out of those that are left. "
            f"To go on from the weights alone, give the path of one, such as {weights_only[0]}, and "
            f"{series.front_end.without_optimizer}."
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


def check_start_from_0(team: Team, series: Series) -> None:
    """Where a search has found nothing. Collective.

    A script may keep a checkpoint such as `best` in the folder. Another front end's shows that the script has changed.
    """
    unnumbered = team.lead(lambda: checkpoints_in(series.parent))
    for checkpoint in unnumbered:
        if checkpoint.state and (saved_by := saved_through(checkpoint.state)) is not series.front_end:
            raise UsageError(
                f"{series.parent} has no numbered checkpoint, but {checkpoint.path} was saved through "
                f"{saved_by.name}. To go on from it, give resume() its path. To start from step 0, "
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


@dataclass(frozen=True)
class _Survey:
    """What rank 0 reads of a checkpoint before any tensor is verified."""

    state: RunState | None
    origin: Origin
    forgiven: Forgiven


def _open(team: Team, path: Path, series: Series, *, by_name: bool) -> Resumable | Unusable[DamagedError]:
    """Damage is a result that all ranks agree on, so that they can go on to another checkpoint together."""
    survey = team.lead(lambda: _survey(path, series, by_name=by_name))
    if isinstance(survey, Unusable):
        return survey
    deleted = survey.forgiven.optimizer_deleted
    stems = functools.partial(_stems_to_resume, deleted)
    opened = open_if_intact(team, path, stems, whole=True, gone=survey.forgiven.files)
    if isinstance(opened, Unusable):
        return opened
    return Resumable(
        path, opened, survey.state, deleted, origin=survey.origin, scheduler_deleted=survey.forgiven.scheduler_deleted
    )


def _survey(path: Path, series: Series, *, by_name: bool) -> _Survey | Unusable[DamagedError]:
    try:
        if not disk.lexists(path):
            raise NoCheckpointError(f"{path} does not exist. Check the path.")
        folder = open_folder(path)
        state = read_run_state(folder)
        if state is None:
            _check_stock_folder(folder, series)
        origin = origin_of(path, state.lineage if state else None, series)
        with disk.cached_listing(path):
            absent = [name for name in folder.other_files() if not disk.lexists(folder.locate(name))]
        forgiven = forgive(absent, state, has_lost_optimizer=optimizer_was_deleted(folder), by_name=by_name)
    except DamagedError as error:
        return Unusable(error)
    if random_states := [name for name in forgiven.missed if has_role(name, Role.RNG)]:
        logger.warning("%s lacks %s, so the run draws other random numbers.", path, abbreviate(random_states))
    return _Survey(state, origin, forgiven)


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
        held = why_not_another_tools(folder.path) or "was never finished, or is not the folder of a checkpoint"
        if folder.has_set("model"):
            held = "holds weights alone: use load_model"
        lacking = series.front_end.marker if series.front_end.searches else None
        raise NoCheckpointError(f"{folder.path} has no {lacking or 'training state'} to resume from. It {held}.")
    check_progress_file(folder, front_end)


def _model_stems(folder: Folder) -> list[str]:
    assert folder.manifest
    return [stem for stem in folder.manifest.sets if not is_optimizer_file(stem)]


def _stems_to_resume(optimizer_deleted: bool, folder: Folder) -> list[str]:
    if folder.manifest is None or not folder.has_run_state:
        return []
    return _model_stems(folder) if optimizer_deleted else list(folder.manifest.sets)
