"""After a commit, deletes old checkpoints, or takes the training state out of them and leaves their weights.

A run touches only what it wrote or descends from.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import msgspec

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hosts import is_training_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.recovery import taking_turn
from dist_tiedsave.storage.commit.staged import IN_PLACE, STAGING, files_of_unfinished_save, read_commit
from dist_tiedsave.storage.commit.staging import staging
from dist_tiedsave.storage.folder import open_folder, parse_run_state
from dist_tiedsave.storage.series import Checkpoint, Series


def own_checkpoints(
    series: Series, lineage: Lineage, known: Mapping[Path, Checkpoint] | None = None
) -> list[Checkpoint]:
    """The checkpoints that a run wrote or descends from, newest first."""
    return [checkpoint for checkpoint in series.checkpoints(known) if checkpoint.is_in(lineage)]


def over_the_limit(
    own: list[Checkpoint], current: Checkpoint, limit: int | None, keep: Collection[Path], keep_every: int | None
) -> list[Checkpoint]:
    """Which of a run's checkpoints go, now that `current` is committed. Those in `keep` stay, and count.

    The milestones of `keep_every` stay, and do not count.

    current is    finite ones                  non-finite ones, which never count
    finite        the newest `limit` stay      the newest stays, until it is older than one that is over the limit
    non-finite    all stay                     only `current` stays
    """
    own = [c for c in own if not c.is_milestone(keep_every)]
    older = [c for c in own if c.path != current.path and c.path not in keep]
    non_finite = [c for c in older if c.is_non_finite]
    if current.is_non_finite:
        return non_finite
    if not limit:
        return []
    counted = {c.path for c in own if c.path in keep and not c.is_non_finite}
    if not current.is_milestone(keep_every):
        counted.add(current.path)
    over = [c for c in older if not c.is_non_finite][max(0, limit - len(counted)) :]
    if not over:
        return []
    return [c for c in older[older.index(over[0]) :] if c in over or c.is_non_finite]


def clear_dead_saves(series: Series, current: Path, tick: Callable[[], None], known: Collection[Path]) -> None:
    """A higher number than that of `current` may be a save that another rank has already begun."""
    for path in series.highest_first():
        is_older = (series.number(path) or 0) < (series.number(current) or 0)
        if is_older and path not in known and _is_unfinished_save(path):
            delete_checkpoint(path, tick)


def _is_unfinished_save(path: Path) -> bool:
    names = disk.names_in(path)
    if MANIFEST in names:
        return False
    only_ours = all(name.startswith(STAGING) or hosts.is_late_file(name) for name in names)
    with suppress(TiedSaveError):
        return (only_ours or files_of_unfinished_save(path) is not None) and read_commit(path) is None
    return False


def delete_checkpoint(path: Path, tick: Callable[[], None]) -> None:
    """The files that show whose it is go last, so that the next save can finish deleting a half-deleted folder."""
    logger.info("Deleting %s.", path)
    if disk.is_link(path):
        disk.delete(path)
        return

    def delete(name: str) -> None:
        disk.delete(path / name)
        tick()

    names = disk.files_under(path)
    records = [name for name in names if name.endswith(MANIFEST) or name.startswith(f"{STAGING}/{IN_PLACE}")]
    records = records or [name for name in names if _is_marker(name)]
    disk.for_each(path, delete, [name for name in names if name not in records])
    disk.for_each(path, delete, records)
    # Under DDP a slower rank may still be adding its RNG file. The next save clears that.
    disk.delete_tree(path, ignore_errors=True)


def _is_marker(name: str) -> bool:
    return "/" not in name and any(PurePosixPath(name).match(marker) for marker in hosts.markers())


def drop_older_state(own: list[Checkpoint], keep_state: int, timeout: float) -> None:
    """`own` is a run's checkpoints, newest first. Of those that can resume, only `keep_state` keep their state."""
    for checkpoint in own:
        if checkpoint.is_state_dropped:
            _finish_dropping(checkpoint.path, timeout)
    whole = [checkpoint.path for checkpoint in own if _can_resume(checkpoint)]
    for path in whole[keep_state:]:
        _drop_state(path, timeout)


def _can_resume(checkpoint: Checkpoint) -> bool:
    if checkpoint.state is None or checkpoint.is_non_finite:
        return False
    if checkpoint.has_only_weights or checkpoint.is_state_dropped:
        return False
    with suppress(TiedSaveError):
        open_folder(checkpoint.path).check_sizes()
        return not disk.is_link(checkpoint.path)
    return False


def _finish_dropping(path: Path, timeout: float) -> None:
    """A job that was killed after the commit has left the files, and nothing else would ever delete them."""
    with suppress(TiedSaveError):
        if not disk.is_link(path) and open_folder(path).staged:
            with taking_turn(path, timeout):
                pass


def _drop_state(path: Path, timeout: float) -> None:
    """It is a commit like any other: of a manifest without those files, which says to delete them."""
    folder = open_folder(path)
    manifest, state = folder.manifest, parse_run_state(folder)
    assert manifest and state
    if None in state.models:
        return  # the weights are in the engine's or a hook's own files
    gone = {name for name in manifest.files if is_training_file(name)}
    state = msgspec.structs.replace(
        state, thinned=True, optimizers=0, schedulers=[], native=None, per_rank=False, stamp=None
    )
    without_state = replace(
        manifest,
        id=uuid.uuid5(uuid.NAMESPACE_OID, manifest.id).hex,  # the same on each node that has a copy
        sets={stem: record for stem, record in manifest.sets.items() if gone.isdisjoint(record.files)},
        files={name: record for name, record in manifest.files.items() if name not in gone},
        replaces=sorted(gone),
        state=state.to_json(),
    )
    logger.info("Taking the optimizer state out of %s.", path)
    with staging(path, timeout, without_state.id) as staged:
        staged.commit(without_state, timeout)
