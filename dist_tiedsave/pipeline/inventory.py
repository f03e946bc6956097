"""Lists what a draft holds, with sizes and checksums."""

from __future__ import annotations

from dataclasses import replace

from dist_tiedsave.core.names import index_file
from dist_tiedsave.core.plan import Plan
from dist_tiedsave.format.header import encode_header
from dist_tiedsave.format.manifest import FileRecord, Manifest, SetRecord
from dist_tiedsave.pipeline.contents import Checksums, Contents
from dist_tiedsave.pipeline.draft import Draft
from dist_tiedsave.pipeline.replacing import is_editable, provenance
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import Extent, crc32, sum_share
from dist_tiedsave.storage.folder import Folder, Reader


def flush_others(draft: Draft, plan: Plan) -> dict[str, FileRecord | None]:
    """Flushes and checksums every other file in the draft. An engine's own can be large, so the ranks share them."""
    team, folder = draft.team, draft.folder
    seeing = team.gather(draft.sees)

    def survey() -> tuple[list[Extent], list[int]]:
        names = sorted(set(disk.files_under(folder)) - {file.name for file in plan.files})
        extents = [Extent(name, 0, disk.size_of(folder / name)) for name in names]
        return extents, [rank for rank, sees in enumerate(seeing) if sees]

    extents, ranks = team.lead(survey)
    sums = [0] * len(extents)
    if draft.sees:
        share = ranks.index(team.rank)
        for extent in extents[share :: len(ranks)]:
            with team.waiting_for_disk():
                disk.sync(folder / extent.file)
            team.tick()
        with Reader(Folder(folder)) as read_into:
            sums = sum_share(extents, share, len(ranks), read_into, team.tick)
    indexes = {index_file(tensor_set.stem) for tensor_set in plan.sets}
    return {
        extent.file: None if is_editable(extent.file) and extent.file not in indexes else FileRecord(extent.nbytes, crc)
        for extent, crc in zip(extents, team.xor(sums), strict=True)
    }


def make_manifest(
    draft: Draft,
    plan: Plan,
    sums: Checksums,
    others: dict[str, FileRecord | None],
    contents: Contents,
) -> Manifest:
    files: dict[str, FileRecord | None] = {}
    sets = {s.stem: SetRecord([], dict(s.ties), dict(sums[s.stem])) for s in plan.sets}
    for file in plan.files:
        header = encode_header(file)
        files[file.name] = FileRecord(len(header) + file.nbytes, crc32(header))
        sets[file.set.stem].files.append(file.name)
    for stem, record in sets.items():
        if len(record.files) > 1:
            record.files.append(index_file(stem))
    state = None if contents.state is None else contents.state.to_json()
    manifest = Manifest(draft.staging.id, sets, files | others, [], state, provenance(draft.team.size))
    return manifest if plan.sets else _with_stock_sets(manifest, draft)


def _with_stock_sets(manifest: Manifest, draft: Draft) -> Manifest:
    """Lists the weights that stock code wrote as if they were ours, so that they load and are replaced alike."""
    folder, files, sets = Folder(draft.folder), dict(manifest.files), {}
    for stem in (stem for stem in ("model", "adapter_model") if folder.has_set(stem)):
        listing = folder.listing(stem)
        names = [*listing.files, index_file(stem)] if index_file(stem) in files else list(listing.files)
        tensors = [Extent(t.file, t.offset, t.nbytes) for t in listing.tensors.values()]
        sizes = {name: disk.size_of(draft.folder / name) for name in names}
        headers = [Extent(n, 0, min((t.offset for t in tensors if t.file == n), default=sizes[n])) for n in names]
        with Reader(folder) as read_into:
            sums = sum_share(headers + tensors, 0, 1, read_into, draft.team.tick)
        files |= {name: FileRecord(sizes[name], crc) for name, crc in zip(names, sums, strict=False)}
        sets[stem] = SetRecord(names, {}, dict(zip(listing.tensors, sums[len(names) :], strict=True)))
    return replace(manifest, files=files, sets=sets)
