"""What kind of file system a path is on, and what to do where it lacks a call."""

from __future__ import annotations

import errno
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# File systems on which several processes may write their own ranges of one file.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"})
_UNSUPPORTED = frozenset(
    {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV}
)


@contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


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
