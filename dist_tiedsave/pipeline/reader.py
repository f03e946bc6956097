"""A checkpoint opened by a team: who sees it, whether it is sound, and how each rank gets its bytes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.core.stored import CHUNK, Listing
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.pipeline.draft import download
from dist_tiedsave.storage import disk, local, mounts
from dist_tiedsave.storage.checksums import Extent, sum_share
from dist_tiedsave.storage.folder import Check, Folder, Reader, open_folder
from dist_tiedsave.storage.watch import Watch, saved_files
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
        if self.folder is None:
            with asking(team, 0) as fetcher:
                yield fetcher
            return
        yield Fetcher(team, self.open_reader)
        if team.rank == 0 and self.unseeing:
            serve(team, self.unseeing, self.open_reader)

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        """The checksums of rank 0's copy. Collective."""
        return team.xor(_share(team, self.open_reader, self.peers, extents) if 0 in self.peers else [0] * len(extents))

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
        sizes = team.lead(lambda: self._sizes()) if self.unseeing else {}
        view = scratch / self.source.path.name
        disk.make_folder(view)
        with self.fetcher(team) as fetcher:
            if self.folder is None:
                download(fetcher, [(name, size) for name, size in sizes.items() if wanted(name)], view)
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

    def _sizes(self) -> dict[str, int]:
        return {name: disk.size_of(self.source.locate(name)) for name in self._names(self.source)}

    @staticmethod
    def _names(folder: Folder) -> list[str]:
        names = set(disk.files_under(folder.path))
        if folder.manifest:
            names = {*names, *folder.manifest.files} - set(folder.manifest.replaces)
        return sorted(name for name in names if not name.startswith(".") and disk.is_file(folder.locate(name)))


def open_checkpoint(team: Team, path: Path, stems: Callable[[Folder], list[str]]) -> CheckpointReader:
    """Opens the sets that `stems` names, and verifies them. Collective."""
    opened = open_if_sound(team, path, stems, whole=False)
    if isinstance(opened, DamagedError):
        raise opened
    return opened


def open_if_sound(
    team: Team, path: Path, stems: Callable[[Folder], list[str]], *, whole: bool, gone: Collection[str] = ()
) -> CheckpointReader | DamagedError:
    """As `open_checkpoint`, for a team that has other checkpoints to try. With `whole`, it verifies every file
    but those that the caller knows to be `gone`.

    Damage that all ranks have agreed on is returned. An error that is raised may be one rank's alone, so a caller
    that caught it and went on to the next checkpoint would be out of step with the others.
    """

    def survey() -> _Survey | DamagedError:
        try:
            return _survey(open_folder(path).without(gone), stems, whole=whole)
        except DamagedError as error:
            return error

    found = team.lead(survey)
    if isinstance(found, DamagedError):
        return found
    source, listings, checks = found.folder, found.listings, found.checks
    folder, copy = (source, _fingerprint(source, listings)) if team.rank == 0 else _own_copy(path, found)
    copies: list[tuple[int, ...]] = team.decide(copy, lambda all_: _group(all_, source.manifest is not None))

    # Each copy is verified in full by the ranks that will read it.
    peers = next((ranks for ranks in copies if team.rank in ranks), ())
    extents = [check.extent for check in checks]
    watch = None
    if folder and peers and team.rank == peers[0]:
        watch = found.watch if team.rank == 0 else Watch(folder, found.files)
    own = _share(team, functools.partial(Reader, folder), peers, extents) if folder and peers else []
    for ranks in list(copies):
        sums = team.xor(own if ranks == peers else [0] * len(checks))
        failed = next((check for check, crc in zip(checks, sums, strict=True) if check.crc32 != crc), None)
        if failed and 0 in ranks:
            return DamagedError(failed.failure(source))
        if failed:
            copies.remove(ranks)
            if team.rank == ranks[0]:
                logger.warning("This node's copy of %s is damaged (%s). Using rank 0's.", path, failed.extent.file)
    reading = {rank for ranks in copies for rank in ranks}
    unseeing = tuple(rank for rank in range(team.size) if rank not in reading)
    opened = CheckpointReader(source, listings, folder, peers, unseeing, tuple(checks), watch)
    return opened if team.rank in reading else replace(opened, folder=None, peers=())


@dataclass(frozen=True)
class _Survey:
    """What rank 0 learns from the manifest and the headers."""

    folder: Folder
    listings: dict[str, Listing]
    # The files that will be read.
    files: list[str]
    checks: list[Check]
    watch: Watch


def _survey(folder: Folder, stems: Callable[[Folder], list[str]], *, whole: bool) -> _Survey:
    watch = Watch(folder, saved_files(folder.manifest.files if folder.manifest else ()) if whole else ())
    if whole:
        folder.check_not_saved_over()
        if not folder.has_run_state:
            watch.add(saved_files(disk.files_under(folder.path)))  # stock code will choose what to read
    listings: dict[str, Listing] = {}
    files: list[str] = []
    for stem in stems(folder):
        record = folder.manifest.sets.get(stem) if folder.manifest else None
        if record is None:
            watch.add([single_file(stem), index_file(stem)])
        listings[stem] = folder.listing(stem)
        watch.add(listings[stem].files)
        files += record.files if record else listings[stem].files
    others = folder.other_files() if whole else []
    folder.check_sizes(files + others)
    return _Survey(folder, listings, files + others, folder.checks(listings, others), watch)


def _own_copy(path: Path, found: _Survey) -> tuple[Folder | None, Hashable]:
    """This rank's view of the checkpoint that rank 0 found, with its fingerprint. Both are None if it has none."""
    try:
        folder = open_folder(path)
        if folder.id != found.folder.id:
            return None, None
        folder.check_sizes(found.files)
        return folder, _fingerprint(folder, found.listings)
    except (TiedSaveError, OSError):
        return None, None


def _fingerprint(folder: Folder, listings: dict[str, Listing]) -> Hashable:
    """Something that is equal on ranks that see the very same files."""
    names = [name for listing in listings.values() for name in listing.files]
    if folder.manifest and not folder.staged:
        names = [MANIFEST]
    return mounts.local_disk(folder.path), *(disk.status(folder.locate(name)) for name in names)


def _group(copies: list[Hashable], has_id: bool) -> list[tuple[int, ...]]:
    """The ranks of each copy, rank 0's first. With no manifest, another copy cannot be told from a stale one."""
    ranks: dict[Hashable, list[int]] = {}
    for rank, copy in enumerate(copies):
        if copy is not None and (has_id or copy == copies[0]):
            ranks.setdefault(copy, []).append(rank)
    return [tuple(group) for group in ranks.values()]


def _share(team: Team, open_reader: OpenReader, peers: Sequence[int], extents: Sequence[Extent]) -> list[int]:
    results: list[list[int]] = []

    def work(thread: int) -> None:
        with open_reader() as read_into:
            share = peers.index(team.rank) * READ_THREADS + thread
            results.append(sum_share(extents, share, len(peers) * READ_THREADS, read_into, team.tick))

    team.together(*(functools.partial(work, thread) for thread in range(READ_THREADS)))
    return [functools.reduce(operator.xor, shares) for shares in zip(*results, strict=True)]
