"""What every place that keeps checkpoints must do. Other packages reach a store through `storage.disk`."""

from __future__ import annotations

import enum
import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol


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
    """Named files. Empty folders, flushes, locks and renames are not in here, since only a file system has them.

    Failures are OSError or BucketError, and an absent path is FileNotFoundError. Any thread may call any method.
    """

    traits: Traits

    def create(self, path: Path, size: int) -> Output:
        """Starts a new file of about `size` bytes."""

    def write(self, path: Path, data: bytes, *, sync: bool = False) -> None:
        """Makes or overwrites a small file."""

    def write_marker(self, path: Path, data: bytes) -> None:
        """Writes the file that vouches for all that is beside and below it. If it survives a crash, so do they.

        The caller has flushed those files. Raises FileExistsError if there is a marker already.
        """

    def move(self, source: Path, target: Path) -> None:
        """Replaces `target`. The source is deleted only once the target is whole."""

    def open(self, path: Path) -> io.RawIOBase:
        """Opens a file from which to read ranges, with `seek` and `readinto`."""

    def status(self, path: Path, *, follow_links: bool = True) -> Status: ...

    def version(self, path: Path) -> Version | None:
        """Returns None if the file is absent. Unlike `status`, it is not answered from the system's cache."""

    def names_in(self, folder: Path) -> list[str]:
        """Lists the files and folders directly in it, in any order."""

    def walk(self, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        """Yields it and each folder below it, with the names of their files. It follows no link to a folder."""

    def cached_listing(self, folder: Path) -> AbstractContextManager[None]:
        """Inside the block, this thread's questions about `folder` may be answered from one listing."""

    def delete(self, path: Path) -> None:
        """Deletes a file or a link, if there is one."""

    def delete_tree(self, path: Path, *, ignore_errors: bool = False) -> None:
        """Deletes a folder with all that is in it. It is no error if an empty folder stays behind."""
