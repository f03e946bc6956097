"""A checkpoint folder, opened for reading. Readers never write."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, some
from dist_tiedsave.core.names import index_file, single_file
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.storage.disk import require_file
from dist_tiedsave.storage.header import PARTIAL_KEY, read_header, read_index, ties_in
from dist_tiedsave.storage.manifest import MANIFEST, Manifest, read_manifest

STAGING = ".tiedsave"
_IF_CHANGED = f"Restore it, or use an earlier checkpoint. If you changed it on purpose, delete {MANIFEST}."


@dataclass(frozen=True)
class Check:
    """Bytes that must have a checksum, and what to call them if they do not."""

    extent: Extent
    crc32: int
    what: str

    def failure(self, folder: Path) -> str:
        return f"{folder / self.extent.file} was altered: the checksum of {self.what} is wrong. {_IF_CHANGED}"


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: Manifest | None = None
    # Set between a commit and the end of its moves, when some files still lie in here.
    staged: Path | None = None

    def locate(self, name: str) -> Path:
        if self.staged and os.path.lexists(self.staged / name):
            return self.staged / name
        return self.path / name

    def has_set(self, stem: str) -> bool:
        if self.manifest and stem in self.manifest.sets:
            return True
        return any(os.path.lexists(self.locate(name)) for name in (single_file(stem), index_file(stem)))

    def listing(self, stem: str) -> Listing:
        """Reads the headers of a set, found as the stock loader finds it unless the manifest lists it."""
        record = self.manifest.sets.get(stem) if self.manifest else None
        index: dict[str, str] = {}
        if record:
            self.check_sizes(record.files)
            files = record.files
        elif os.path.lexists(self.locate(single_file(stem))):
            files = [single_file(stem)]
        else:
            index = read_index(self.locate(index_file(stem)))
            files = [posixpath.join(posixpath.dirname(stem), name) for name in sorted(set(index.values()))]
        listing = self.listing_of([name for name in files if name != index_file(stem)])
        if missing := index.keys() - listing.tensors.keys():
            raise DamagedError(
                f"{self.locate(index_file(stem))} lists tensors that its shards lack: {some(sorted(missing))}. "
                "It may be from another save: try `dist-tiedsave repair`."
            )
        if record and record.crc32.keys() != listing.tensors.keys():
            raise DamagedError(f"{self.locate(files[0])} does not hold the tensors that were saved. {_IF_CHANGED}")
        return listing

    def listing_of(self, files: list[str]) -> Listing:
        tensors: dict[str, Stored] = {}
        ties: dict[str, str] = {}
        partial = False
        for name in files:
            found, metadata = read_header(self.locate(name), name)
            if twice := sorted(found.keys() & tensors.keys()):
                raise DamagedError(
                    f"{twice[0]} is in both {self.locate(name)} and {tensors[twice[0]].file}. "
                    "The folder mixes two saves: remove the files of the older one."
                )
            tensors.update(found)
            ties.update(ties_in(metadata, found, self.locate(name)))
            partial |= PARTIAL_KEY in metadata
        return Listing(tensors, ties, tuple(files), partial)

    def check_sizes(self, names: list[str] | None = None) -> None:
        """Checks files against the manifest: `names`, or all that it has a size for."""
        records = self.manifest.files if self.manifest else {}
        for name in records if names is None else names:
            if record := records.get(name):
                path = self.locate(name)
                size = require_file(path)
                if size != record.size:
                    fault = "is truncated" if size < record.size else "was altered"
                    raise DamagedError(f"{path} {fault}: it has {size:,} bytes, not {record.size:,}. {_IF_CHANGED}")

    def checks(self, listings: dict[str, Listing], others: list[str]) -> list[Check]:
        """What the manifest promises of these sets and of these other files, in the order of the bytes."""
        if self.manifest is None:
            return []
        checks, others = [], list(others)
        tensor_bytes: dict[str, int] = {}
        for stem, listing in listings.items():
            if record := self.manifest.sets.get(stem):
                others += record.files
                for t in listing.tensors.values():
                    checks.append(Check(Extent(t.file, t.offset, t.nbytes), record.crc32[t.name], t.name))
                    tensor_bytes[t.file] = tensor_bytes.get(t.file, 0) + t.nbytes
        for name in dict.fromkeys(others):
            if file := self.manifest.files.get(name):
                what = "its header" if name in tensor_bytes else "the file"
                checks.append(Check(Extent(name, 0, file.size - tensor_bytes.get(name, 0)), file.crc32, what))
        return sorted(checks, key=lambda check: check.extent)

    def other_files(self) -> list[str]:
        """The manifest's files that are in no set."""
        if self.manifest is None:
            return []
        in_sets = {name for record in self.manifest.sets.values() for name in record.files}
        return [name for name in self.manifest.files if name not in in_sets]


def open_folder(path: Path) -> Folder:
    if not path.is_dir():
        raise DamagedError(f"{path} is not a folder." if path.exists() else f"{path} does not exist. Check the path.")
    if committed := read_staged(path):
        return committed
    return Folder(path, read_manifest(path / MANIFEST) if os.path.lexists(path / MANIFEST) else None)


def read_staged(path: Path) -> Folder | None:
    """The checkpoint whose commit is in the staging folder. A torn manifest there is no commit."""
    staging = path / STAGING
    with suppress(DamagedError, FileNotFoundError):
        manifest = read_manifest(staging / MANIFEST)
        return Folder(path, manifest, next((entry for entry in staging.iterdir() if entry.is_dir()), staging))
    return None


class Reader:
    """Reads byte ranges of a folder's files, keeping the last one open. For one thread."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._name: str | None = None
        self._file: FileIO | None = None

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def __call__(self, name: str, offset: int, into: memoryview) -> None:
        if self._file is None or name != self._name:
            self.__exit__()
            self._name, self._file = name, FileIO(self._folder.locate(name))
        self._file.seek(offset)
        while len(into):
            count = self._file.readinto(into)
            if not count:
                raise DamagedError(f"{self._folder.locate(name)} ended early. Is something else writing to it?")
            into = into[count:]
