"""torch.distributed.checkpoint folders, as FSDP writes them. torch's own reader unpickles anything."""

from __future__ import annotations

import functools
import io
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError, abbreviate
from dist_tiedsave.core.spans import box_spans
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.foreign.checkpoint import Checkpoint, view
from dist_tiedsave.foreign.pickles import Inert
from dist_tiedsave.format.text import checked_name
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.local import mapped

_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict")


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        known = {("torch", "Size"): tuple, ("collections", "OrderedDict"): OrderedDict}
        if (module, name) in known:
            return known[module, name]
        if module.startswith(("torch.distributed.checkpoint.", "pathlib")) or name == "_get_layout":
            return Inert
        raise UnsupportedError(
            f"The checkpoint's .metadata is a pickle that would run {module}.{name}, so it is not read."
        )


class _Range(io.RawIOBase):
    """Part of a mapped file, as a file."""

    def __init__(self, memory: mmap.mmap, offset: int, length: int) -> None:
        self._bytes, self._at = memoryview(memory)[offset : offset + length], 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._bytes))[whence])
        return self._at

    def readinto(self, into: Any) -> int:
        data = self._bytes[self._at : self._at + len(into)]
        into[: len(data)] = data
        self._at += len(data)
        return len(data)


def read_dcp(folder: Path) -> Checkpoint:
    path = folder / ".metadata"
    if not disk.exists(path):
        raise DamagedError(f"{path} is missing. The save did not finish, or a copy left out the hidden file.")
    disk.require_file(path)
    try:
        with disk.open_file(path) as file:
            return _read(folder, _MetadataUnpickler(file).load())
    except (TiedSaveError, OSError):
        raise
    except Exception as error:  # a damaged pickle or zip can raise nearly anything
        raise DamagedError(f"{folder} is damaged: its .metadata or a .distcp file is malformed ({error!r}).") from error


def _read(folder: Path, metadata: Any) -> Checkpoint:
    names = _model_names(folder, metadata)
    places = {(index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()}
    files: list[Path] = []

    @functools.cache
    def open_file(name: str) -> mmap.mmap:
        files.append(folder / checked_name(name, folder / ".metadata"))
        if not disk.exists(files[-1]):
            raise DamagedError(
                f"{files[-1]} is missing, and it holds one rank's share of the weights. "
                "If the nodes have separate disks, copy the files of every node into this folder."
            )
        if not disk.require_file(files[-1]):
            raise DamagedError(f"{files[-1]} is empty. Copy it again.")
        return mapped(files[-1])

    tensors = {}
    for key, name in names.items():
        entry = metadata.state_dict_metadata[key]
        if not hasattr(entry, "chunks"):
            tensors[name] = TensorSpec(name, torch.uint8, (0,)).refused(
                "is not a tensor, and safetensors holds only those", remedy=None
            )
            continue
        pieces = []
        for chunk in (chunk for chunk in entry.chunks if all(chunk.sizes)):
            place = places[key, chunk.offsets]
            data = _chunk(open_file(place.relative_path), place, folder).view(chunk.sizes)
            pieces += [Piece(span, data[index]) for span, index in box_spans(entry.size, chunk.offsets, chunk.sizes)]
        tensors[name] = TensorSpec(name, entry.properties.state[0], entry.size, tuple(pieces))
    return Checkpoint(tensors, sorted(files), "torch.distributed.checkpoint")


def _model_names(folder: Path, metadata: Any) -> dict[str, str]:
    """The keys of the model, which may be nested beside an optimizer, each with its name in the model."""
    branches: dict[tuple[object, ...], dict[str, str]] = {}
    for key in metadata.state_dict_metadata:
        *branch, name = (metadata.planner_data or {}).get(key, (key,))
        branches.setdefault(tuple(branch), {})[key] = str(name)
    chosen = [
        names for branch, names in branches.items() if len(branches) == 1 or (branch and branch[-1] in _MODEL_KEYS)
    ]
    if len(chosen) != 1:
        tops = sorted({str(branch[0]) for branch in branches if branch})
        raise UnsupportedError(f'{folder} does not have one entry called "model". It has: {abbreviate(tops)}.')
    return chosen[0]


def _chunk(memory: mmap.mmap, place: Any, folder: Path) -> torch.Tensor:
    """Each chunk is a torch.save archive within the file. Only its description is read; its bytes stay mapped."""
    if getattr(place, "transform_descriptors", None):
        raise UnsupportedError(
            f"{folder} is compressed or otherwise transformed. Load it with torch, and save it plain."
        )
    if place.offset + place.length > len(memory):
        raise DamagedError(f"{folder / place.relative_path} is truncated. Copy it again.")
    archive = _Range(memory, place.offset, place.length)
    shape = torch.load(archive, map_location="meta", weights_only=True)  # type: ignore[arg-type]
    (record,) = (info for info in zipfile.ZipFile(archive).infolist() if "/data/" in info.filename)
    header = place.offset + record.header_offset
    start = header + 30 + sum(struct.unpack_from("<HH", memory, header + 26))
    storage = view(memory, start, record.file_size // shape.dtype.itemsize, shape.dtype)
    return storage.as_strided(shape.shape, shape.stride(), shape.storage_offset())
