"""Opens a checkpoint for a team: finds out which ranks see it and whether it is intact, and gets each its bytes.

a rank                             reads
sees rank 0's files or a copy      them, once that copy is verified by the ranks that see it
sees none, or a damaged copy       what rank 0 sends to it
loads from a remote store          its share of the download, and what the other ranks send from theirs
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.core.stored import CHUNK, Listing
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.pipeline.open.download import download
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.checksums import Extent, Summer, sum_share
from dist_tiedsave.storage.dealing import Dealing
from dist_tiedsave.storage.folder import Check, Folder, Reader, open_folder
from dist_tiedsave.storage.spool import Spool
from dist_tiedsave.storage.stores import mounts
from dist_tiedsave.storage.watch import Watch, fingerprint, saved_files
from dist_tiedsave.transfer.cpu_memory import batches
from dist_tiedsave.transfer.exchange import Held, exchanging
from dist_tiedsave.transfer.scatter import Fetcher, OpenReader, ReadInto, asking, serve
from dist_tiedsave.transfer.team import Team
from dist_tiedsave.transfer.threads import read_threads, shared_among_threads

_Error = TypeVar("_Error", bound=TiedSaveError, covariant=True)
# A thread verifies this much in one go. Each jump makes the kernel begin to read ahead anew.
_RUN_BYTES = 8 * CHUNK


@dataclass(frozen=True)
class Unusable(Generic[_Error]):
    """All ranks have agreed that a checkpoint cannot be opened, so they can go on to another one together.

    An error that is raised may be one rank's alone. A caller that caught it and went on would be out of step.
    """

    error: _Error


@dataclass(frozen=True)
class CheckpointReader:
    # Rank 0's view. Its paths mean nothing on other nodes.
    source: Folder
    listings: dict[str, Listing]
    # This rank's view, or None if rank 0 has to send it what it needs.
    folder: Folder | None
    # The ranks that read the same copy as this one.
    peers: tuple[int, ...]
    # The ranks that read no copy, and are served by rank 0.
    served: tuple[int, ...]
    # What was verified.
    checks: tuple[Check, ...] = ()
    # The first of the peers has it, and watches their copy for changes.
    watch: Watch | None = None

    @property
    def manifest(self) -> Manifest | None:
        return self.source.manifest

    def open_reader(self) -> AbstractContextManager[ReadInto]:
        """Opens the files for one thread of a rank that sees the folder."""
        assert self.folder
        return Reader(self.folder)

    @contextmanager
    def fetcher(self, team: Team) -> Iterator[Fetcher]:
        """Yields what this rank gets byte ranges through. Collective."""
        if self.served:
            team.connect(self.served if team.rank == 0 else ())
        if self.folder is None:
            with asking(team, 0) as fetcher:
                yield fetcher
            return
        yield Fetcher(team, self.open_reader)
        if team.rank == 0 and self.served:
            serve(team, self.served, self.open_reader)

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        """The checksums of rank 0's copy. Collective."""
        if 0 not in self.peers:
            return team.xor([0] * len(extents))
        dealing = _dealing(self.source, self.listings, len(self.peers))
        return team.xor(_share_of_sums(team, self.open_reader, dealing, self.peers.index(team.rank), extents))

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
        is_remote = disk.traits(self.source.path).is_remote
        sizes = team.lead(self._sizes) if self.served or is_remote else {}
        files = [(name, size) for name, size in sizes.items() if wanted(name)]
        view = scratch / self.source.path.name
        disk.make_folder(view)
        if is_remote:
            self._download_once_per_node(team, files, view)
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

    def _download_once_per_node(self, team: Team, files: Sequence[tuple[str, int]], view: Path) -> None:
        """An engine's own files are as large as the model, and each rank asks for all of them. Collective."""
        first_views: dict[str, Path] = team.decide((mounts.node_id(), view), lambda views: dict(reversed(views)))
        first = first_views[mounts.node_id()]
        with self.fetcher(team) as fetcher:
            download(fetcher, files if first == view else [], view)
        team.barrier()
        unlinked = []
        if view != first:
            for name, size in files:
                disk.make_folder((view / name).parent)
                if not local.share(view / name, of=first / name):
                    unlinked.append((name, size))
        with self.fetcher(team) as fetcher:
            download(fetcher, unlinked, view)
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


def _share_of_sums(
    team: Team, open_reader: OpenReader, dealing: Dealing, number: int, extents: Sequence[Extent]
) -> list[int]:
    """The share of each checksum that is dealt to rank `number` of those that read one copy."""
    own = ((index, stretch) for index, extent in enumerate(extents) for stretch in dealing.stretches(extent, number))
    own_runs, results = shared_among_threads(batches(own, lambda item: item[1].nbytes, _RUN_BYTES)), []

    def work() -> None:
        sums, summer = [0] * len(extents), Summer(team.tick)
        with open_reader() as read_into:
            for index, (_, _, offset, nbytes) in itertools.chain.from_iterable(own_runs()):
                sums[index] ^= summer.share(extents[index], offset, offset + nbytes, read_into)
        results.append(sums)

    team.together(*[work] * read_threads())
    return [functools.reduce(operator.xor, shares) for shares in zip(*results, strict=True)]


def _dealing(folder: Folder, listings: dict[str, Listing], ranks: int) -> Dealing:
    records = folder.manifest.files if folder.manifest else {}
    return Dealing(listings.values(), {name: record.size for name, record in records.items() if record}, ranks)


@dataclass(frozen=True, kw_only=True)
class _SpooledReader(CheckpointReader):
    """For a remote store. Each rank has downloaded its share, and the ranks serve one another.

    Files that are in no spool, such as those of a stock checkpoint, are read by the rank that needs them.
    """

    spool: Spool

    @contextmanager
    def fetcher(self, team: Team) -> Iterator[Fetcher]:
        spool = self.spool

        def locate(file: str, offset: int, nbytes: int) -> Iterable[Held]:
            return spool.stretches(file, offset, nbytes) if file in spool.sizes else [(team.rank, file, offset, nbytes)]

        with Reader(self.source) as from_store:

            def read_own(file: str, offset: int, into: memoryview) -> None:
                (spool.read_into if file in spool.sizes else from_store)(file, offset, into)

            with exchanging(team, locate, read_own) as fetcher:
                yield fetcher

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        if all(extent.file in self.spool.sizes for extent in extents):
            spool = self.spool
            own = _share_of_sums(team, lambda: nullcontext(spool.read_into), spool.dealing, team.rank, extents)
            return team.xor(own)
        return super().checksums(team, extents)

    def release(self) -> None:
        self.spool.close()


@dataclass(frozen=True)
class _Survey:
    """What rank 0 learns from the manifest and the headers."""

    folder: Folder
    listings: dict[str, Listing]
    # The files that will be read.
    files: list[str]
    checks: list[Check]
    watch: Watch


def open_checkpoint(
    team: Team, path: Path, stems: Callable[[Folder], list[str]], *, whole: bool = False
) -> CheckpointReader:
    """Opens the sets that `stems` names, and verifies them, or with `whole` every file. Collective."""
    opened = open_if_intact(team, path, stems, whole=whole)
    if isinstance(opened, Unusable):
        raise opened.error
    return opened


def open_if_intact(
    team: Team, path: Path, stems: Callable[[Folder], list[str]], *, whole: bool, gone: Collection[str] = ()
) -> CheckpointReader | Unusable[DamagedError]:
    """As `open_checkpoint`, for a team that has other checkpoints to try. Collective.

    With `whole`, it verifies every file but those that the caller knows to be `gone`.
    """

    def survey() -> _Survey | Unusable[DamagedError]:
        try:
            folder = open_folder(path).without(gone)
            waiting = team.waiting_for_disk() if disk.traits(path).is_remote else nullcontext()
            with waiting, disk.cached_listing(path):
                return _survey(folder, stems, whole=whole)
        except DamagedError as error:
            return Unusable(error)

    found = team.lead(survey)
    if isinstance(found, Unusable):
        return found
    if disk.traits(found.folder.path).is_remote:
        return _download_and_verify(team, found)
    return _verify_each_copy(team, path, found)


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


def _download_and_verify(team: Team, found: _Survey) -> CheckpointReader | Unusable[DamagedError]:
    folder, checks = found.folder, tuple(found.checks)

    def sizes() -> dict[str, int]:
        with disk.cached_listing(folder.path):
            # A file that has no checksum may be absent.
            return {name: version.size for name in found.files if (version := disk.version(folder.locate(name)))}

    spool = Spool(team.lead(sizes), _dealing(folder, found.listings, team.size), team.rank)
    spool.download(folder, team.tick)
    watch = found.watch if team.rank == 0 else None
    opened = _SpooledReader(folder, found.listings, folder, tuple(range(team.size)), (), checks, watch, spool=spool)
    if failed := first_failure(checks, opened.checksums(team, [check.extent for check in checks])):
        opened.confirm_unchanged(team)  # what looks like damage may be another job's save
        return Unusable(DamagedError(failed.failure(folder)))
    return opened


def _verify_each_copy(team: Team, path: Path, found: _Survey) -> CheckpointReader | Unusable[DamagedError]:
    """Each copy is verified in full by the ranks that will read it."""
    source, listings, checks = found.folder, found.listings, found.checks
    folder, copy = (source, _fingerprint(source, listings)) if team.rank == 0 else _own_copy(path, found)
    copies: list[tuple[int, ...]] = team.decide(copy, lambda all_: _group(all_, source.manifest is not None))

    peers = next((ranks for ranks in copies if team.rank in ranks), ())
    watch, own_sums = None, []
    if folder and peers:
        if team.rank == peers[0]:
            watch = found.watch if team.rank == 0 else Watch(folder, found.files)
        dealing, extents = _dealing(source, listings, len(peers)), [check.extent for check in checks]
        own_sums = _share_of_sums(team, functools.partial(Reader, folder), dealing, peers.index(team.rank), extents)

    reading: set[int] = set()
    for ranks in copies:
        failed = first_failure(checks, team.xor(own_sums if ranks == peers else [0] * len(checks)))
        if failed is None:
            reading.update(ranks)
        elif 0 in ranks:
            return Unusable(DamagedError(failed.failure(source)))
        elif team.rank == ranks[0]:
            logger.warning("This node's copy of %s is damaged (%s). Using rank 0's.", path, failed.extent.file)
    served = tuple(rank for rank in range(team.size) if rank not in reading)
    if team.rank in served:
        folder, peers = None, ()
    return CheckpointReader(source, listings, folder, peers, served, tuple(checks), watch)


def first_failure(checks: Sequence[Check], sums: Sequence[int]) -> Check | None:
    return next((check for check, crc in zip(checks, sums, strict=True) if check.crc32 != crc), None)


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
    return fingerprint(folder.path, [folder.locate(name) for name in names])


def _group(copies: list[Hashable], has_id: bool) -> list[tuple[int, ...]]:
    """The ranks of each copy, rank 0's first. With no manifest, another copy cannot be told from a stale one."""
    ranks: dict[Hashable, list[int]] = {}
    for rank, copy in enumerate(copies):
        if copy is not None and (has_id or copy == copies[0]):
            ranks.setdefault(copy, []).append(rank)
    return [tuple(group) for group in ranks.values()]
