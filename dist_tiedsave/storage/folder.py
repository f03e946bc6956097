"""A checkpoint folder, opened for reading. Readers never write."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from io import RawIOBase
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, NoCheckpointError, TiedSaveError, abbreviate
from dist_tiedsave.core.names import DIFFUSION, index_file, is_diffusion, single_file
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.stripes import record_file
from dist_tiedsave.format.header import is_partial, ties_in
from dist_tiedsave.format.manifest import MANIFEST, FileRecord, Manifest
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.format.stripes_record import decode_stripes
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.storage import disk, stock
from dist_tiedsave.storage.checksums import Extent, crc32
from dist_tiedsave.storage.commit.staged import STAGING, files_of_unfinished_save, read_commit
from dist_tiedsave.storage.records import read_header, read_index, read_manifest
from dist_tiedsave.storage.stores.protocol import Version
from dist_tiedsave.storage.stores.registry import store_for

_RESTORE = "Restore it, or use an earlier checkpoint."


@dataclass(frozen=True)
class Check:
    """Bytes that must have a checksum, and what to call them if they do not."""

    extent: Extent
    crc32: int
    what: str

    def failure(self, folder: Folder) -> str:
        return f"{folder.path / self.extent.file} was altered: the checksum of {self.what} is wrong. {folder.advice()}"


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: Manifest | None = None
    # Between a commit and the end of its moves, this is the staging folder, in which some files still lie.
    staged: Path | None = None
    # The version of the manifest that made that commit.
    commit: Version | None = None

    @property
    def id(self) -> str | None:
        return self.manifest.id if self.manifest else None

    @property
    def has_run_state(self) -> bool:
        """Whether it is one of our checkpoints to resume from, and not an export or a stock folder."""
        return self.manifest is not None and self.manifest.state is not None

    def locate(self, name: str) -> Path:
        # Once the commit's manifest has been moved, what lies in the staging folder is the next save's.
        if (
            self.staged
            and disk.lexists(self.staged / name)
            and disk.version(self.path / STAGING / MANIFEST) == self.commit
        ):
            return self.staged / name
        return self.path / name

    def has_set(self, stem: str) -> bool:
        if self.manifest and stem in self.manifest.sets:
            return True
        return any(disk.lexists(self.locate(name)) for name in (single_file(stem), index_file(stem)))

    def model_outranks_diffusion(self) -> bool:
        """Whether the set `model` counts, although the folder has a set under diffusers' name too.

        Accelerate and release 0.1.0 save a diffusers model as `model`, also into the folder that it came from, where
        the older weights then stay. So diffusers' set comes first only if the manifest lists it.
        """
        is_listed = self.manifest is not None and DIFFUSION in self.manifest.sets
        return not is_listed and self.has_set("model") and self.has_set(DIFFUSION)

    def listing(self, stem: str) -> Listing:
        """Reads the headers of a set, found as the stock loader finds it unless the manifest lists it."""
        record = self.manifest.sets.get(stem) if self.manifest else None
        stripes = self._stripes(stem)
        index: dict[str, str] = {}
        prefers_index = is_diffusion(stem) and disk.lexists(self.locate(index_file(stem)))
        if record:
            files = record.files
            self.check_sizes([name for name in files if name != index_file(stem)])
        elif disk.lexists(self.locate(single_file(stem))) and not prefers_index:
            files = [single_file(stem)]
        else:
            index = read_index(self.locate(index_file(stem)))
            files = [posixpath.join(posixpath.dirname(stem), name) for name in sorted(set(index.values()))]
        others = {index_file(stem), record_file(stem), *stripes.files}
        listing = self.listing_of([name for name in files if name not in others])
        if missing := index.keys() - listing.tensors.keys():
            raise DamagedError(
                f"{self.locate(index_file(stem))} lists tensors that its shards lack: {abbreviate(sorted(missing))}.",
                remedy="It may be from another save: try `dist-tiedsave repair`.",
            )
        if record and record.crc32.keys() != listing.tensors.keys():
            raise DamagedError(
                f"{self.locate(files[0])} does not hold the tensors that were saved.", remedy=self.advice()
            )
        if not stripes.files:
            return listing
        tensors, all_files = listing.tensors | stripes.tensors, listing.files + stripes.files
        return replace(listing, tensors=tensors, files=all_files, writers=stripes.writers)

    def _stripes(self, stem: str) -> Listing:
        """The tensors of a set that lie in the ranks' own files."""
        if self.manifest is None or not self.manifest.has_stripes(stem):
            return Listing({})
        self.check_sizes([record_file(stem)])
        sizes = {name: file.size for name in self.manifest.sets[stem].files if (file := self.manifest.files.get(name))}
        path = self.locate(record_file(stem))
        return decode_stripes(disk.read_json(path), path, stem, sizes)

    def listing_of(self, files: list[str]) -> Listing:
        tensors: dict[str, Stored] = {}
        ties: dict[str, str] = {}
        partial = False
        for name in files:
            found, metadata = read_header(self.locate(name), name)
            if twice := sorted(found.keys() & tensors.keys()):
                raise DamagedError(
                    f"{twice[0]} is in both {self.locate(name)} and {tensors[twice[0]].file}.",
                    remedy="The folder mixes two saves: remove the files of the older one.",
                )
            tensors.update(found)
            ties.update(ties_in(metadata, found, self.locate(name)))
            partial |= is_partial(metadata)
        return Listing(tensors, ties, tuple(files), partial)

    def check_sizes(self, names: list[str] | None = None) -> None:
        """Checks files against the manifest: `names`, or all that it has a size for. JSON is checked in full."""
        records = self.manifest.files if self.manifest else {}
        if names is None:
            names = list(records)
        with disk.cached_listing(self.path):
            for name in names:
                if record := records.get(name):
                    self._check_size(self.locate(name), record)

    def _check_size(self, path: Path, record: FileRecord) -> None:
        size = disk.require_file(path)
        if path.suffix == ".json" and _is_same_json(path, record):
            return
        if size != record.size:
            is_cut = size < record.size and not (path.suffix == ".json" and _parsed(path))
            fault = "is truncated" if is_cut else "was altered"
            raise DamagedError(f"{path} {fault}: it has {size:,} bytes, not {record.size:,}.", remedy=self.advice())
        if path.suffix == ".json":
            raise DamagedError(f"{path} was altered: the checksum of the file is wrong.", remedy=self.advice())

    def check_not_saved_over(self) -> None:
        if self._is_saved_over():
            raise DamagedError(f"{self.path} holds two checkpoints.", remedy=self.advice())

    def _is_saved_over(self) -> bool:
        if self.manifest is None or not self.has_run_state or self.staged:
            return False
        return stock.saved_over(self.path, self.manifest)

    def advice(self) -> str:
        """What to do about a file that is not as the manifest says."""
        if not self.has_run_state:
            return f"{_RESTORE} If you changed it on purpose, delete {MANIFEST}."
        if self.manifest and self._is_saved_over():
            written = stock.newer_than_manifest(self.path, disk.files_under(self.path))
            stale = {re.sub(r"-\d+-of-", "-*-of-", name) for name in stock.superseded(self.manifest, written)}
            return (
                "Code that does not use dist_tiedsave has saved over this checkpoint. To load what it saved, "
                f"delete what is left of the earlier one: {' '.join([*sorted(stale), MANIFEST])}"
            )
        return f"{_RESTORE} To use only its weights, as they are now, copy them and their config to a new folder."

    def checks(self, listings: dict[str, Listing], others: list[str]) -> list[Check]:
        """What the manifest promises of these sets and of these other files, in the order of the bytes."""
        if self.manifest is None:
            return []
        checks, others = [], list(others)
        tensor_bytes: dict[str, int] = {}
        for stem, listing in listings.items():
            others += listing.files
            if record := self.manifest.sets.get(stem):
                for t in (tensor for tensor in listing.tensors.values() if tensor.is_whole):
                    checks.append(Check(Extent(t.file, t.offset, t.nbytes), record.crc32[t.name], t.name))
                    tensor_bytes[t.file] = tensor_bytes.get(t.file, 0) + t.nbytes
        for name in dict.fromkeys(others):
            file = self.manifest.files.get(name)
            if file and not name.endswith(".json"):  # check_sizes has read those
                what = "its header" if name in tensor_bytes else "the file"
                checks.append(Check(Extent(name, 0, file.size - tensor_bytes.get(name, 0)), file.crc32, what))
        return sorted(checks, key=lambda check: check.extent)

    def other_files(self) -> list[str]:
        """The manifest's files that are in no set."""
        if self.manifest is None:
            return []
        in_sets = {name for record in self.manifest.sets.values() for name in record.files}
        return [name for name in self.manifest.files if name not in in_sets]

    def without(self, gone: Collection[str]) -> Folder:
        """The folder as if its manifest had never listed these files."""
        if self.manifest is None or not gone:
            return self
        files = {name: record for name, record in self.manifest.files.items() if name not in gone}
        return replace(self, manifest=replace(self.manifest, files=files))


def _is_same_json(path: Path, record: FileRecord) -> bool:
    """Editors and Git change line ends and indentation, so the bytes are also compared as we would write them."""
    if disk.size_of(path) == record.size and crc32(disk.read_bytes(path)) == record.crc32:
        return True
    values = _parsed(path)
    # An index is written with sorted keys, so its order can be restored too.
    rebuilt = (json_bytes(values, sort_keys=sort_keys) for sort_keys in (False, True))
    return any(FileRecord(len(data), crc32(data)) == record for data in rebuilt)


def _parsed(path: Path) -> object:
    with suppress(DamagedError):
        return disk.read_json(path)
    return None


def open_folder(path: Path) -> Folder:
    with disk.cached_listing(path):
        if not disk.is_folder(path):
            fault = "is not a folder" if disk.exists(path) else "does not exist"
            raise DamagedError(f"{path} {fault}.", remedy="Check the path.")
        if committed := read_commit(path):
            return Folder(path, *committed)
    # Looked for anew: the commit's manifest may have been moved here in the meantime.
    if disk.lexists(path / MANIFEST):
        return Folder(path, read_manifest(path / MANIFEST))
    if files_of_unfinished_save(path):
        raise NoCheckpointError(f"{path} holds only a save that was never finished. Use the checkpoint before it.")
    return Folder(path)


def open_leniently(path: Path) -> Folder:
    """Ignores a manifest that cannot be read, since it proves nothing about any file."""
    try:
        return open_folder(path)
    except TiedSaveError:
        return Folder(path)


def parse_run_state(folder: Folder) -> RunState | None:
    """The manifest's state, validated whole, or None for an export or a stock folder."""
    return folder.manifest.run_state(folder.path / MANIFEST) if folder.manifest else None


class Reader:
    """Reads byte ranges of a folder's files, keeping the last one open. It is for one thread."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._name: str | None = None
        self._file: RawIOBase | None = None

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def __call__(self, name: str, offset: int, into: memoryview) -> None:
        if self._file is None or name != self._name:
            self.__exit__()
            path = self._folder.locate(name)
            self._name, self._file = name, store_for(path).open(path)
        self._file.seek(offset)
        while len(into):
            count = self._file.readinto(into)
            if not count:
                raise DamagedError(
                    f"{self._folder.locate(name)} ended early.", remedy="Is something else writing to it?"
                )
            into = into[count:]
