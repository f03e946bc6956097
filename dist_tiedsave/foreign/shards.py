"""Which safetensors files in a folder are the weights, and what is wrong with them as files. No torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.names import belongs_to, index_file, is_diffusion, shard_files, single_file
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.format.rank_pieces import SHARDING_KEY, refuse_pieces
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.storage.records import read_header, read_index

_REPAIR = "Run `dist-tiedsave repair`."


@dataclass
class Shards:
    folder: Folder
    # None where no set of files is whole. The findings then say why.
    listing: Listing | None = None
    findings: list[Finding] = field(default_factory=list)

    def require(self) -> Listing:
        if self.listing is None:
            raise DamagedError(" ".join(f"{f.problem} {f.remedy}" for f in self.findings[:3]))
        return self.listing


def damage(name: str, error: DamagedError) -> Finding:
    cause = "The save, copy or download was cut short, or the file was changed afterwards."
    return Finding("damaged file", (name,), f"{error.cause}.", cause, error.remedy or "Copy it again.")


def survey(source: WeightSource) -> Shards:
    shards = Shards(open_folder(source.path))
    folder, stem = shards.folder, source.stem
    record = folder.manifest.sets.get(stem) if folder.manifest else None
    if source.file:
        files = [source.file]
    elif record:
        files = [name for name in record.files if name != index_file(stem)]
    else:
        files = _choose(shards, stem)
    for name in files:
        try:
            folder.check_sizes([name])
            _, metadata = read_header(folder.locate(name), name)
            if SHARDING_KEY in metadata and not _index_proves_whole(folder, name):
                refuse_pieces(folder.locate(name))
        except DamagedError as error:
            shards.findings.append(damage(name, error))
    if files and not any(finding.kind == "damaged file" for finding in shards.findings):
        try:
            shards.listing = folder.listing(stem) if record else folder.listing_of(files)
        except DamagedError as error:
            shards.findings.append(damage(files[0], error))
    if shards.listing and not source.file:
        _check_neighbours(shards, shards.listing, stem)
    return shards


def _index_proves_whole(folder: Folder, name: str) -> bool:
    """The index of torch's writer counts the bytes of all ranks. This tells whether its files hold all of them."""
    index = folder.locate(index_file("model"))
    if not disk.is_file(index):
        return False
    files = set(read_index(index).values())
    total = disk.read_json(index).get("metadata")
    if name not in files or not isinstance(total, dict):
        return False
    held = sum(tensor.nbytes for tensor in folder.listing_of(sorted(files)).tensors.values())
    return total.get("total_size") == held


def _choose(shards: Shards, stem: str) -> list[str]:
    """The files of the last save. A stock save deletes old shards, but not an old single file or index."""
    folder = shards.folder
    names = set(disk.names_in(folder.path))
    counts = {
        int(found[1]) for name in names if belongs_to(stem, name) and (found := re.search(r"-of-(\d{1,5})\.", name))
    }
    series = [shard_files(stem, count) for count in sorted(counts) if count > 1]
    indexed: list[str] = []
    if index_file(stem) in names:
        try:
            indexed = sorted(set(read_index(folder.locate(index_file(stem))).values()))
        except DamagedError:
            indexed = []  # _check_neighbours reports it
    whole = [files for files in (indexed, *series) if files and all(disk.lexists(folder.locate(n)) for n in files)]
    if whole and whole[0] is not indexed and len(whole) > 1:
        problem = f"{folder.path} has several whole series of shards, and no index that picks one."
        shards.findings.append(
            Finding(
                "stale files",
                tuple(f[0] for f in whole),
                problem,
                "Two saves went to one folder.",
                "Remove the older series.",
            )
        )
        return []
    single = single_file(stem)
    if single in names and whole and disk.is_file(folder.locate(single)):
        newest_shard = max(disk.status(folder.locate(name), follow_links=False).mtime_ns for name in whole[0])
        is_newer = disk.status(folder.locate(single)).mtime_ns > newest_shard
        return [single] if is_newer else whole[0]
    if whole or single in names:
        return whole[0] if whole else [single]
    return indexed or (series[-1] if series else [index_file(stem)])


def _check_neighbours(shards: Shards, listing: Listing, stem: str) -> None:
    folder, index, single = shards.folder, index_file(stem), single_file(stem)
    if folder.staged:
        problem = f"A save into {folder.path} was committed, and its files are not all in place."
        shards.findings.append(
            Finding(
                "unsettled",
                (folder.path.name,),
                problem,
                "The job was killed while it moved them.",
                "load_state reads it as it is. For from_pretrained, run `dist-tiedsave consolidate`.",
            )
        )
        return
    present = sorted(name for name in disk.names_in(folder.path) if belongs_to(stem, name))
    if stale := tuple(name for name in present if name != index and name not in listing.files):
        problem = f"{len(stale)} files are not part of the weights."
        if is_diffusion(stem) and index in present and listing.files == (single,):
            problem = f"{index} hides the newer {single}: from_pretrained reads it first."
        elif single in stale and not is_diffusion(stem):
            problem = f"{single} hides the newer shards: from_pretrained reads it first."
        shards.findings.append(
            Finding("stale files", stale, problem, "An earlier save left them behind.", f"Delete them. Or: {_REPAIR}")
        )
    if listing.files == (single,) and index not in present:
        return
    actual = {name: tensor.file for name, tensor in listing.tensors.items()}
    try:
        claimed = read_index(folder.locate(index))
        wrong = sorted(name for name in {*actual, *claimed} if actual.get(name) != claimed.get(name))
        problem = f"{index} disagrees with the files about {len(wrong)} tensors." if wrong else ""
    except DamagedError as error:
        wrong, problem = [], f"{error.cause}."
    if problem:
        shards.findings.append(
            Finding("stale index", (index, *wrong), problem, "It is from another save, or was edited.", _REPAIR)
        )
