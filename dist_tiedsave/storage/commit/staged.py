"""What lies in a checkpoint's staging folder, and what it means to a reader.

.tiedsave/
  claim-...            a job's turn at the folder
  probe-<id>           the save may go on
  <id>/<name>/         its files
  in-place-<id>        lists those that it writes straight to their places
  tiedsave.json        its commit
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.format.text import checked_name
from dist_tiedsave.hosts import is_late_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.records import read_manifest
from dist_tiedsave.storage.stores.protocol import Version

STAGING = ".tiedsave"
IN_PLACE = "in-place-"


class PendingCommit(NamedTuple):
    """A save that is committed, and whose files are not all in place yet."""

    manifest: Manifest
    # Where those of its files lie that have not been moved yet.
    folder: Path
    version: Version


def probe_file(save_id: str) -> str:
    return f"probe-{save_id}"


def read_commit(path: Path) -> PendingCommit | None:
    """The save that is committed in `path` and not yet in place. A torn manifest is no commit."""
    staging = path / STAGING
    with suppress(DamagedError, FileNotFoundError):
        version = disk.version(staging / MANIFEST)
        if version is None:
            return None
        with disk.cached_listing(staging):
            manifest = read_manifest(staging / MANIFEST)
            folder = _folder_of(manifest.id, staging)
        return PendingCommit(manifest, folder, version) if folder else None
    return None


def _folder_of(save_id: str, staging: Path) -> Path | None:
    """Returns None if the save had lost its turn, and with that its probe, before it wrote the manifest."""
    names = disk.names_in(staging)
    folders = [name for name in names if disk.is_folder(staging / name)]
    # Release 0.1.0 has no folder for each save, and puts the files into `.tiedsave/<name>`.
    unnumbered = [name for name in folders if probe_file(name) not in names]
    if unnumbered and save_id not in folders:
        return staging / unnumbered[0]
    if probe_file(save_id) not in names:
        return None
    own = staging / checked_name(save_id, staging / MANIFEST)
    return next(iter(disk.glob(own, "*")), own)


def files_of_unfinished_save(path: Path) -> list[str] | None:
    """The files of a save that was written in place and never committed, or None if `path` holds any others."""
    listed = set()
    for record in disk.glob(path / STAGING, f"{IN_PLACE}*"):
        with suppress(DamagedError, FileNotFoundError, KeyError, TypeError):  # torn, so no file was begun
            listed |= {checked_name(name, record) for name in disk.read_json(record)["files"]}
    if not listed:
        return None
    found = [name for name in disk.files_under(path) if not (name.startswith(STAGING) or is_late_file(name))]
    return found if listed.issuperset(found) else None
