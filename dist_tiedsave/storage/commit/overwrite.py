"""Lets stock code save over one of our folders."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.options import DEFAULT_TIMEOUT
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hosts import is_training_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.recovery import remove, taking_turn
from dist_tiedsave.storage.commit.staged import read_commit
from dist_tiedsave.storage.commit.staging import staging
from dist_tiedsave.storage.folder import Folder, open_leniently, parse_run_state
from dist_tiedsave.storage.resume_copy import RESUME_COPY, files_of, first_models_stems, set_aside
from dist_tiedsave.storage.stock import superseded
from dist_tiedsave.storage.stores.protocol import Version


@contextmanager
def stock_overwrites(path: Path) -> Iterator[None]:
    """Goes around stock code that writes into `path`, on the one rank that writes.

    Afterwards, what is left of our checkpoint there does not hide the new files. If the stock code raises,
    the manifest stays, so that a half-overwritten folder is seen to be damaged.
    """
    if not disk.traits(path).has_real_paths:  # stock code writes a temporary folder, which is then committed
        yield
        return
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
    if not (stale or any(manifest.files.get(name) for name in changed)):
        return
    if not _keep_training_state(Folder(path, manifest), stale, changed):
        # The manifest goes last: until then, it shows that the folder is in an unfinished state.
        for name in (*stale, MANIFEST):
            remove(path, name)
        disk.sync(path)


def _keep_training_state(folder: Folder, stale: list[str], changed: set[str]) -> bool:
    """Where stock code has exported weights under other names than the checkpoint's, both stay."""
    manifest, state = folder.manifest, None
    with suppress(DamagedError):
        state = parse_run_state(folder)
    if manifest is None or state is None or any(map(is_training_file, changed)):
        return False
    needed = files_of(manifest, first_models_stems(manifest, state))
    if not needed or changed.intersection(needed):
        return False
    with staging(folder.path, DEFAULT_TIMEOUT) as staged:
        if state.models[0] == "":
            manifest = set_aside(folder, state, staged.folder)
        gone = [name for name in stale if not name.startswith(RESUME_COPY)]
        files = {name: record for name, record in manifest.files.items() if name not in gone}
        files |= dict.fromkeys(name for name in changed if disk.is_file(folder.path / name))
        sets = {stem: r for stem, r in manifest.sets.items() if all(files.get(name) for name in r.files)}
        kept = replace(
            manifest, id=staged.id, sets=sets, files=files, replaces=gone, export=sorted(changed & set(files))
        )
        return staged.commit(kept, DEFAULT_TIMEOUT)


def _versions_under(path: Path) -> dict[str, tuple[int, Version | None]]:
    """Each comes with its inode, which shows a file that was replaced within one tick of a coarse clock."""
    versions = {}
    for name in disk.files_under(path):
        with suppress(FileNotFoundError):  # another rank's temporary file
            versions[name] = disk.status(path / name, follow_links=False).identity, disk.version(path / name)
    return versions
