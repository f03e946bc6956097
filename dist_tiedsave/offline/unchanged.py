"""Makes sure that what a command has read is one checkpoint, and not parts of two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, open_leniently
from dist_tiedsave.storage.watch import Watch, saved_files


@contextmanager
def unchanged(path: Path) -> Iterator[Callable[[], None]]:
    """Raises if another job saves to `path` meanwhile. Call what it yields to ask before a step that is final."""
    watches = _watches(path)

    def confirm() -> None:
        for watch in watches:
            if changed := watch.changed():
                raise TiedSaveError(
                    f"{path} was overwritten while it was being read ({changed[0]} changed). Run the command again."
                )

    try:
        yield confirm
    except Exception:
        confirm()  # what looked like damage may be the other job's work
        raise
    confirm()


def _watches(path: Path) -> list[Watch]:
    if disk.is_file(path):
        return [Watch(open_leniently(path.parent), [path.name])]
    inner = [source.path for source in find_sources(path) if disk.is_folder(source.path)]
    return [_watch(open_folder(folder)) for folder in {path, *inner}]


def _watch(folder: Folder) -> Watch:
    listed = list(folder.manifest.files) if folder.manifest else []
    return Watch(folder, saved_files([*disk.names_in(folder.path), *listed]))
