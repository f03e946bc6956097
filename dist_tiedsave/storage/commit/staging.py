"""The staged commit.

Over a folder that exists, files are written under `.tiedsave/<id>/` inside it. Writing the manifest into `.tiedsave/`
is the commit: from then on our readers get the new checkpoint, wherever its files lie. The files are then moved
into place, in an order that never shows a stock loader a mixture.

A new folder is staged outside, in a hidden folder beside it, and one rename is the commit.

Where a move is a copy and the target is new, there is nothing to keep from a mixture. The tensors' files are then
written straight to their places, after a record that says that they count for nothing until the commit.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dist_tiedsave.core.errors import BucketError, StorageError, UsageError, abbreviate
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.claim import Claim
from dist_tiedsave.storage.commit.outside import clear_abandoned, new_outside_folder
from dist_tiedsave.storage.commit.staged import IN_PLACE, STAGING, files_of_unfinished_save, probe_file, read_commit
from dist_tiedsave.storage.stock import stems_of
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.storage.stores.store import store_for


@dataclass(frozen=True)
class Staging:
    target: Path
    id: str
    # The last part of `folder`. It is the target's name, for hooks that read a step number from it.
    name: str
    can_rename: bool
    is_in_place: bool
    # The name of the hidden folder beside the target, if the save is staged there.
    outside: str | None = None
    # Only the process that opened the staging folder has it.
    claim: Claim | None = field(default=None, compare=False)

    @property
    def base(self) -> Path:
        """The folder that holds `.tiedsave/`."""
        return self.target.with_name(self.outside) if self.outside else self.target

    @property
    def folder(self) -> Path:
        return self.base / STAGING / self.id / self.name

    @property
    def tensor_folder(self) -> Path:
        return self.target if self.is_in_place else self.folder

    @property
    def probe(self) -> Path:
        """A rank that finds this file sees the same folder as the rank that made it."""
        return self.base / STAGING / probe_file(self.id)

    def as_seen_from(self, path: Path) -> Staging | None:
        """For a rank other than 0, whose node may mount the folder at another path. None if it may not write there."""
        for seen in dict.fromkeys((replace(self, target=path), self)):
            if disk.is_file(seen.probe) and not mounts.hides_others_files(seen.probe):
                disk.make_folder(seen.folder)  # some mounts keep a new folder to the host that made it
                return seen
        return None

    def announce(self, tensor_files: Sequence[str]) -> None:
        """Before the first of them is begun."""
        if self.is_in_place:
            record = json_bytes({"files": list(tensor_files)})
            disk.write_synced(self.target / STAGING / f"{IN_PLACE}{self.id}", record)

    def require_turn(self) -> None:
        """A job that stalls for longer than its lease loses the folder to the next, which deletes the probe first."""
        if disk.version(self.probe) is None:
            raise _overtaken(self.target)

    def await_files(self, sizes: Mapping[Path, int | None], timeout: float) -> None:
        """Other hosts have written some of them. A move would lose a file that a cache here still hides."""
        deadline = time.monotonic() + timeout
        while True:
            with disk.one_look(self.target):
                sizes = {path: size for path, size in sizes.items() if not _is_there(path, size)}
            if not sizes:
                return
            self.require_turn()
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{abbreviate(sizes, 3)} was written, but is not there in full as rank 0 sees it. Nothing was "
                    "saved. Shorten the caches of the mount (for NFS, actimeo=), or raise timeout=."
                )
            time.sleep(0.2)

    def commit(self, manifest: Manifest, timeout: float, over_earlier: OverEarlier | None = None) -> bool:
        """Commits files that are already flushed, moves them into place, and ends this job's turn.

        Returns False, with nothing committed, if `over_earlier` says so.
        """
        assert self.claim and manifest.id == self.id
        self.require_turn()
        if self.outside:
            is_committed = self._rename_to_target(manifest) or self._commit_inside(manifest, timeout, over_earlier)
            self.require_turn()
            self._end(self.claim)
            return is_committed
        with disk.one_look(self.target):
            completed = over_earlier(manifest, self) if over_earlier else manifest
        if completed is None:
            self.discard()
        else:
            self._commit_by_manifest(completed)
        self._end(self.claim)
        return completed is not None

    def _rename_to_target(self, manifest: Manifest) -> bool:
        """False if a folder cannot be renamed here, or if someone has made the target in the meantime."""
        if disk.lexists(self.target):
            return False
        store = store_for(self.target)
        disk.write_synced(self.folder / MANIFEST, manifest.encode())
        _sync_all({folder for folder, _ in store.walk(self.folder)})
        try:
            is_renamed = store.rename(self.folder, self.target)
        except OSError:
            if not disk.lexists(self.target):
                raise
            is_renamed = False
        if is_renamed:
            store.sync(self.target.parent)
        else:
            disk.delete(self.folder / MANIFEST)
        return is_renamed

    def _commit_inside(self, manifest: Manifest, timeout: float, over_earlier: OverEarlier | None) -> bool:
        with _staging_in(self.target, self.target, timeout, self.id) as inside:
            for folder, names in list(store_for(self.folder).walk(self.folder)):
                moved = inside.folder / folder.relative_to(self.folder)
                disk.make_folder(moved)
                for name in names:
                    disk.move(folder / name, moved / name)
            return inside.commit(manifest, timeout, over_earlier)

    def _commit_by_manifest(self, manifest: Manifest) -> None:
        self.require_turn()
        record, data = self.target / STAGING / MANIFEST, manifest.encode()
        try:
            store_for(record).commit(record, data)
        except FileExistsError:
            raise _overtaken(self.target) from None
        committed = read_commit(self.target)
        if committed is None or committed.manifest.id != self.id:
            with suppress(FileNotFoundError):
                if disk.read_bytes(record) == data:  # it counts for nothing, but would stand in another's way
                    disk.delete(record)
            raise _overtaken(self.target)
        finish_commit(self.target)

    def _end(self, claim: Claim) -> None:
        _clear(self.base, self._own_entries())
        claim.release()
        if self.outside:
            store_for(self.base).delete_tree(self.base, ignore_errors=True)

    def discard(self) -> None:
        """Deletes what this save has written, unless it is committed. The probe goes first: no commit counts then."""
        committed = read_commit(self.base)
        if committed and committed.manifest.id == self.id:
            return
        if disk.lexists(self.probe):  # or else another job has taken over, and the files in place may be its own
            disk.delete(self.probe)
            _clear_unfinished(self.base)
        _clear(self.base, self._own_entries())

    def _own_entries(self) -> list[str]:
        return [name for name in disk.names_in(self.base / STAGING) if self.id in name]


# Completes a manifest with what it replaces or keeps of the target's files. None leaves the target as it is.
OverEarlier = Callable[[Manifest, Staging], Manifest | None]


@contextmanager
def staging(target: Path, timeout: float, save_id: str | None = None, *, prefix: str = ".") -> Iterator[Staging]:
    """Opens a new save, whose manifest must have its id. If that is not committed, nothing of it stays.

    `prefix` begins the name of the hidden folder for a new target.
    """
    save_id = save_id or uuid.uuid4().hex
    # A bucket mount renames a folder one file at a time, if at all.
    if not (disk.in_bucket(target) or disk.lexists(target) or mounts.is_bucket_mount(target)):
        with _staging_in(new_outside_folder(target, prefix), target, timeout, save_id) as opened:
            assert opened.claim
            clear_abandoned(opened.base)
            if opened.can_rename:
                yield opened
                return
            opened._end(opened.claim)
    with _staging_in(target, target, timeout, save_id) as opened:
        yield opened


@contextmanager
def _staging_in(base: Path, target: Path, timeout: float, save_id: str) -> Iterator[Staging]:
    with taking_turn(base, timeout) as claim:
        outside = None if base == target else base.name
        opened = Staging(target, save_id, target.name or "root", False, False, outside, claim)
        try:
            can_rename = _write_probe(opened.probe)
            is_in_place = not can_rename and disk.names_in(base) == [STAGING]
            opened = replace(opened, can_rename=can_rename, is_in_place=is_in_place)
            store_for(base).make_folder(opened.folder, exist_ok=False)
            yield opened
        except BaseException:
            if claim.is_held:
                with suppress(OSError, BucketError):  # the next save clears what is left
                    opened.discard()
            raise


@contextmanager
def taking_turn(target: Path, timeout: float) -> Iterator[Claim]:
    """Waits until no other job saves to `target`, and finishes or clears what a dead save left there."""
    if disk.is_file(target):
        raise UsageError(f"{target} is a file, and a checkpoint is a folder. Choose another path.")
    store, claim = store_for(target), Claim(target / STAGING)
    made = [] if disk.in_bucket(target) else [path for path in (target, *target.parents) if not disk.exists(path)]
    store.make_folder(target)
    for folder in made:
        store.sync(folder.parent)
    with store.lock(target, timeout):
        try:
            try:
                if not disk.in_bucket(target) and disk.is_link(target / STAGING):
                    disk.delete(target / STAGING)  # what it leads to is not ours to clear
                claim.take(timeout)
                _clear_dead_saves(target, claim)
                yield claim
            finally:
                claim.release()
        except BaseException:
            with suppress(OSError):
                for folder in made:
                    store.delete_empty_folder(folder)
            raise


def finish_commit(target: Path) -> None:
    """Moves a committed save's files into place, and its manifest last. It can be killed and run again."""
    committed = read_commit(target)
    if committed is None:
        return
    store, manifest, staged = store_for(target), committed.manifest, committed.folder
    with disk.one_look(staged):
        waiting = [name for name in manifest.files if _is_there(staged / name, None)]
    # The files by which a stock loader finds weights go away first, and come back last.
    entry_files = {name for stem in stems_of(manifest) for name in (single_file(stem), index_file(stem))}
    for name in (name for name in entry_files if name in waiting or name in manifest.replaces):
        remove(target, name)
    disk.for_each(target, lambda name: remove(target, name), manifest.replaces)
    # An engine or a hook may need a folder that it left empty.
    parents = {target / folder.relative_to(staged) for folder, _ in store.walk(staged)} | {target}
    for folder in sorted(parents):
        if folder != target and disk.is_link(folder):
            disk.delete(folder)  # what it leads to is not ours to overwrite
        store.make_folder(folder)
    for batch in (
        [name for name in waiting if name not in entry_files],
        [name for name in waiting if name in entry_files],
    ):
        _sync_all(parents)
        disk.for_each(target, lambda name: store.move(staged / name, target / name), batch)
    _sync_all(parents)
    store.move(target / STAGING / MANIFEST, target / MANIFEST)
    store.sync(target)


def remove(target: Path, name: str) -> None:
    """Deletes a file, and the folders that this leaves empty."""
    path = target / name
    if not disk.in_bucket(target) and any(disk.is_link(target / folder) for folder in Path(name).parents[:-1]):
        return  # behind a link to a folder that is not ours to clear
    disk.delete(path)
    with suppress(OSError):
        while (path := path.parent) != target:
            disk.delete_empty_folder(path)


def _write_probe(probe: Path) -> bool:
    """Returns whether the store can rename, which is tried on the way."""
    if not disk.in_bucket(probe):
        staged = probe.with_name(f"new-{probe.name}")
        disk.write_bytes(staged, b"\n")
        if store_for(probe).rename(staged, probe):
            return True
    disk.write_bytes(probe, b"\n")
    return False


def _clear_dead_saves(target: Path, claim: Claim) -> None:
    def others() -> list[str]:
        return [name for name in disk.names_in(target / STAGING) if not name.startswith(claim.name)]

    if not others():
        return
    finish_commit(target)
    # The probes go first, so that a job that had only stalled can neither commit nor finish a file.
    _clear(target, [name for name in others() if name == MANIFEST or name.startswith(probe_file(""))])
    _clear_unfinished(target)
    _clear(target, others())


def _clear_unfinished(target: Path) -> None:
    disk.for_each(target, lambda name: remove(target, name), files_of_unfinished_save(target) or ())


def _clear(target: Path, entries: Sequence[str]) -> None:
    store, paths = store_for(target), [target / STAGING / name for name in entries]
    with disk.one_look(target / STAGING):
        folders = [path for path in paths if disk.is_folder(path) and not disk.is_link(path)]
    for path in paths:
        if path in folders:
            store.delete_tree(path)
        else:
            store.delete(path)


def _is_there(path: Path, size: int | None) -> bool:
    found = disk.version(path)
    return size in (None, found.size) if found else size is None and disk.lexists(path)


def _sync_all(folders: set[Path]) -> None:
    for folder in folders:
        if not disk.in_bucket(folder) and disk.is_folder(folder):
            disk.sync(folder)


def _overtaken(target: Path) -> UsageError:
    return UsageError(
        f"Another job has saved to {target} at the same time, or has deleted it, so this save was dropped. "
        "Give each job its own folder."
    )
