"""The staged commit.

Files are written under `.tiedsave/` inside the target. Writing the manifest there is the commit:
from then on our readers get the new checkpoint, wherever its files lie. The files are then moved
into place, in an order that never shows a stock loader a mixture.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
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
        for parent, _, _ in os.walk(self.target / STAGING):
            disk.sync(Path(parent))
        disk.sync(self.target)
        try:
            disk.write_synced(self.target / STAGING / MANIFEST, manifest.encode())
        except BaseException:
            (self.target / STAGING / MANIFEST).unlink(missing_ok=True)
            raise
        disk.sync(self.target / STAGING)
        settle(self.target)


@contextmanager
def staging(target: Path, timeout: float) -> Iterator[Staging]:
    """Clears what a dead save left and opens a new one. If that is not committed, nothing of it stays."""
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file, and a checkpoint is a folder. Choose another path.")
    made = [folder for folder in (target, *target.parents) if not folder.exists()]
    target.mkdir(parents=True, exist_ok=True)
    for folder in made:
        disk.sync(folder.parent)
    with _locked(target, timeout):
        try:
            settle(target)
            opened = Staging(target, uuid.uuid4().hex)
            opened.folder.mkdir(parents=True)
            opened.probe.touch()
            yield opened
        except BaseException:
            if read_staged(target) is None:
                shutil.rmtree(target / STAGING, ignore_errors=True)
                with suppress(OSError):
                    for folder in made:
                        folder.rmdir()
            raise


def settle(target: Path) -> None:
    """Finishes a committed move, then removes the staging folder. It can be killed and run again."""
    committed = read_staged(target)
    if committed and committed.manifest and committed.staged:
        manifest, staged = committed.manifest, committed.staged
        waiting = [name for name in manifest.files if os.path.lexists(staged / name)]
        # The files by which a stock loader finds weights go away first, and come back last.
        entry_files = {name for stem in stems_of(manifest) for name in (single_file(stem), index_file(stem))}
        for name in (name for name in entry_files if name in waiting or name in manifest.replaces):
            remove(target, name)
        for name in manifest.replaces:
            remove(target, name)
        # An engine or a hook may need a folder that it left empty.
        parents = {target / Path(folder).relative_to(staged) for folder, _, _ in os.walk(staged)} | {target}
        for folder in parents:
            folder.mkdir(parents=True, exist_ok=True)
        for batch in (
            [name for name in waiting if name not in entry_files],
            [name for name in waiting if name in entry_files],
        ):
            _sync_all(parents)
            for name in batch:
                disk.move(staged / name, target / name)
        _sync_all(parents)
        disk.move(target / STAGING / MANIFEST, target / MANIFEST)
        disk.sync(target)
    if os.path.lexists(target / STAGING):
        shutil.rmtree(target / STAGING)


def _sync_all(folders: set[Path]) -> None:
    for folder in folders:
        if folder.is_dir():
            disk.sync(folder)


def remove(target: Path, name: str) -> None:
    """Deletes a file, and the folders that this leaves empty."""
    path = target / name
    if path.parent.resolve() != target.resolve() / Path(name).parent:
        return  # behind a link to a folder that is not ours to clear
    path.unlink(missing_ok=True)
    with suppress(OSError):
        while (path := path.parent) != target:
            path.rmdir()


@contextmanager
def _locked(target: Path, timeout: float) -> Iterator[None]:
    """Makes two saves to one folder take turns, where the file system has locks."""
    descriptor = os.open(target, os.O_RDONLY)
    try:
        deadline = time.monotonic() + timeout
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise UsageError(f"Another save is writing to {target}. Give each job its own folder.")
            time.sleep(0.05)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader holds a copy of the descriptor
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
