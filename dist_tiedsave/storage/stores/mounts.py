"""What kind of file system a path is on, and what to do where it lacks a call."""

from __future__ import annotations

import errno
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_tiedsave.storage.stores.urls import in_bucket

# File systems on which several processes may write their own ranges of one file.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"})
_BUCKET_MOUNTS = re.compile(r"mountpoint-s3|s3fs|rclone|gcsfuse|blobfuse|goofys|geesefs")
_UNSUPPORTED = frozenset(
    {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV}
)


@contextmanager
def if_supported(also: int | None = None) -> Iterator[None]:
    """Passes over the errors by which a file system says that it lacks a call, and the error number `also`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED and error.errno != also:
            raise


def node_id() -> str:
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


def local_disk(path: Path) -> str | None:
    """Names the node and device under `path`, if that is known to be a local file system."""
    with suppress(OSError):
        if _mount_under(path)[1] in _LOCAL:
            return f"{node_id()} {path.stat().st_dev}"
    return None


def is_in_memory(path: Path) -> bool:
    return _mount_under(path)[1] == "tmpfs"


def is_bucket_mount(path: Path) -> bool:
    """Such a mount makes up its inodes, so that each node has other numbers for the same files."""
    source, file_system = _mount_under(path)
    return file_system.startswith("fuse") and _BUCKET_MOUNTS.search(f"{source} {file_system}") is not None


def hides_others_files(path: Path) -> bool:
    """rclone shows what another node has written only after minutes."""
    return _mount_under(path)[1] == "fuse.rclone"


def _mount_under(path: Path) -> tuple[str, str]:
    """The source and the type of the mount. Both are empty if they are not known."""
    if in_bucket(path):
        return "", ""
    try:
        mounts, real = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines(), path.resolve()
    except OSError:
        return "", ""
    mount, depth = ("", ""), -1
    for source, escaped, file_system, *_ in map(str.split, mounts):
        point = Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), escaped))
        if len(point.parts) >= depth and real.is_relative_to(point):
            mount, depth = (source, file_system), len(point.parts)
    return mount
