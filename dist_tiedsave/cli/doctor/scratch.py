"""The doctor's own folder inside the user's, and what its file system can do."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dist_tiedsave.cli.doctor.diagnosis import FileSystem
from dist_tiedsave.core.errors import BucketError
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.stores.mounts import if_supported


class Scratch:
    """`name` is new, so whatever has it is the doctor's to delete."""

    def __init__(self, parent: Path, name: str) -> None:
        self.path = parent / name
        self._made_parents: list[Path] = []

    def make(self) -> None:
        self._made_parents = [folder for folder in self.path.parents if not folder.exists()]
        self.path.mkdir(parents=True)

    def file_system(self) -> FileSystem | None:
        """A save works without any of the three calls. An error other than "not supported" is raised."""
        file = self.path / "probe"
        file.write_bytes(b"probe")
        return FileSystem(
            kind=_kind(self.path),
            free_bytes=shutil.disk_usage(self.path).free,
            fallocate=_is_supported(lambda: _fallocate(file)),
            rename=_is_supported(lambda: os.replace(file, self.path / "renamed")),
            locks=_locks_exclude(self.path),
        )

    def is_there(self) -> bool:
        return os.path.isdir(self.path)

    def remove(self) -> None:
        """Several ranks may do this at once."""
        shutil.rmtree(self.path, ignore_errors=True)
        for folder in self._made_parents:
            with suppress(OSError):  # it was never made, or someone else has put a file there since
                folder.rmdir()


class _ObjectScratch(Scratch):
    """For a store that is no file system. It has no empty folders, so this one gets a file."""

    def make(self) -> None:
        disk.write_bytes(self.path / "probe", b"probe")

    def file_system(self) -> None:
        return None

    def is_there(self) -> bool:
        return disk.is_folder(self.path)

    def remove(self) -> None:
        with suppress(BucketError):
            disk.delete_tree(self.path)


def scratch_in(parent: Path, name: str) -> Scratch:
    return Scratch(parent, name) if disk.traits(parent).has_real_paths else _ObjectScratch(parent, name)


def _is_supported(call: Callable[[], None]) -> bool:
    with if_supported():
        call()
        return True
    return False


def _fallocate(path: Path) -> None:
    """Not os.posix_fallocate: where the file system lacks the call, glibc imitates it and reports success."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(path, "r+b") as file:
        if libc.fallocate(file.fileno(), 0, ctypes.c_long(0), ctypes.c_long(4096)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def _locks_exclude(folder: Path) -> bool:
    """Whether a lock on the folder, such as a save takes, keeps a second one out."""
    first, second = os.open(folder, os.O_RDONLY), os.open(folder, os.O_RDONLY)
    try:
        for descriptor in (first, second):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(first)
        os.close(second)
    return False


def _kind(folder: Path) -> str:
    """The kernel tells on which mount an open file lies, and the type of each mount."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        mount = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return "unknown"
    finally:
        os.close(descriptor)
    found = re.search(rf"^{mount[1]} .* - (\S+)", mounts, re.MULTILINE) if mount else None
    return found[1] if found else "unknown"
