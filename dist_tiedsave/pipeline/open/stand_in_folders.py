"""Real folders for stock code to save into or load from. A temporary one stands in for a store that has none."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_tiedsave.core.options import Options
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.pipeline.load.load_plan import loading
from dist_tiedsave.pipeline.open.reader import open_checkpoint
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.phases import begin_save, finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team


@contextmanager
def folder_for_stock_save(directory: str | Path, options: Options) -> Iterator[str | Path]:
    """Yields a real folder for stock code to write into, whose files end up in `directory`.

    On a file system that is `directory`, as the user wrote it. Otherwise it is a temporary folder, and what rank 0
    has in it at the end is committed to `directory`, as is any rank's export.
    """
    path = disk.as_path(directory)
    if disk.traits(path).has_real_paths:
        yield directory
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, path.name)
        yield str(folder)
        names = disk.files_under(folder)
        if not names or (world()[0] > 0 and MANIFEST not in names):
            return
        with begin_save("save_model", path, options, alone=True) as save:
            staged = begin_staging(save)
            for name in names:
                disk.move(folder / name, staged.folder / name)
            finish(plan_files(staged, Contents()), AfterCommit())


@contextmanager
def folder_for_stock(call: str, path: Path, timeout: float) -> Iterator[Path]:
    """`real_folder` as a load of its own. It is collective only where it has to download."""
    if disk.traits(path).has_real_paths:
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        with loading(call, path, timeout) as team:
            files = real_folder(team, path, Path(scratch))
        yield files


def real_folder(team: Team, path: Path, scratch: Path) -> Path:
    """A real folder from which stock code can read all of `path`. Collective.

    On a file system that is `path`. Otherwise it is a copy in `scratch`, verified if it has a manifest.
    """
    if disk.traits(path).has_real_paths:
        return path
    opened = open_checkpoint(team, path, _all_stems, whole=True)
    files = opened.local_files(team, scratch, lambda name: True)
    opened.confirm_unchanged(team)
    return files


def _all_stems(folder: Folder) -> list[str]:
    return list(folder.manifest.sets) if folder.manifest else []
