"""A checkpoint opened by a team: who sees it, and how each rank gets its bytes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.stored import CHUNK, Listing
from dist_tiedsave.format.manifest import Manifest
from dist_tiedsave.pipeline.open.download import download
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.checksums import Extent, sum_share
from dist_tiedsave.storage.folder import Check, Folder, Reader
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.storage.watch import Watch
from dist_tiedsave.transfer.scatter import READ_THREADS, Fetcher, OpenReader, ReadInto, asking, serve
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class CheckpointReader:
    # Rank 0's view. Its paths mean nothing on other nodes.
    source: Folder
    listings: dict[str, Listing]
    # This rank's view, or None if rank 0 has to send it what it needs.
    folder: Folder | None
    # The ranks that read the same copy as this one, and those that read none.
    peers: tuple[int, ...]
    unseeing: tuple[int, ...]
    # What was verified. The first of the peers watches their copy for changes.
    checks: tuple[Check, ...] = ()
    watch: Watch | None = None

    @property
    def manifest(self) -> Manifest | None:
        return self.source.manifest

    def open_reader(self) -> AbstractContextManager[ReadInto]:
        """For one thread of a rank that sees the folder."""
        assert self.folder
        return Reader(self.folder)

    @contextmanager
    def fetcher(self, team: Team) -> Iterator[Fetcher]:
        """Collective."""
        if self.unseeing:
            team.connect(self.unseeing if team.rank == 0 else ())
        if self.folder is None:
            with asking(team, 0) as fetcher:
                yield fetcher
            return
        yield Fetcher(team, self.open_reader)
        if team.rank == 0 and self.unseeing:
            serve(team, self.unseeing, self.open_reader)

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        """The checksums of rank 0's copy. Collective."""
        return team.xor(
            share_of_sums(team, self.open_reader, self.peers, extents) if 0 in self.peers else [0] * len(extents)
        )

    def release(self) -> None:
        """Frees what is kept for reading tensors, where this outlives its load."""

    def confirm_unchanged(self, team: Team) -> None:
        """Raises if another job has saved over the folder. Call it after the last read of any file. Collective."""
        team.barrier()  # a rank that is still reading could get the other job's files after the check
        if self.watch and self.folder:
            for name in self.watch.changed():
                if not self._is_as_verified(self.folder, name, team):
                    raise DamagedError(
                        f"{self.folder.path} was overwritten while it was being loaded ({name} changed). "
                        "What was loaded may be parts of two checkpoints: load it again."
                    )
        team.barrier()  # or a rank could go on to a save of its own, which would count as a change

    def _is_as_verified(self, folder: Folder, name: str, team: Team) -> bool:
        """A file can get a new time and keep its bytes, as when a bucket mount finishes its upload."""
        checks = [check for check in self.checks if check.extent.file == name]
        if not checks or not disk.is_file(folder.locate(name)):
            return False
        with Reader(folder) as read_into:
            sums = sum_share([check.extent for check in checks], 0, 1, read_into, team.tick)
        return sums == [check.crc32 for check in checks]

    def local_files(self, team: Team, scratch: Path, wanted: Callable[[str], bool]) -> Path:
        """A folder on this rank's disk with the checkpoint's files, for code that knows only paths. Collective."""
        sizes = team.lead(self._sizes) if self.unseeing or disk.traits(self.source.path).is_remote else {}
        files = [(name, size) for name, size in sizes.items() if wanted(name)]
        view = scratch / self.source.path.name
        disk.make_folder(view)
        if disk.traits(self.source.path).is_remote:
            self._download_once_per_host(team, files, view)
            return view
        with self.fetcher(team) as fetcher:
            if self.folder is None:
                download(fetcher, files, view)
                return view
        if self.folder.staged is None:
            return disk.real_path(self.folder.path)
        for name in self._names(self.folder):
            disk.make_folder((view / name).parent)
            # A link breaks when the commit moves its file, and stock code passes over a small file that is missing.
            if wanted(name) and disk.size_of(self.folder.locate(name)) <= CHUNK:
                disk.copy(self.folder.locate(name), view / name)
            else:
                local.link(view / name, to=self.folder.locate(name))
        return view

    def _download_once_per_host(self, team: Team, files: Sequence[tuple[str, int]], view: Path) -> None:
        """An engine's own files are as large as the model, and each rank asks for all of them. Collective."""
        first_views: dict[str, Path] = team.decide((mounts.node_id(), view), lambda views: dict(reversed(views)))
        first = first_views[mounts.node_id()]
        with self.fetcher(team) as fetcher:
            download(fetcher, files if first == view else [], view)
        team.barrier()
        rest = []
        for name, size in [] if first == view else files:
            disk.make_folder((view / name).parent)
            if not local.share(view / name, of=first / name):
                rest.append((name, size))
        with self.fetcher(team) as fetcher:
            download(fetcher, rest, view)
        team.barrier()  # the first rank's folder must last until the others have their links

    def _sizes(self) -> dict[str, int]:
        with disk.cached_listing(self.source.path):
            return {name: disk.size_of(self.source.locate(name)) for name in self._names(self.source)}

    @staticmethod
    def _names(folder: Folder) -> list[str]:
        names = set(disk.files_under(folder.path))
        if folder.manifest:
            names = {*names, *folder.manifest.files} - set(folder.manifest.replaces)
        return sorted(name for name in names if not name.startswith(".") and disk.is_file(folder.locate(name)))


def share_of_sums(team: Team, open_reader: OpenReader, peers: Sequence[int], extents: Sequence[Extent]) -> list[int]:
    """This rank's share of the checksums of the copy that `peers` read."""
    results: list[list[int]] = []

    def work(thread: int) -> None:
        with open_reader() as read_into:
            share = peers.index(team.rank) * READ_THREADS + thread
            results.append(sum_share(extents, share, len(peers) * READ_THREADS, read_into, team.tick))

    team.together(*(functools.partial(work, thread) for thread in range(READ_THREADS)))
    return [functools.reduce(operator.xor, shares) for shares in zip(*results, strict=True)]
