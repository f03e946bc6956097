"""The hidden folders in which new checkpoints are staged, beside the names that they will get.

Other tools resume from the highest name, so that name must not appear before the commit.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.claim import has_owner_ended, new_owner
from dist_tiedsave.storage.commit.staged import STAGING

# Stock Accelerate sorts all that is in its folder by the first number in the name, and loads the highest.
_NAME = re.compile(r"[._]tiedsave-0-(?P<owner>[0-9a-f]+-\d+-[0-9a-f]+)")
# A save renews its claim every few seconds. This is far longer, since unrelated jobs may share the folder, and a
# network file system may show a renewal late.
_ABANDONED_SECONDS = 600
# The owners in the names of the folders that this process is saving into.
_in_use: set[str] = set()


@contextmanager
def outside_name(prefix: str) -> Iterator[str]:
    """A new name, which is in use until the end of the block. `prefix` is a dot or an underscore."""
    owner = new_owner()
    _in_use.add(owner)
    try:
        yield f"{prefix}tiedsave-0-{owner}"
    finally:
        _in_use.remove(owner)


def clear_abandoned(own: Path) -> None:
    """Deletes the outside folders of dead saves that lie beside `own`.

    Those include this process's own failed saves: a slower rank may have added a file after rank 0 had cleaned up.
    """
    with suppress(PermissionError):  # a folder may be writable and yet not be listed
        for name in disk.names_in(own.parent):
            found, path = _NAME.fullmatch(name), own.with_name(name)
            with suppress(OSError):  # its save has just ended, or it is another user's
                if found and not disk.is_link(path) and _is_abandoned(path, found["owner"], own):
                    disk.delete_tree(path)


def _is_abandoned(path: Path, owner: str, own: Path) -> bool:
    has_ended = has_owner_ended(owner, _in_use)
    if has_ended is not None:
        return has_ended
    # Both times are the file system's, so the nodes' clocks need not agree.
    renewed = max(disk.status(entry).mtime_ns for entry in (path, *disk.glob(path, f"{STAGING}/claim-*")))
    return disk.status(own).mtime_ns - renewed > _ABANDONED_SECONDS * 10**9
