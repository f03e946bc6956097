"""What a job does in a folder both for its own save and for one that has died: finish the commit, or clear it away."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.claim import Claim
from dist_tiedsave.storage.commit.staged import STAGING, files_of_unfinished_save, probe_file, read_commit
from dist_tiedsave.storage.stock import stems_of
from dist_tiedsave.storage.stores.registry import file_system_for, store_for


@contextmanager
def taking_turn(target: Path, timeout: float) -> Iterator[Claim]:
    """Waits until no other job saves to `target`, and finishes or clears what a dead save left there."""
    if disk.is_file(target):
        raise UsageError(f"{target} is a file, and a checkpoint is a folder. Choose another path.")
    claim = Claim(target / STAGING)
    with _made_and_locked(target, timeout):
        try:
            if disk.is_link(target / STAGING):
                disk.delete(target / STAGING)  # what it leads to is not ours to clear
            claim.take(timeout)
            _clear_dead_saves(target, claim)
            yield claim
        finally:
            claim.release()


@contextmanager
def _made_and_locked(target: Path, timeout: float) -> Iterator[None]:
    """If the block fails, the folders that were made for it are removed. Only a file system has folders and locks."""
    file_system = file_system_for(target)
    if file_system is None:
        yield
        return
    made = [path for path in (target, *target.parents) if not disk.exists(path)]
    file_system.make_folder(target)
    for folder in made:
        file_system.sync(folder.parent)
    with file_system.lock(target, timeout):
        try:
            yield
        except BaseException:
            with suppress(OSError):
                for folder in made:
                    file_system.delete_empty_folder(folder)
            raise


def finish_commit(target: Path) -> None:
    """Moves a committed save's files into place, and its manifest last. It can be killed and run again."""
    committed = read_commit(target)
    if committed is None:
        return
    manifest, staged = committed.manifest, committed.folder
    with disk.cached_listing(staged):
        waiting = [name for name in manifest.files if is_there(staged / name, None)]
    # The files by which a stock loader finds weights go away first, and come back last.
    entry_files = {name for stem in stems_of(manifest) for name in (single_file(stem), index_file(stem))}
    for name in entry_files:
        if name in waiting or name in manifest.replaces:
            remove(target, name)
    disk.for_each(target, lambda name: remove(target, name), manifest.replaces)
    # An engine or a hook may need a folder that it left empty.
    folders = {target / folder.relative_to(staged) for folder, _ in store_for(staged).walk(staged)} | {target}
    for folder in sorted(folders):
        if folder != target and disk.is_link(folder):
            disk.delete(folder)  # what it leads to is not ours to overwrite
        disk.make_folder(folder)

    def move(name: str) -> None:
        disk.move(staged / name, target / name)

    sync_folders(folders)
    disk.for_each(target, move, [name for name in waiting if name not in entry_files])
    sync_folders(folders)
    disk.for_each(target, move, [name for name in waiting if name in entry_files])
    sync_folders(folders)
    disk.move(target / STAGING / MANIFEST, target / MANIFEST)
    disk.sync(target)


def remove(target: Path, name: str) -> None:
    """Deletes a file, and the folders that this leaves empty."""
    path = target / name
    if any(disk.is_link(target / folder) for folder in Path(name).parents[:-1]):
        return  # it is behind a link to a folder that is not ours to clear
    disk.delete(path)
    with suppress(OSError):
        while (path := path.parent) != target:
            disk.delete_empty_folder(path)


def _clear_dead_saves(target: Path, claim: Claim) -> None:
    def others() -> list[str]:
        return [name for name in disk.names_in(target / STAGING) if not name.startswith(claim.name)]

    if not others():
        return
    finish_commit(target)
    # The probes go first, so that a job that had only stalled can neither commit nor finish a file.
    clear_staged(target, [name for name in others() if name == MANIFEST or name.startswith(probe_file(""))])
    clear_unfinished(target)
    clear_staged(target, others())


def clear_unfinished(target: Path) -> None:
    """Deletes the files that a save wrote in place and never committed."""
    disk.for_each(target, lambda name: remove(target, name), files_of_unfinished_save(target) or ())


def clear_staged(target: Path, entries: Sequence[str]) -> None:
    """Deletes these files and folders in the target's `.tiedsave/`."""
    paths = [target / STAGING / name for name in entries]
    with disk.cached_listing(target / STAGING):
        folders = [path for path in paths if disk.is_folder(path) and not disk.is_link(path)]
    for path in paths:
        if path in folders:
            disk.delete_tree(path)
        else:
            disk.delete(path)


def is_there(path: Path, size: int | None) -> bool:
    """Whether the file has this size, whatever a cache says. With no size, a link to nothing counts too."""
    found = disk.version(path)
    if found:
        return size in (None, found.size)
    return size is None and disk.lexists(path)


def sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        if file_system_for(folder) and disk.is_folder(folder):
            disk.sync(folder)
