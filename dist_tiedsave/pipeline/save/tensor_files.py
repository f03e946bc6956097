"""Writes the safetensors files of a plan, and their indexes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from dist_tiedsave.core.names import index_file
from dist_tiedsave.core.plan import Entry, File, Plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.format.header import encode_header, encode_index
from dist_tiedsave.format.manifest import FileRecord
from dist_tiedsave.pipeline.save.own_stripes import OwnStripes
from dist_tiedsave.storage import disk, local, writer
from dist_tiedsave.storage.checksums import advanced, crc32
from dist_tiedsave.transfer.gather import Gather
from dist_tiedsave.transfer.team import Team


def write_files(
    team: Team,
    plan: Plan,
    routes: Routes,
    folder: Path,
    progress: Callable[[int], object],
    before_finish: Callable[[], None] = lambda: None,
    header: Callable[[File], bytes] = encode_header,
    watch: Callable[[File, Entry, memoryview], None] | None = None,
    stripes: OwnStripes | None = None,
    threads: int = 1,
) -> tuple[dict[str, dict[str, int]], dict[str, FileRecord]]:
    """Writes and flushes the plan's files, and this rank's `stripes`. Collective.

    Returns each whole tensor's checksum by stem and name, and the records of this rank's own files.
    """
    stripes = stripes or OwnStripes()
    shared = {file for file, owner in zip(plan.files, routes.owners, strict=True) if routes.writes_beside(owner, owner)}
    if shared:
        for file, owner in zip(plan.files, routes.owners, strict=True):
            if owner == team.rank and file in shared:
                local.reserve(folder / file.name, header(file), file.nbytes)
                if not file.nbytes:
                    with team.waiting_for_disk():
                        disk.sync(folder / file.name)
        team.barrier()
    shares: list[dict[Entry, int]] = []

    def open_file(file: File) -> writer.Writer:
        share: dict[Entry, int] = {}
        shares.append(share)
        disk.make_subfolders(folder, file.name)  # rank 0 may have failed, and deleted the staging folder
        start = header(file)
        return writer.Writer(
            folder / file.name,
            start,
            share,
            size=len(start) + file.nbytes,
            shared=file in shared,
            flushing=team.waiting_for_disk,
            before_finish=before_finish,
            watch=functools.partial(watch, file) if watch else None,
        )

    Gather(team, plan, routes, open_file, progress, threads).run(stripes.files, stripes.nbytes)
    own = {entry: 0 for file in (*plan.files, *stripes.files) for entry in file.entries}
    for share in shares:
        for entry, crc in share.items():
            own[entry] ^= crc
    common = [entry for file in plan.files for entry in file.entries]
    total = dict(zip(common, team.xor([own[entry] for entry in common]), strict=True))
    sums: dict[str, dict[str, int]] = {}
    for file in plan.files:
        sums.setdefault(file.set.stem, {}).update({entry.tensor.name: total[entry] for entry in file.entries})
    return sums, {file.name: _record_of(file, header(file), own) for file in stripes.files}


def _record_of(file: File, header: bytes, sums: dict[Entry, int]) -> FileRecord:
    """With the checksum of the whole file."""
    crc = advanced(crc32(header), file.nbytes)
    for entry in file.entries:
        crc ^= advanced(sums[entry], file.nbytes - entry.offset - entry.tensor.nbytes)
    return FileRecord(len(header) + file.nbytes, crc)


def write_indexes(plan: Plan, folder: Path) -> None:
    for tensor_set in plan.sets:
        files = [file for file in plan.files if file.set is tensor_set]
        if len(files) > 1:
            disk.write_bytes(folder / index_file(tensor_set.stem), encode_index(files))
