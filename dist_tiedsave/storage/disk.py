"""File-system calls, with what to do where a mount lacks one."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dist_tiedsave.core.errors import DamagedError, UsageError

# File systems on which several processes may write their own ranges of one file.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"})
_UNSUPPORTED = frozenset(
    {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV}
)
_LFS_POINTER = b"version https://git-lfs"
# pathlib turns "s3://bucket" into "s3:/bucket", and fsspec chains protocols with "::". One letter is a drive.
_URL = re.compile(r"(\./)?([a-zA-Z][\w+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]+:/")
MAX_JSON_BYTES = 100_000_000


def as_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, so that a later chdir cannot move a save that is under way."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise UsageError(f"{path!r} is not a path. Give a str or a pathlib.Path.")
    if _URL.match(os.fspath(path)):
        raise UsageError(
            f"{path} is a URL, and only paths on a file system are supported. Give a local or mounted folder, "
            "and copy the checkpoint to or from there. For a local folder of that name, give its absolute path."
        )
    return Path(os.path.abspath(os.path.expanduser(path)))


@contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync(path: Path) -> None:
    """Flushes a file or a folder."""
    with if_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_synced(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def move(source: Path, target: Path) -> None:
    """Renames, or copies where that is not supported. The source goes only once the target is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with if_supported():
        os.replace(source, target)
        return
    target.unlink(missing_ok=True)
    shutil.copyfile(source, target)
    sync(target)
    source.unlink()


def replace_file(path: Path, data: bytes) -> None:
    """A reader finds the old content or the new, whole."""
    draft = path.with_name(f".tiedsave-{uuid.uuid4().hex}")
    write_synced(draft, data)
    move(draft, path)
    sync(path.parent)


def files_under(folder: Path) -> list[str]:
    return sorted(
        Path(parent, name).relative_to(folder).as_posix() for parent, _, names in os.walk(folder) for name in names
    )


class Version(NamedTuple):
    """Changes when a file is rewritten or replaced, but not when it is renamed."""

    size: int
    mtime_ns: int


def version(path: Path) -> Version | None:
    """None if the file is absent. It is opened, since NFS may otherwise answer from a stale cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return Version(status.st_size, status.st_mtime_ns)


def size_under(folder: Path) -> int:
    """The bytes in a folder that is being written to."""
    total = 0
    for name in files_under(folder):
        with suppress(OSError):
            total += (folder / name).stat().st_size
    return total


def host() -> str:
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


def local_disk(path: Path) -> str | None:
    """Names the host and device under `path`, if that is known to be a local file system."""
    try:
        mounts = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines()
        real, device = path.resolve(), path.stat().st_dev
    except OSError:
        return None
    kind, depth = None, -1
    for _, escaped, file_system, *_ in map(str.split, mounts):
        point = Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), escaped))
        if len(point.parts) >= depth and real.is_relative_to(point):
            kind, depth = file_system, len(point.parts)
    return f"{host()} {device}" if kind in _LOCAL else None


def require_file(path: Path) -> int:
    """The size of a file that must be there, and must not be a Git LFS pointer."""
    if not path.is_file():
        cause = "is a link to nothing" if path.is_symlink() else "is missing"
        raise DamagedError(f"{path} {cause}. Copy or download the checkpoint again, whole.")
    size = path.stat().st_size
    if size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise DamagedError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    return size


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, with or without a byte-order mark."""
    size = require_file(path)
    if size > MAX_JSON_BYTES:
        raise DamagedError(f"{path} has {size:,} bytes, over the limit of {MAX_JSON_BYTES:,}. Do not trust it.")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise DamagedError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value
