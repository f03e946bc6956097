"""The store that is a file system."""

from __future__ import annotations

import fcntl
import io
import os
import shutil
import stat
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.stores.mounts import if_supported
from dist_tiedsave.storage.stores.protocol import Kind, Output, Status, Traits, Version

_CHUNKS_IN_CACHE = 4


class FileSystemStore:
    """A file system, local or mounted. A mount may lack rename, locks, or the flush of a folder."""

    traits = Traits(has_real_paths=True, is_remote=False, is_global=False)

    def create(self, path: Path, size: int) -> Output:
        return FileOutput(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def write(self, path: Path, data: bytes, *, sync: bool = False) -> None:
        with open(path, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def open(self, path: Path) -> io.RawIOBase:
        return io.FileIO(os.fspath(path))

    def status(self, path: Path, *, follow_links: bool = True) -> Status:
        found = os.stat(path, follow_symlinks=follow_links)
        kinds = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.FOLDER, stat.S_IFLNK: Kind.LINK}
        return Status(kinds.get(stat.S_IFMT(found.st_mode), Kind.OTHER), found.st_size, found.st_mtime_ns, found.st_ino)

    def version(self, path: Path) -> Version | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # NFS asks its server again at an open
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        try:
            found = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return Version(found.st_size, found.st_mtime_ns)

    def names_in(self, folder: Path) -> list[str]:
        return os.listdir(folder)

    def walk(self, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        for parent, _, names in os.walk(folder):
            yield Path(parent), names

    def cached_listing(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def delete_tree(self, path: Path, *, ignore_errors: bool = False) -> None:
        shutil.rmtree(path, ignore_errors=True)  # a bucket mount may refuse to remove any folder
        if not ignore_errors:
            for parent, names in self.walk(path):
                for name in names:
                    self.delete(parent / name)

    def write_marker(self, path: Path, data: bytes) -> None:
        staging = path.parent
        # A flushed file is still lost in a crash if the folders that lead to it were not flushed.
        for folder, _ in self.walk(staging):
            self.sync(folder)
        self.sync(staging.parent)
        with open(path, "xb") as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                self.delete(path)
                raise
        self.sync(staging)

    def move(self, source: Path, target: Path) -> None:
        self.make_folder(target.parent)
        if self.rename(source, target):
            return
        self.delete(target)
        shutil.copyfile(source, target)
        self.sync(target)
        self.delete(source)

    # What only a file system has

    def real_path(self, path: Path) -> Path:
        return path

    def make_folder(self, path: Path, *, parents: bool = True, exist_ok: bool = True) -> None:
        path.mkdir(parents=parents, exist_ok=exist_ok)

    def delete_empty_folder(self, path: Path) -> None:
        path.rmdir()

    @contextmanager
    def lock(self, folder: Path, timeout: float) -> Iterator[None]:
        """Makes two saves to one folder take turns, as far as the file system can. A `Claim` does the rest."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            deadline = time.monotonic() + timeout
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise UsageError(f"Another save is writing to {folder}. Give each job its own folder.")
                time.sleep(0.05)
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader holds a copy of the descriptor
            os.close(descriptor)

    def sync(self, path: Path) -> None:
        """Makes a file's bytes, or a folder's list of names, survive a crash."""
        with if_supported():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def rename(self, source: Path, target: Path) -> bool:
        """Returns False, and changes nothing, if the file system has no rename."""
        with if_supported():
            os.replace(source, target)
            return True
        return False


class FileOutput:
    """Keeps only the last few chunks in the page cache, so that the flush at the end is short."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._descriptor = path, os.open(path, flags, 0o666)
        self._recent: deque[tuple[int, int]] = deque()

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        rest, position = list(buffers), offset
        while rest:
            try:
                written = os.pwritev(self._descriptor, rest, position)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from None
            position += written
            while rest and written >= len(rest[0]):
                written -= len(rest.pop(0))
            if written:
                rest[0] = rest[0][written:]
        if position - offset >= CHUNK // 16:
            self._write_back(offset, position - offset)

    def finish(self, *, sync: bool) -> None:
        if sync:
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _write_back(self, start: int, length: int) -> None:
        """The first advice on a range starts its write-back. The second, a little later, frees its pages."""
        if not hasattr(os, "posix_fadvise"):
            return
        self._recent.append((start, length))
        with if_supported():
            os.posix_fadvise(self._descriptor, start, length, os.POSIX_FADV_DONTNEED)
            if len(self._recent) > _CHUNKS_IN_CACHE:
                os.posix_fadvise(self._descriptor, *self._recent.popleft(), os.POSIX_FADV_DONTNEED)


def _try_lock(descriptor: int) -> bool:
    """Returns False only if another process holds the lock. A file system that has no locks lets everyone in."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
