"""Where checkpoints are kept: what a store must do, and the store that is a file system.

Other packages reach a store through `disk`, whose functions are built from these methods.
"""

from __future__ import annotations

import enum
import fcntl
import io
import os
import shutil
import stat
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.stores.mounts import if_supported
from dist_tiedsave.storage.stores.urls import in_bucket

_CHUNKS_IN_CACHE = 4


class Kind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    LINK = enum.auto()
    # A pipe, a socket or a device.
    OTHER = enum.auto()


class Status(NamedTuple):
    kind: Kind
    size: int
    mtime_ns: int
    # Changes when another file takes this one's name. It comes from the inode, or from an object's tag.
    identity: int


class Version(NamedTuple):
    """Changes when a file is rewritten or replaced, but not when it is renamed."""

    size: int
    # The time of the last write, or what an object's tag gives.
    stamp: int


@dataclass(frozen=True)
class Traits:
    """The ways in which stores differ for their callers."""

    # Other libraries can open and list its files by their paths. It has folders and links, as a file system does.
    has_real_paths: bool
    # Each call is a request over the network. So many are made at once, and no byte is read twice.
    is_remote: bool
    # A path means the same files on every node, so no node needs a copy of its own.
    is_global: bool


class Output(Protocol):
    """A file that is being written."""

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        """Writes the buffers end to end. Unless the file is shared, each write starts where the last one ended."""

    def finish(self, *, sync: bool) -> None:
        """The file is whole. With `sync` it must also survive a crash from now on."""

    def close(self) -> None:
        """Always called last. Without `finish` before it, the file is abandoned."""


class Store(Protocol):
    """Failures are OSError or BucketError, and an absent path is FileNotFoundError. Any thread may call any method."""

    traits: Traits

    # Creating

    def create(self, path: Path, *, shared: bool = False, size: int = 0) -> Output:
        """Starts a new file of about `size` bytes. A `shared` one is from `local.reserve`: several ranks fill it."""

    def write(self, path: Path, data: bytes, *, sync: bool = False) -> None:
        """Makes or overwrites a small file."""

    def make_folder(self, path: Path, *, exist_ok: bool = True) -> None:
        """Makes its parents too."""

    # Reading

    def open(self, path: Path) -> io.RawIOBase:
        """A file from which to read ranges, with `seek` and `readinto`."""

    def real_path(self, path: Path) -> Path:
        """Where another library, which knows only the file system, can read or write this file or folder."""

    # Listing

    def status(self, path: Path, *, follow_links: bool = True) -> Status: ...

    def version(self, path: Path) -> Version | None:
        """None if the file is absent. Unlike `status`, it is not answered from the system's cache."""

    def names_in(self, folder: Path) -> list[str]:
        """The files and folders directly in it, in any order."""

    def walk(self, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        """It and each folder below it, with the names of their files. Skips links to folders, and what is absent."""

    def one_look(self, folder: Path) -> AbstractContextManager[None]:
        """Inside, this thread's questions about what is in `folder` may be answered from one listing."""

    # Deleting

    def delete(self, path: Path) -> None:
        """Deletes a file or a link, if there is one."""

    def delete_empty_folder(self, path: Path) -> None: ...

    def delete_tree(self, path: Path, *, ignore_errors: bool = False) -> None:
        """A folder that stays behind empty is no error."""

    # Committing

    def lock(self, folder: Path, timeout: float) -> AbstractContextManager[None]:
        """Makes two saves to one folder take turns, as far as the store can. A `Claim` does the rest."""

    def sync(self, path: Path) -> None:
        """Makes a file's bytes, or a folder's list of names, survive a crash."""

    def commit(self, record: Path, data: bytes) -> None:
        """Writes the file that vouches for all that is beside and below it. If it survives a crash, so do they.

        The caller has flushed those files. Raises FileExistsError if there is such a record already.
        """

    def rename(self, source: Path, target: Path) -> bool:
        """Returns False, and changes nothing, if the store has no rename."""

    def move(self, source: Path, target: Path) -> None:
        """Replaces `target`. The source goes only once the target is whole."""


class LocalStore:
    """A file system, local or mounted. A mount may lack rename, locks, or the flush of a folder."""

    traits = Traits(has_real_paths=True, is_remote=False, is_global=False)

    def create(self, path: Path, *, shared: bool = False, size: int = 0) -> Output:
        flags = os.O_WRONLY if shared else os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return LocalOutput(path, os.open(path, flags, 0o666))

    def write(self, path: Path, data: bytes, *, sync: bool = False) -> None:
        with open(path, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def make_folder(self, path: Path, *, exist_ok: bool = True) -> None:
        path.mkdir(parents=True, exist_ok=exist_ok)

    def open(self, path: Path) -> io.RawIOBase:
        return io.FileIO(os.fspath(path))

    def real_path(self, path: Path) -> Path:
        return path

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

    def one_look(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def delete_empty_folder(self, path: Path) -> None:
        path.rmdir()

    def delete_tree(self, path: Path, *, ignore_errors: bool = False) -> None:
        shutil.rmtree(path, ignore_errors=True)  # a bucket mount may refuse to remove any folder
        if not ignore_errors:
            for parent, names in self.walk(path):
                for name in names:
                    self.delete(parent / name)

    @contextmanager
    def lock(self, folder: Path, timeout: float) -> Iterator[None]:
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
        with if_supported():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def commit(self, record: Path, data: bytes) -> None:
        staging = record.parent
        # A flushed file is still lost in a crash if the folders that lead to it were not flushed.
        for folder, _ in self.walk(staging):
            self.sync(folder)
        self.sync(staging.parent)
        with open(record, "xb") as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                self.delete(record)
                raise
        self.sync(staging)

    def rename(self, source: Path, target: Path) -> bool:
        with if_supported():
            os.replace(source, target)
            return True
        return False

    def move(self, source: Path, target: Path) -> None:
        self.make_folder(target.parent)
        if self.rename(source, target):
            return
        self.delete(target)
        shutil.copyfile(source, target)
        self.sync(target)
        self.delete(source)


class LocalOutput:
    """Keeps only the last few chunks in the page cache, so that the flush at the end is short."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor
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
    """False only if another process holds the lock. A file system that has no locks lets everyone in."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


LOCAL: Store = LocalStore()


def store_for(path: Path) -> Store:
    if not in_bucket(path):
        return LOCAL
    from dist_tiedsave.storage.stores.buckets.store import BUCKETS

    return BUCKETS
