"""The folder that a save writes into before its commit, as each rank sees it."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.routes import RankLocation
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.storage import disk, local, mounts
from dist_tiedsave.storage.commit import Staging, staging
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.transfer.host import Copier
from dist_tiedsave.transfer.scatter import Fetcher, Read, asking, serve
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class Save:
    """A save whose ranks have met. Nothing is on disk yet."""

    team: Team
    path: Path
    options: Options
    began: float
    # All that the save holds, which a background save takes with it, and within that its folders.
    resources: ExitStack
    folders: ExitStack


@dataclass(frozen=True)
class Draft:
    save: Save
    # Rank 0's. Only a rank that `sees` it can use its paths.
    staging: Staging
    sees: bool
    # Where this rank's files go. If it cannot see rank 0's folder, `collect` brings them over.
    folder: Path

    @property
    def team(self) -> Team:
        return self.save.team

    @property
    def path(self) -> Path:
        return self.save.path

    def write(self, name: str, data: bytes) -> None:
        """Adds a small file of this rank's own."""
        disk.make_folder((self.folder / name).parent)
        disk.write_bytes(self.folder / name, data)

    @contextmanager
    def foreign_writes(self) -> Iterator[Path]:
        """Around another's code that writes into the draft. Yields the real path to give to it.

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
        return RankLocation(mounts.host(), self.sees, mounts.local_disk(self.folder) if self.sees else None, parts)

    def collect(self) -> None:
        """Copies to rank 0 the files of ranks that cannot see its folder. Rank 0's own win. Collective."""
        team, folder = self.team, self.folder
        own = [] if self.sees else [(name, disk.size_of(folder / name)) for name in disk.files_under(folder)]
        for rank, files in enumerate(team.gather(own)):
            if files:
                with asking(team, rank) as fetcher:
                    download(fetcher, [(name, size) for name, size in files if not disk.exists(folder / name)], folder)
        if own:
            serve(team, [0], lambda: Reader(Folder(folder)))


def open_draft(save: Save) -> Draft:
    """Collective."""

    def stage() -> Staging:
        with save.team.waiting_for_disk():  # it first clears what a dead save left
            return save.folders.enter_context(staging(save.path, save.options.timeout))

    staged = save.team.lead(stage)
    # Nodes may mount one folder at different paths.
    for seen in (Staging(save.path, staged.id), staged):
        if disk.exists(seen.probe) and disk.is_folder(seen.folder):
            return Draft(save, staged, True, seen.folder)
    scratch = Path(save.folders.enter_context(tempfile.TemporaryDirectory()), save.path.name)
    disk.make_folder(scratch)
    return Draft(save, staged, False, scratch)


def download(fetcher: Fetcher, files: Sequence[tuple[str, int]], folder: Path) -> None:
    """Copies files, each given with its size, into `folder`."""

    def append(path: Path, data: torch.Tensor, _: Copier) -> None:
        local.append(path, data.numpy().data)

    for name, _ in files:
        disk.make_folder((folder / name).parent)
        disk.write_bytes(folder / name, b"")
    reads = (
        Read(name, offset, min(CHUNK, size - offset), functools.partial(append, folder / name))
        for name, size in files
        for offset in range(0, size, CHUNK)
    )
    fetcher.run(reads, threads=1)
