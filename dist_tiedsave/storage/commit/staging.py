"""A save writes into a staging folder, and one atomic step commits it. Each way to do that is a class.

    the target is     the store can rename    it cannot
    new               CommitByRename          CommitInPlace
    already there     CommitByMarker          CommitByCopy

`staging` picks the class. The two on the right also commit by a marker, and differ in where the files are written.
"""

from __future__ import annotations

import abc
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, TypeVar

from dist_tiedsave.core.errors import BucketError, StorageError, UsageError, abbreviate
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit import recovery
from dist_tiedsave.storage.commit.claim import Claim
from dist_tiedsave.storage.commit.outside import clear_abandoned, outside_name
from dist_tiedsave.storage.commit.staged import IN_PLACE, STAGING, probe_file, read_commit
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.storage.stores.registry import file_system_for, store_for

_Self = TypeVar("_Self", bound="StagingFolder")
_OVERTAKEN = (
    "Another job has saved to {} at the same time, or has deleted it, so this save was dropped. "
    "Give each job its own folder."
)


@dataclass(frozen=True)
class StagingFolder:
    """Where one save's files wait for the commit. A rank that only adds files needs to know no more than this."""

    target: Path
    id: str
    # The last part of `folder`. It is the target's name, for hooks that read a step number from it.
    name: str
    # The name of the hidden folder beside the target, if the save is staged there.
    outside: str | None

    @property
    def base(self) -> Path:
        """The folder that holds `.tiedsave/`."""
        return self.target.with_name(self.outside) if self.outside else self.target

    @property
    def folder(self) -> Path:
        return self.base / STAGING / self.id / self.name

    @property
    def probe(self) -> Path:
        """A rank that finds this file sees the same folder as the rank that made it."""
        return self.base / STAGING / probe_file(self.id)

    def as_seen_from(self: _Self, path: Path) -> _Self | None:
        """For a rank other than 0, whose node may mount the folder at another path. None if it may not write there."""
        for seen in dict.fromkeys((replace(self, target=path), self)):
            if disk.is_file(seen.probe) and not mounts.hides_others_files(seen.probe):
                disk.make_folder(seen.folder)  # some mounts keep a new folder to the node that made it
                return seen
        return None

    def require_turn(self) -> None:
        """A job that stalls for longer than its lease loses the folder to the next, which deletes the probe first."""
        if disk.version(self.probe) is None:
            raise UsageError(_OVERTAKEN.format(self.target))

    def await_files(self, sizes: Mapping[Path, int | None], timeout: float) -> None:
        """Waits for files that other nodes have written. A move would lose a file that a cache here still hides."""
        deadline = time.monotonic() + timeout
        while True:
            with disk.cached_listing(self.target):
                sizes = {path: size for path, size in sizes.items() if not recovery.is_there(path, size)}
            if not sizes:
                return
            self.require_turn()
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{abbreviate(sizes, 3)} was written, but is not there in full as rank 0 sees it. Nothing was "
                    "saved. Shorten the caches of the mount (for NFS, actimeo=), or raise timeout=."
                )
            time.sleep(0.2)

    def discard(self) -> None:
        """Deletes what this save has written, unless it is committed. The probe goes first: no commit counts then."""
        if self._is_committed():
            return
        if disk.lexists(self.probe):  # or else another job has taken over, and the files in place may be its own
            disk.delete(self.probe)
            recovery.clear_unfinished(self.base)
        self._clear()

    def _is_committed(self) -> bool:
        committed = read_commit(self.base)
        return committed is not None and committed.manifest.id == self.id

    def _clear(self) -> None:
        recovery.clear_staged(self.base, [name for name in disk.names_in(self.base / STAGING) if self.id in name])


# Completes a manifest with what it replaces or keeps of the target's files. It returns None to drop the save.
Reconcile = Callable[[Manifest, "Staging"], Manifest | None]


@dataclass(frozen=True)
class Staging(StagingFolder, abc.ABC):
    """An open save, with its way to commit."""

    # Whether any code may write into `folder`. If not, small files are written elsewhere and then copied there.
    takes_any_writes: ClassVar[bool] = True
    # Whether files in the target can be an earlier save's. If not, they are this save's own.
    may_replace_files: ClassVar[bool] = True

    # Only the process that opened the staging folder has it.
    claim: Claim | None = field(compare=False)

    @property
    def tensor_folder(self) -> Path:
        return self.folder

    def begin_tensor_files(self, names: Sequence[str]) -> None:
        """Rank 0 calls this before any rank begins one of them."""

    def before_finishing_file(self) -> None:
        """The writer of a tensor file calls this last. If it raises, the file is abandoned."""

    def commit(self, manifest: Manifest, timeout: float, reconcile: Reconcile | None = None) -> bool:
        """Commits files that are already flushed, puts them into place, and ends this job's turn.

        Returns False, with nothing committed, if `reconcile` drops the save.
        """
        assert self.claim and manifest.id == self.id
        self.require_turn()
        is_committed = self._commit(manifest, timeout, reconcile)
        self.close()
        return is_committed

    def close(self) -> None:
        """Deletes the staging folder and ends this job's turn."""
        assert self.claim
        self._clear()
        self.claim.release()
        if self.outside:
            disk.delete_tree(self.base, ignore_errors=True)

    @abc.abstractmethod
    def _commit(self, manifest: Manifest, timeout: float, reconcile: Reconcile | None) -> bool: ...


class CommitByRename(Staging):
    """The save is staged in a hidden folder beside the target, and one rename is the commit."""

    def _commit(self, manifest: Manifest, timeout: float, reconcile: Reconcile | None) -> bool:
        is_committed = self._rename_to_target(manifest) or self._commit_inside_target(manifest, timeout, reconcile)
        self.require_turn()
        return is_committed

    def _rename_to_target(self, manifest: Manifest) -> bool:
        """Returns False if a folder cannot be renamed here, or if someone has made the target in the meantime."""
        if disk.lexists(self.target):
            return False
        file_system = file_system_for(self.target)
        assert file_system
        disk.write_synced(self.folder / MANIFEST, manifest.encode())
        recovery.sync_folders({folder for folder, _ in file_system.walk(self.folder)})
        try:
            is_renamed = file_system.rename(self.folder, self.target)
        except OSError:
            if not disk.lexists(self.target):
                raise
            is_renamed = False
        if is_renamed:
            disk.sync(self.target.parent)
        else:
            disk.delete(self.folder / MANIFEST)
        return is_renamed

    def _commit_inside_target(self, manifest: Manifest, timeout: float, reconcile: Reconcile | None) -> bool:
        with _opened(replace(self, outside=None), timeout) as inside:
            for folder, names in list(store_for(self.folder).walk(self.folder)):
                moved = inside.folder / folder.relative_to(self.folder)
                disk.make_folder(moved)
                for name in names:
                    disk.move(folder / name, moved / name)
            return inside.commit(manifest, timeout, reconcile)


class CommitByMarker(Staging):
    """The save is staged inside the target, and writing its manifest into `.tiedsave/` is the commit.

    From then on our readers get the new checkpoint, wherever its files lie. The files are then moved into place, in an
    order that never shows a stock loader a mixture.
    """

    def _commit(self, manifest: Manifest, timeout: float, reconcile: Reconcile | None) -> bool:
        with disk.cached_listing(self.target):
            completed = reconcile(manifest, self) if reconcile else manifest
        if completed is None:
            self.discard()
            return False
        self.require_turn()
        self._write_marker(completed.encode())
        recovery.finish_commit(self.target)
        return True

    def _write_marker(self, data: bytes) -> None:
        marker = self.target / STAGING / MANIFEST
        try:
            store_for(marker).write_marker(marker, data)
        except FileExistsError:
            raise UsageError(_OVERTAKEN.format(self.target)) from None
        if not self._is_committed():
            with suppress(FileNotFoundError):
                if disk.read_bytes(marker) == data:  # it counts for nothing, but would stand in another job's way
                    disk.delete(marker)
            raise UsageError(_OVERTAKEN.format(self.target))


class CommitByCopy(CommitByMarker):
    """For a bucket, or a mount of one. A move is a copy there, and a file can only be written once, front to back."""

    takes_any_writes = False


class CommitInPlace(CommitByCopy):
    """A new target has nothing to keep from a mixture, so the tensor files are spared the copy.

    They are written straight to their places, after a record that says that they count for nothing until the commit.
    """

    may_replace_files = False

    @property
    def tensor_folder(self) -> Path:
        return self.target

    def begin_tensor_files(self, names: Sequence[str]) -> None:
        disk.write_synced(self.target / STAGING / f"{IN_PLACE}{self.id}", json_bytes({"files": list(names)}))

    def before_finishing_file(self) -> None:
        self.require_turn()  # or the file could replace that of a job that has taken the folder over


@contextmanager
def staging(target: Path, timeout: float, save_id: str | None = None, *, prefix: str = ".") -> Iterator[Staging]:
    """Opens a new save, whose manifest must have its id. If that is not committed, nothing of it stays.

    `prefix` begins the name of the hidden folder for a new target.
    """
    inside = StagingFolder(target, save_id or uuid.uuid4().hex, target.name or "root", outside=None)
    if _may_rename_to(target):
        with outside_name(prefix) as name, _opened(replace(inside, outside=name), timeout) as opened:
            clear_abandoned(opened.base)
            if isinstance(opened, CommitByRename):
                yield opened
                return
            opened.close()
    with _opened(inside, timeout) as opened:
        yield opened


def _may_rename_to(target: Path) -> bool:
    if file_system_for(target) is None or disk.lexists(target):
        return False
    return not mounts.is_bucket_mount(target)  # such a mount renames a folder one file at a time, if at all


@contextmanager
def _opened(place: StagingFolder, timeout: float) -> Iterator[Staging]:
    with recovery.taking_turn(place.base, timeout) as claim:
        try:
            strategy: type[Staging]
            if _write_probe(place.probe):
                strategy = CommitByRename if place.outside else CommitByMarker
            else:
                strategy = CommitInPlace if disk.names_in(place.base) == [STAGING] else CommitByCopy
            if file_system := file_system_for(place.folder):
                file_system.make_folder(place.folder, exist_ok=False)
            yield strategy(place.target, place.id, place.name, place.outside, claim)
        except BaseException:
            if claim.is_held:
                with suppress(OSError, BucketError):  # the next save clears what is left
                    place.discard()
            raise


def _write_probe(probe: Path) -> bool:
    """Returns whether the store can rename, which is tried on the way."""
    if file_system := file_system_for(probe):
        staged = probe.with_name(f"new-{probe.name}")
        disk.write_bytes(staged, b"\n")
        if file_system.rename(staged, probe):
            return True
    disk.write_bytes(probe, b"\n")
    return False
