"""What needs a real path: links, mapped memory, files that several processes write, and files for other libraries.

Where a store has no real paths, a temporary copy stands in or the call is refused. So a store need not offer these.
"""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_tiedsave.core.errors import StorageError
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import real_path
from dist_tiedsave.storage.stores.mounts import if_supported, is_in_memory
from dist_tiedsave.storage.stores.threads import in_threads

# The ranges that one process asks a bucket for at once.
DOWNLOADS = 8


def reserve(path: Path, header: bytes, nbytes: int) -> None:
    """Makes a file at its full size, for several ranks to fill. A full disk shows here, before any work."""
    with open(real_path(path), "xb") as file:
        file.write(header)
        file.flush()
        if is_in_memory(path):  # getting the pages is half of the work there, which the ranks share as they write
            file.truncate(len(header) + nbytes)
            return
        # Where the file system lacks the call, glibc imitates it by reading, which this descriptor may not.
        with if_supported(also=errno.EBADF):
            os.posix_fallocate(file.fileno(), 0, len(header) + nbytes)


@contextmanager
def copy_of(path: Path) -> Iterator[Path]:
    """The file's real path. One in a bucket is first downloaded into a temporary folder, under its own name."""
    if disk.traits(path).has_real_paths:
        yield real_path(path)
        return
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, path.name), "wb", buffering=0) as copy:

        def fetch(offset: int) -> None:
            with disk.open_file(path) as file:
                file.seek(offset)
                write_at(copy.fileno(), memoryview(file.read(min(CHUNK, size - offset))), offset)

        size = disk.size_of(path)
        in_threads(fetch, range(0, size, CHUNK), DOWNLOADS)
        yield Path(scratch, path.name)


@contextmanager
def writing_into(folder: Path) -> Iterator[Path]:
    """The folder's real path. For a bucket it is a temporary one, whose files are uploaded one by one at the end."""
    if disk.traits(folder).has_real_paths:
        disk.make_folder(folder)
        yield real_path(folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = Path(scratch, folder.name)
        disk.make_folder(stand_in)
        yield stand_in
        for name in disk.files_under(stand_in):
            disk.copy(stand_in / name, folder / name)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Writes into a temporary file that holds what comes from a bucket."""
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise StorageError(
            f"What is read from a bucket waits in {tempfile.gettempdir()}, which refused it ({error.strerror}). "
            "Set TMPDIR to a folder on a disk that has room."
        ) from error


def mapped(path: Path) -> mmap.mmap:
    """The mapping is private, since torch wants memory that it could write to."""
    with copy_of(path) as real, open(real, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def share(path: Path, *, of: Path) -> bool:
    """Gives the file `of` a second name, and returns whether that worked."""
    if not disk.traits(path).has_real_paths:
        return False
    try:
        os.link(real_path(of), real_path(path))
    except OSError:
        return False
    return True


def link(path: Path, *, to: Path) -> None:
    real_path(path).symlink_to(real_path(to))


def move_tree(source: Path, target: Path) -> None:
    """Moves a file, a link or a folder, also to another file system."""
    shutil.move(real_path(source), real_path(target))


def delete_tree(path: Path) -> None:
    """Deletes a file, a link or a folder."""
    if disk.is_folder(path) and not disk.is_link(path):
        shutil.rmtree(real_path(path))
    else:
        disk.delete(path)


def link_target(path: Path) -> Path:
    return real_path(path).readlink()


def resolved(path: Path) -> Path:
    """The path with no link in it, for telling whether two paths are one."""
    return real_path(path).resolve() if disk.traits(path).has_real_paths else path


def check_writable(folder: Path) -> None:
    """Raises the OSError with which the folder refuses a write, if it does. Leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(dir=real_path(folder)) as file:
            file.write(bytes(CHUNK))
            file.flush()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error
