"""Deletes old checkpoints after a commit. A run deletes only what it wrote or descends from."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.staged import IN_PLACE, STAGING, files_of_unfinished_save, read_commit
from dist_tiedsave.storage.series import Checkpoint, Series


def own_checkpoints(series: Series, lineage: Lineage) -> list[Checkpoint]:
    """The checkpoints that a run wrote or descends from, newest first."""
    return [checkpoint for checkpoint in series.checkpoints() if checkpoint.is_in(lineage)]


def over_the_limit(
    own: list[Checkpoint], current: Checkpoint, limit: int | None, keep: Collection[Path]
) -> list[Checkpoint]:
    """Which of a run's checkpoints go, now that `current` is committed. Those in `keep` stay, and count.

    current is    finite ones                  non-finite ones, which never count
    finite        the newest `limit` stay      the newest stays, until it is older than one that is over the limit
    non-finite    all stay                     only `current` stays
    """
    older = [c for c in own if c.path != current.path and c.path not in keep]
    non_finite = [c for c in older if c.is_non_finite]
    if current.is_non_finite:
        return non_finite
    if not limit:
        return []
    counted = {current.path, *(c.path for c in own if c.path in keep and not c.is_non_finite)}
    over = [c for c in older if not c.is_non_finite][max(0, limit - len(counted)) :]
    if not over:
        return []
    return [c for c in older[older.index(over[0]) :] if c in over or c.is_non_finite]


def clear_dead_saves(series: Series, current: Path, tick: Callable[[], None]) -> None:
    """A higher number than that of `current` may be a save that another rank has already begun."""
    for path in series.highest_first():
        if (series.number(path) or 0) < (series.number(current) or 0) and _is_unfinished_save(path):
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
