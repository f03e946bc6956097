"""The staged commit.

Files are written under `.tiedsave/` inside the target. Writing the manifest there is the commit:
from then on our readers get the new checkpoint, wherever its files lie. The files are then moved
into place, in an order that never shows a stock loader a mixture.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import STAGING, read_staged
from dist_tiedsave.storage.stock import stems_of
from dist_tiedsave.storage.store import store_for


@dataclass(frozen=True)
class Staging:
    target: Path
    id: str

    @property
    def folder(self) -> Path:
        """Where the files go. It has the target's name, for hooks that read a step number from it."""
        return self.target / STAGING / (self.target.name or "root")

    @property
    def probe(self) -> Path:
        """A rank that finds this file sees the same folder as the rank that made it."""
        return self.target / STAGING / f"probe-{self.id}"

    def commit(self, manifest: Manifest) -> None:
        """Commits files that are already flushed, and moves them into place."""
        store_for(self.target).commit(self.target / STAGING / MANIFEST, manifest.encode())
        finish_commit(self.target)


@contextmanager
def staging(target: Path, timeout: float) -> Iterator[Staging]:
    """Clears what a dead save left and opens a new one. If that is not committed, nothing of it stays."""
    if disk.exists(target) and not disk.is_folder(target):
        raise UsageError(f"{target} is a file, and a checkpoint is a folder. Choose another path.")
    store = store_for(target)
    made = [folder for folder in (target, *target.parents) if not disk.exists(folder)]
    store.make_folder(target)
    for folder in made:
        store.sync(folder.parent)
    with store.lock(target, timeout):
        try:
            finish_commit(target)
            opened = Staging(target, uuid.uuid4().hex)
            store.make_folder(opened.folder, exist_ok=False)
            store.write(opened.probe, b"")
            yield opened
        except BaseException:
            if read_staged(target) is None:
                store.delete_tree(target / STAGING, ignore_errors=True)
                with suppress(OSError):
                    for folder in made:
                        store.delete_empty_folder(folder)
            raise


def finish_commit(target: Path) -> None:
    """Finishes a committed move, then removes the staging folder. It can be killed and run again."""
    store = store_for(target)
    committed = read_staged(target)
    if committed and committed.manifest and committed.staged:
        manifest, staged = committed.manifest, committed.staged
        waiting = [name for name in manifest.files if disk.lexists(staged / name)]
        # The files by which a stock loader finds weights go away first, and come back last.
        entry_files = {name for stem in stems_of(manifest) for name in (single_file(stem), index_file(stem))}
        for name in (name for name in entry_files if name in waiting or name in manifest.replaces):
            remove(target, name)
        for name in manifest.replaces:
            remove(target, name)
        # An engine or a hook may need a folder that it left empty.
        parents = {target / folder.relative_to(staged) for folder, _ in store.walk(staged)} | {target}
        for folder in parents:
            store.make_folder(folder)
        for batch in (
            [name for name in waiting if name not in entry_files],
            [name for name in waiting if name in entry_files],
        ):
            _sync_all(parents)
            for name in batch:
                store.move(staged / name, target / name)
        _sync_all(parents)
        store.move(target / STAGING / MANIFEST, target / MANIFEST)
        store.sync(target)
    if disk.lexists(target / STAGING):
        store.delete_tree(target / STAGING)


def _sync_all(folders: set[Path]) -> None:
    for folder in folders:
        if disk.is_folder(folder):
            disk.sync(folder)


def remove(target: Path, name: str) -> None:
    """Deletes a file, and the folders that this leaves empty."""
    path = target / name
    if any(disk.is_link(target / folder) for folder in Path(name).parents[:-1]):
        return  # behind a link to a folder that is not ours to clear
    disk.delete(path)
    with suppress(OSError):
        while (path := path.parent) != target:
            store_for(path).delete_empty_folder(path)
