"""Lists what a staging folder holds, with sizes and checksums."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.core.names import ADAPTER, belongs_to, index_file
from dist_tiedsave.core.plan import File, Plan
from dist_tiedsave.core.stripes import record_file
from dist_tiedsave.format.manifest import MANIFEST, FileRecord, Manifest, SetRecord
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.pipeline.save.contents import Checksums
from dist_tiedsave.pipeline.save.new_manifest import is_editable, provenance
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import Extent, crc32, sum_share
from dist_tiedsave.storage.folder import Folder, Reader

_SMALL = 1 << 20


def flush_others(staged: StagedSave, plan: Plan, of_stripes: Collection[str]) -> dict[str, FileRecord | None]:
    """Flushes or uploads every other file of the save, and checksums it. Collective.

    The ranks share the files that rank 0 finds, since an engine's own can be large. Each rank adds those that only it
    finds: they are in its temporary folder, or a cache still hides them from rank 0.
    """
    team, folder = staged.team, staged.folder
    seeing = team.gather(staged.sees)

    def survey() -> tuple[list[Extent], list[int]]:
        names = set(disk.files_under(folder)) - {file.name for file in plan.files} - set(of_stripes)
        sharing = [rank for rank, sees in enumerate(seeing) if sees] if staged.writes_directly else [0]
        return _whole_files(folder, names), sharing

    common, ranks = team.lead(survey)
    unlisted = []
    if team.rank > 0 and staged.sees:
        unlisted = _whole_files(folder, set(_unlisted(staged, plan, common)) - set(of_stripes))
    added: dict[Extent, int] = team.decide(unlisted, _first_finders)
    own = [extent for extent, rank in added.items() if rank == team.rank]

    sums = dict(zip(own, _store_and_sum(staged, own, 0, 1), strict=True))
    if team.rank in ranks:
        sums |= zip(common, _store_and_sum(staged, common, ranks.index(team.rank), len(ranks)), strict=True)
    extents = sorted([*common, *added])
    indexes = {index_file(tensor_set.stem) for tensor_set in plan.sets}
    return {
        extent.file: None if is_editable(extent.file) and extent.file not in indexes else FileRecord(extent.nbytes, crc)
        for extent, crc in zip(extents, team.xor([sums.get(extent, 0) for extent in extents]), strict=True)
    }


def _whole_files(folder: Path, names: Iterable[str]) -> list[Extent]:
    """The sizes bypass the system's cache. A name that came from a stale listing, and is gone, is left out."""
    versions = {name: disk.version(folder / name) for name in sorted(names)}
    return [
        Extent(name, 0, version.size if version else disk.size_of(folder / name))
        for name, version in versions.items()
        if version or disk.is_link(folder / name)
    ]


def _unlisted(staged: StagedSave, plan: Plan, common: Sequence[Extent]) -> list[str]:
    """As on rank 0, weights that a hook has saved under our names do not count."""
    names = set(disk.files_under(staged.folder)) - {extent.file for extent in common} - {MANIFEST}
    return [name for name in names if not any(belongs_to(tensor_set.stem, name) for tensor_set in plan.sets)]


def _first_finders(found: list[list[Extent]]) -> dict[Extent, int]:
    first: dict[str, tuple[Extent, int]] = {}
    for rank, extents in enumerate(found):
        for extent in extents:
            first.setdefault(extent.file, (extent, rank))
    return dict(first.values())


def _store_and_sum(staged: StagedSave, extents: Sequence[Extent], share: int, shares: int) -> list[int]:
    team, staging_folder = staged.team, staged.staging.folder

    def store(extent: Extent) -> None:
        if not staged.writes_directly:
            disk.make_folder((staging_folder / extent.file).parent)
            disk.copy(staged.folder / extent.file, staging_folder / extent.file)
        disk.sync(staging_folder / extent.file)
        team.tick()

    if not extents:
        return []
    mine = extents[share::shares]
    with team.waiting_for_disk():
        disk.for_each(staging_folder, store, [extent for extent in mine if extent.nbytes <= _SMALL])
    for extent in mine:
        if extent.nbytes > _SMALL:  # these go one at a time, since each is uploaded in parallel parts
            with team.waiting_for_disk():
                store(extent)
    with Reader(Folder(staged.folder)) as read_into:
        return sum_share(extents, share, shares, read_into, team.tick)


def make_manifest(
    staged: StagedSave,
    plan: Plan,
    sums: Checksums,
    stripes: dict[str, dict[str, FileRecord]],
    others: dict[str, FileRecord | None],
    state: RunState | None,
    header_of: Callable[[File], bytes],
) -> Manifest:
    """`stripes` has the ranks' own files, by the stem of their set."""
    files: dict[str, FileRecord | None] = {}
    sets = {s.stem: SetRecord([], dict(s.ties), dict(sums[s.stem])) for s in plan.sets}
    for file in plan.files:
        header = header_of(file)
        files[file.name] = FileRecord(len(header) + file.nbytes, crc32(header))
        sets[file.set.stem].files.append(file.name)
    for stem, record in sets.items():
        if len(record.files) > 1:
            record.files.append(index_file(stem))
    for stem, records in stripes.items():
        sets.setdefault(stem, SetRecord([], {}, {})).files.extend([*records, record_file(stem)])
        files |= records
    values = None if state is None else state.to_json()
    manifest = Manifest(staged.staging.id, sets, files | others, [], values, provenance(staged.team.size))
    if plan.sets:
        return manifest
    # Stock code wrote the weights. They are listed as if they were ours, so that they load and are replaced alike.
    stems = [stem for stem in ("model", ADAPTER) if Folder(staged.folder).has_set(stem)]
    return with_others_sets(manifest, staged, stems)


def with_others_sets(manifest: Manifest, staged: StagedSave, stems: Iterable[str]) -> Manifest:
    """Reads sets that other code has written into the staging folder, and lists them with their checksums."""
    folder, files, sets = Folder(staged.folder), dict(manifest.files), dict(manifest.sets)
    for stem in stems:
        listing = folder.listing(stem)
        names = [*listing.files, index_file(stem)] if index_file(stem) in files else list(listing.files)
        tensors = [Extent(t.file, t.offset, t.nbytes) for t in listing.tensors.values()]
        sizes = {name: disk.size_of(staged.folder / name) for name in names}
        headers = [Extent(n, 0, min((t.offset for t in tensors if t.file == n), default=sizes[n])) for n in names]
        with Reader(folder) as read_into:
            sums = sum_share(headers + tensors, 0, 1, read_into, staged.team.tick)
        files |= {name: FileRecord(sizes[name], crc) for name, crc in zip(names, sums, strict=False)}
        sets[stem] = SetRecord(names, dict(listing.ties), dict(zip(listing.tensors, sums[len(names) :], strict=True)))
    return replace(manifest, files=files, sets=sets)
