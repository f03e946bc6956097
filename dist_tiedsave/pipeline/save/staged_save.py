"""The folder that a save writes into before its commit, as each rank sees it.

Other people's code needs a real file system. So where the target is a bucket, or a mount that cannot rename, each rank
has a temporary folder for the files beside the tensors, and uploads them. The tensors never go through it.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.routes import RankLocation
from dist_tiedsave.pipeline.open.download import download
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.pipeline.save.neighbours import Neighbours
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.commit.staging import Staging, staging
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.transfer.scatter import asking, serve
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class Save:
    """A save whose ranks have met. Nothing is on disk yet."""

    team: Team
    path: Path
    options: Options
    began: float
    # All that the save holds. A background save takes it over.
    resources: ExitStack
    # The part of `resources` that removes the save's folders.
    folders: ExitStack
    # It is set on all ranks if the save ends with no commit and no error.
    withheld: threading.Event


@dataclass(frozen=True)
class StagedSave:
    save: Save
    staging: Staging
    # Whether this rank sees the staging folder. Only then can it use the paths of `staging`.
    sees: bool
    # Where this rank's files go. If it cannot see the staging folder, `collect` brings them to rank 0.
    folder: Path
    folder_of_rank_0: Path
    # What this rank has made to appear beside `folder`.
    neighbours: Neighbours | None = None

    @property
    def team(self) -> Team:
        return self.save.team

    @property
    def path(self) -> Path:
        return self.save.path

    @property
    def writes_directly(self) -> bool:
        """Whether this rank's `folder` is the staging folder itself, and not a temporary one."""
        return self.folder == self.staging.folder

    def write(self, name: str, data: bytes) -> None:
        """Adds a small file of this rank's own."""
        disk.make_folder((self.folder / name).parent)
        disk.write_bytes(self.folder / name, data)

    @contextmanager
    def foreign_writes(self) -> Iterator[Path]:
        """Goes around other people's code that writes into `folder`, and yields the real path to give to it.

        Such code cannot report progress, so the folder's growth counts as that.
        """
        folder = self.folder
        watch = self.team.rank == 0 or not self.sees
        with self.team.ticking_while(lambda: disk.size_under(folder), watch=watch), users_code():
            try:
                yield disk.real_path(folder)
            except RuntimeError as error:
                # torch.save reports a write that failed as a wrong position in its archive, and drops the cause.
                if not isinstance(error, TiedSaveError):
                    local.check_writable(folder)
                raise

    def place(self, parts: tuple[int | None, ...]) -> RankLocation:
        local_disk = mounts.local_disk(self.folder) if self.writes_directly else None
        return RankLocation(mounts.node_id(), self.sees, local_disk, parts)

    def take_in_other_ranks_files(self) -> None:
        """Ranks outside the team write into the staging folder, which rank 0 does not list where it uploads."""
        if self.writes_directly:
            return
        for name in disk.files_under(self.staging.folder):
            if not disk.exists(self.folder / name):
                disk.make_folder((self.folder / name).parent)
                disk.copy(self.staging.folder / name, self.folder / name)
            disk.delete(self.staging.folder / name)

    def try_uploading(self) -> None:
        """A dry run tries each right that a save needs, since each node has credentials of its own."""
        if self.sees and not self.writes_directly:
            first, second = (self.staging.folder / f"{name}-{self.team.rank}" for name in ("trial", "moved"))
            disk.make_folder(first.parent)
            disk.write_bytes(first, b"\n")
            disk.move(first, second)
            disk.delete(second)

    def collect(self) -> None:
        """Copies to rank 0 the files of ranks that cannot see its folder. Rank 0's own win. Collective."""
        team, folder = self.team, self.folder
        own = [] if self.sees else [(name, disk.size_of(folder / name)) for name in disk.files_under(folder)]
        team.connect([0] if own else [])
        for rank, files in enumerate(team.gather(own)):
            if files:
                with asking(team, rank) as fetcher:
                    download(fetcher, [(name, size) for name, size in files if not disk.exists(folder / name)], folder)
        if own:
            serve(team, [0], lambda: Reader(Folder(folder)))
        if self.neighbours:
            with team.waiting_for_disk():
                self.neighbours.settle()


def begin_staging(save: Save, neighbours: Path | None = None) -> StagedSave:
    """`neighbours` is the folder whose entries other people's code expects beside the checkpoint. Collective."""
    if neighbours and not disk.traits(neighbours).has_real_paths:
        neighbours = None
    if save.team.rank == 0:
        opening = staging(save.path, save.options.timeout, prefix=save.options.staging_prefix)
        with save.team.waiting_for_disk():  # it first clears what a dead save left
            opened = save.folders.enter_context(opening)
        folder = opened.folder if opened.takes_any_writes else _temporary_folder(save)
        shown = _show_neighbours(save.team, folder, neighbours)
        save.team.broadcast((replace(opened, claim=None), folder))
        return StagedSave(save, opened, True, folder, folder, shown)
    told: Any = save.team.broadcast(None)
    opened, folder_of_rank_0 = told
    seen = opened.as_seen_from(save.path)
    if seen and seen.takes_any_writes:
        return StagedSave(save, seen, True, seen.folder, folder_of_rank_0)
    folder = _temporary_folder(save)
    shown = _show_neighbours(save.team, folder, neighbours)
    return StagedSave(save, seen or opened, seen is not None, folder, folder_of_rank_0, shown)


def _show_neighbours(team: Team, folder: Path, real_parent: Path | None) -> Neighbours | None:
    if real_parent is None:
        return None
    with team.waiting_for_disk():  # a crowded parent takes thousands of links
        return Neighbours(folder, real_parent)


def _temporary_folder(save: Save) -> Path:
    folder = Path(save.folders.enter_context(tempfile.TemporaryDirectory()), save.path.name)
    disk.make_folder(folder)
    return folder
