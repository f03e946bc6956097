"""What only a file system can do: links, mapped memory, and files that are written in several goes.

These work on real paths, so a store need not offer them.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from pathlib import Path

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.disk import real_path
from dist_tiedsave.storage.mounts import if_supported


def reserve(path: Path, header: bytes, nbytes: int) -> None:
    """Makes a file at its full size, for several ranks to fill. A full disk shows here, before any work."""
    with open(real_path(path), "xb") as file:
        file.write(header)
        file.flush()
        with if_supported():
            os.posix_fallocate(file.fileno(), 0, len(header) + nbytes)


def append(path: Path, data: memoryview) -> None:
    with open(real_path(path), "ab") as file:
        file.write(data)


def mapped(path: Path) -> mmap.mmap:
    """A private mapping, since torch wants memory that it could write to."""
    with open(real_path(path), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def link(path: Path, *, to: Path) -> None:
    real_path(path).symlink_to(real_path(to))


def resolved(path: Path) -> Path:
    """With no link in it, for telling whether two paths are one."""
    return real_path(path).resolve()


def check_writable(folder: Path) -> None:
    """Raises the OSError with which the folder refuses a write, if it does. Leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(dir=real_path(folder)) as file:
            file.write(bytes(CHUNK))
            file.flush()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error
