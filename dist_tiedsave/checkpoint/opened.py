"""A checkpoint opened by a team: who sees it, whether it is sound, and how each rank gets its bytes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.checkpoint.draft import download
from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import Extent, sum_share
from dist_tiedsave.storage.folder import Check, Folder, Reader, open_folder
from dist_tiedsave.storage.manifest import MANIFEST, Manifest
from dist_tiedsave.transfer.scatter import READ_THREADS, Fetcher, asking, serve
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class Opened:
    # Rank 0's view. Its paths mean nothing on other nodes.
    source: Folder
    listings: dict[str, Listing]
    # This rank's view, or None if rank 0 has to send it what it needs.
    folder: Folder | None
    # The ranks that read the same copy as this one, and those that read none.
    peers: tuple[int, ...]
    unseeing: tuple[int, ...]

    @property
    def manifest(self) -> Manifest | None:
        return self.source.manifest

    @contextmanager
    def fetcher(self, team: Team) -> Iterator[Fetcher]:
        """Collective."""
        if self.folder is None:
            with asking(team, 0) as fetcher:
                yield fetcher
            return
        open_reader = functools.partial(Reader, self.folder)
        yield Fetcher(team, open_reader)
        if team.rank == 0 and self.unseeing:
            serve(team, self.unseeing, open_reader)

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        """The checksums of rank 0's copy. Collective."""
        return team.xor(_share(team, self.folder, self.peers, extents) if 0 in self.peers else [0] * len(extents))

    def confirm_unchanged(self, team: Team) -> None:
        """Readers take no lock, so another job may have saved over the folder meanwhile."""
        if self.folder and self.manifest and team.rank == self.peers[0]:
            now = open_folder(self.folder.path).manifest
            if now is None or now.id != self.manifest.id:
                raise DamagedError(f"{self.folder.path} was overwritten while it was being loaded. Load it again.")

    def local_files(self, team: Team, scratch: Path, wanted: Callable[[str], bool]) -> Path:
        """A folder on this rank's disk with the checkpoint's files, for code that knows only paths. Collective."""
        sizes = team.lead(lambda: self._sizes()) if self.unseeing else {}
        view = scratch / self.source.path.name
        view.mkdir()
        with self.fetcher(team) as fetcher:
            if self.folder is None:
                download(fetcher, [(name, size) for name, size in sizes.items() if wanted(name)], view)
                return view
        if self.folder.staged is None:
            return self.folder.path
        for name in self._names(self.folder):
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            (view / name).symlink_to(self.folder.locate(name))
        return view

    def _sizes(self) -> dict[str, int]:
        return {name: self.source.locate(name).stat().st_size for name in self._names(self.source)}

    @staticmethod
    def _names(folder: Folder) -> list[str]:
        assert folder.manifest
        names = {*folder.manifest.files, *disk.files_under(folder.path)} - set(folder.manifest.replaces)
        return sorted(name for name in names if not name.startswith(".") and folder.locate(name).is_file())


def open_checkpoint(
    team: Team, path: Path, stems: Callable[[Folder], list[str]], *, whole: bool = False
) -> Opened | DamagedError:
    """Opens the sets that `stems` names, and verifies them, or with `whole` every file. Collective.

    Damage is returned and not raised, so that the team can go on to another checkpoint.
    """

    def survey() -> tuple[Folder, dict[str, Listing], list[Check]] | DamagedError:
        try:
            folder = open_folder(path)
            listings = {stem: folder.listing(stem) for stem in stems(folder)}
            others = folder.other_files() if whole else []
            folder.check_sizes(others)
            return folder, listings, folder.checks(listings, others)
        except DamagedError as error:
            return error

    found = team.lead(survey)
    if isinstance(found, DamagedError):
        return found
    source, listings, checks = found
    folder, copy = _own_copy(source if team.rank == 0 else None, path, source, listings, checks)
    copies: list[tuple[int, ...]] = team.decide(copy, lambda all_: _group(all_, source.manifest is not None))

    # Each copy is verified in full by the ranks that will read it.
    peers = next((ranks for ranks in copies if team.rank in ranks), ())
    extents = [check.extent for check in checks]
    own = _share(team, folder, peers, extents) if peers else []
    for ranks in list(copies):
        sums = team.xor(own if ranks == peers else [0] * len(checks))
        failed = next((check for check, crc in zip(checks, sums, strict=True) if check.crc32 != crc), None)
        if failed and 0 in ranks:
            return DamagedError(failed.failure(source.path))
        if failed:
            copies.remove(ranks)
            if team.rank == ranks[0]:
                logger.warning("This node's copy of %s is damaged (%s). Using rank 0's.", path, failed.extent.file)
    reading = {rank for ranks in copies for rank in ranks}
    opened = Opened(source, listings, folder, peers, tuple(r for r in range(team.size) if r not in reading))
    return opened if team.rank in reading else replace(opened, folder=None, peers=())


def _own_copy(
    folder: Folder | None, path: Path, source: Folder, listings: dict[str, Listing], checks: list[Check]
) -> tuple[Folder | None, Hashable]:
    """This rank's view, with something that is equal on ranks that see the very same files."""
    try:
        if folder is None:
            folder = open_folder(path)
            if (folder.manifest and folder.manifest.id) != (source.manifest and source.manifest.id):
                return None, None
            folder.check_sizes(list({check.extent.file for check in checks}))
        names = [name for listing in listings.values() for name in listing.files]
        if folder.manifest and not folder.staged:
            names = [MANIFEST]
        stats = [folder.locate(name).stat() for name in names]
        return folder, (disk.local_disk(path), *((s.st_ino, s.st_size, s.st_mtime_ns) for s in stats))
    except (TiedSaveError, OSError):
        if folder is source:
            raise
        return None, None


def _group(copies: list[Hashable], has_id: bool) -> list[tuple[int, ...]]:
    """The ranks of each copy, rank 0's first. With no manifest, another copy cannot be told from a stale one."""
    ranks: dict[Hashable, list[int]] = {}
    for rank, copy in enumerate(copies):
        if copy is not None and (has_id or copy == copies[0]):
            ranks.setdefault(copy, []).append(rank)
    return [tuple(group) for group in ranks.values()]


def _share(team: Team, folder: Folder | None, peers: Sequence[int], extents: Sequence[Extent]) -> list[int]:
    assert folder
    results: list[list[int]] = []

    def work(thread: int) -> None:
        with Reader(folder) as read_into:
            share = peers.index(team.rank) * READ_THREADS + thread
            results.append(sum_share(extents, share, len(peers) * READ_THREADS, read_into, team.tick))

    team.together(*(functools.partial(work, thread) for thread in range(READ_THREADS)))
    return [functools.reduce(operator.xor, shares) for shares in zip(*results, strict=True)]
