"""Notices a save into a folder that is being read. Readers take no lock, so another job may make one at any time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from pathlib import Path

from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hosts import progress_files
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_leniently
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.storage.stores.protocol import Version

# The endings of the files that savers write. Logs may grow beside them, which is no change to the checkpoint.
_SAVED = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".distcp", ".metadata", ".index.json")


def saved_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith((*_SAVED, *progress_files()))]


def fingerprint(folder: Path, files: Iterable[Path]) -> Hashable:
    """Something that is equal on ranks that see the very same files, and not copies of them."""
    statuses = [disk.status(file) for file in files]
    if mounts.is_bucket_mount(folder):
        statuses = [status._replace(identity=0) for status in statuses]
    return mounts.local_disk(folder), *statuses


class Watch:
    """Make it before the first read of the files, and ask it after the last."""

    def __init__(self, folder: Folder, names: Iterable[str]) -> None:
        self._folder = folder
        self._versions: dict[str, Version | None] = {}
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        with disk.cached_listing(self._folder.path):
            for name in names:
                if name not in self._versions:
                    self._versions[name] = self._version(name)

    def changed(self) -> list[str]:
        """The files that were rewritten or removed. A save of ours shows as the manifest alone."""
        with disk.cached_listing(self._folder.path):
            changed = [name for name, old in self._versions.items() if self._version(name) != old]
        return changed if open_leniently(self._folder.path).id == self._folder.id else [MANIFEST]

    def _version(self, name: str) -> Version | None:
        return disk.version(self._folder.locate(name))
