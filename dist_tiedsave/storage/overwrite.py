"""Lets stock code save over one of our folders."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_tiedsave.core.options import DEFAULT_TIMEOUT
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit import remove, taking_turn
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.staged import read_commit
from dist_tiedsave.storage.stock import superseded
from dist_tiedsave.storage.store import Version


@contextmanager
def stock_overwrites(path: Path) -> Iterator[None]:
    """Goes around stock code that writes into `path`, on the one rank that writes.

    Afterwards, what is left of our checkpoint there does not hide the new files. If the stock code raises,
    the manifest stays, so that a half-overwritten folder is seen to be damaged.
    """
    if read_commit(path):
        with taking_turn(path, DEFAULT_TIMEOUT):
            pass  # finishes that commit, whose rest would otherwise be moved over the new files later
    manifest = open_leniently(path).manifest
    if manifest is None:
        yield
        return
    before = _versions_under(path)
    yield
    after = _versions_under(path)
    written = {name for name, version in after.items() if version != before.get(name)}
    stale = superseded(manifest, written)
    changed = written | (before.keys() - after.keys())
    if stale or any(manifest.files.get(name) for name in changed):
        # The manifest goes last: until then, it shows that the folder is in an unfinished state.
        for name in (*stale, MANIFEST):
            remove(path, name)
        disk.sync(path)


def _versions_under(path: Path) -> dict[str, tuple[int, Version | None]]:
    """With the inode, which shows a file that was replaced within one tick of a coarse clock."""
    versions = {}
    for name in disk.files_under(path):
        with suppress(FileNotFoundError):  # another rank's temporary file
            versions[name] = disk.status(path / name, follow_links=False).identity, disk.version(path / name)
    return versions
