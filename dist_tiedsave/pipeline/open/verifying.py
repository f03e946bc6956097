"""Opens a checkpoint for a team: finds out who sees it, and whether it is sound."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.pipeline.open.bucket_reader import spooled
from dist_tiedsave.pipeline.open.reader import CheckpointReader, share_of_sums
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Check, Folder, Reader, open_folder
from dist_tiedsave.storage.watch import Watch, fingerprint, saved_files
from dist_tiedsave.transfer.team import Team


def open_checkpoint(team: Team, path: Path, stems: Callable[[Folder], list[str]]) -> CheckpointReader:
    """Opens the sets that `stems` names, and verifies them. Collective."""
    opened = open_if_intact(team, path, stems, whole=False)
    if isinstance(opened, DamagedError):
        raise opened
    return opened


def open_if_intact(
    team: Team, path: Path, stems: Callable[[Folder], list[str]], *, whole: bool, gone: Collection[str] = ()
) -> CheckpointReader | DamagedError:
    """As `open_checkpoint`, for a team that has other checkpoints to try. With `whole`, it verifies every file
    but those that the caller knows to be `gone`.

    Damage that all ranks have agreed on is returned. An error that is raised may be one rank's alone, so a caller
    that caught it and went on to the next checkpoint would be out of step with the others.
    """

    def survey() -> _Survey | DamagedError:
        try:
            folder = open_folder(path).without(gone)
            with team.waiting_for_disk() if disk.traits(path).is_remote else nullcontext(), disk.cached_listing(path):
                return _survey(folder, stems, whole=whole)
        except DamagedError as error:
            return error

    found = team.lead(survey)
    if isinstance(found, DamagedError):
        return found
    if disk.traits(found.folder.path).is_remote:
        return _open_in_bucket(team, found)
    return _open_copies(team, path, found)


def _open_in_bucket(team: Team, found: _Survey) -> CheckpointReader | DamagedError:
    watch = found.watch if team.rank == 0 else None
    opened = spooled(team, found.folder, found.listings, found.files, found.checks, watch)
    for check, crc in zip(found.checks, opened.checksums(team, [check.extent for check in found.checks]), strict=True):
        if check.crc32 != crc:
            opened.confirm_unchanged(team)  # what looks like damage may be another job's save
            return DamagedError(check.failure(found.folder))
    return opened


def _open_copies(team: Team, path: Path, found: _Survey) -> CheckpointReader | DamagedError:
    source, listings, checks = found.folder, found.listings, found.checks
    folder, copy = (source, _fingerprint(source, listings)) if team.rank == 0 else _own_copy(path, found)
    copies: list[tuple[int, ...]] = team.decide(copy, lambda all_: _group(all_, source.manifest is not None))

    # Each copy is verified in full by the ranks that will read it.
    peers = next((ranks for ranks in copies if team.rank in ranks), ())
    extents = [check.extent for check in checks]
    watch = None
    if folder and peers and team.rank == peers[0]:
        watch = found.watch if team.rank == 0 else Watch(folder, found.files)
    own = share_of_sums(team, functools.partial(Reader, folder), peers, extents) if folder and peers else []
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
    return fingerprint(folder.path, [folder.locate(name) for name in names])


def _group(copies: list[Hashable], has_id: bool) -> list[tuple[int, ...]]:
    """The ranks of each copy, rank 0's first. With no manifest, another copy cannot be told from a stale one."""
    ranks: dict[Hashable, list[int]] = {}
    for rank, copy in enumerate(copies):
        if copy is not None and (has_id or copy == copies[0]):
            ranks.setdefault(copy, []).append(rank)
    return [tuple(group) for group in ranks.values()]
