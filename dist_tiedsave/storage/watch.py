"""Notices a save into a folder that is being read. Readers take no lock, so another job may make one at any time."""

from __future__ import annotations

from collections.abc import Iterable

from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_leniently
from dist_tiedsave.storage.store import Version

# The endings of the files that savers write. Logs may grow beside them, which is no change to the checkpoint.
_SAVED = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".distcp", ".metadata", ".index.json", "trainer_state.json")


def saved_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(_SAVED)]


class Watch:
    """Make it before the first read of the files, and ask it after the last."""

    def __init__(self, folder: Folder, names: Iterable[str]) -> None:
        self._folder = folder
        self._versions: dict[str, Version | None] = {}
        self.add(names)

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._versions:
                self._versions[name] = disk.version(self._folder.locate(name))

    def changed(self) -> list[str]:
        """The files that were rewritten or removed. A save of ours shows as the manifest alone."""
        changed = [name for name, old in self._versions.items() if disk.version(self._folder.locate(name)) != old]
        return changed if open_leniently(self._folder.path).id == self._folder.id else [MANIFEST]
