"""The hidden folders in which new checkpoints are staged, beside the names that they will get.

Other tools resume from the highest name, so that name must not appear before the commit.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.claim import has_owner_ended, new_owner
from dist_tiedsave.storage.commit.staged import STAGING

# Stock Accelerate sorts all that is in its folder by the first number in the name, and loads the highest.
_NAME = re.compile(r"[._]tiedsave-0-(?P<owner>[0-9a-f]+-\d+-[0-9a-f]+)")
# A save renews its claim every few seconds. This is far longer, since unrelated jobs may share the folder, and a
# network file system may show a renewal late.
_ABANDONED_SECONDS = 600


def new_outside_folder(target: Path, prefix: str) -> Path:
    """`prefix` is a dot or an underscore."""
    return target.with_name(f"{prefix}tiedsave-0-{new_owner()}")


def clear_abandoned(own: Path) -> None:
    """Deletes the outside folders of dead saves that lie beside `own`."""
    with suppress(PermissionError):  # a folder may be writable and yet not be listed
        for name in disk.names_in(own.parent):
            found, path = _NAME.fullmatch(name), own.with_name(name)
            with suppress(OSError):  # its save has just ended, or it is another user's
                if found and not disk.is_link(path) and _is_abandoned(path, found["owner"], own):
                    disk.delete_tree(path)


def _is_abandoned(path: Path, owner: str, own: Path) -> bool:
    has_ended = has_owner_ended(owner)
    if has_ended is not None:
        return has_ended
    # Both times are the file system's, so the nodes' clocks need not agree.
    renewed = max(disk.status(entry).mtime_ns for entry in (path, *disk.glob(path, f"{STAGING}/claim-*")))
    return disk.status(own).mtime_ns - renewed > _ABANDONED_SECONDS * 10**9
