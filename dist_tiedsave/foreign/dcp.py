"""torch.distributed.checkpoint folders, as FSDP writes them. torch's own reader unpickles anything."""

from __future__ import annotations

import functools
import io
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import number_globals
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


def read_dcp(folder: Path, *, lazy: bool = False) -> Checkpoint:
    """Reads the model's weights. With `lazy`, a piece is looked up only when it is used, since that is slow."""
    with _malformed(folder):
        entries = _Entries(folder, lazy=lazy)
        tensors = {name: entries.tensor(key, name) for key, name in _model_names(folder, entries.metadata).items()}
    return Checkpoint(tensors, entries.files(), "torch.distributed.checkpoint")


def read_dcp_values(folder: Path, *, lazy: bool) -> tuple[dict[str, Any], list[Path]]:
    """All that was saved, nested as it was, with a TensorSpec for each tensor. Also gives the files that hold it."""
    root: dict[Any, Any] = {}
    with _malformed(folder):
        entries = _Entries(folder, lazy=lazy)
        for key, entry in entries.metadata.state_dict_metadata.items():
            *branches, last = (entries.metadata.planner_data or {}).get(key, (key,))
            node = root
            for branch in branches:
                node = node.setdefault(branch, {})
            node[last] = entries.tensor(key, str(last)) if hasattr(entry, "chunks") else entries.value(key)
    return _with_lists(root), entries.files()


def _with_lists(node: Any) -> Any:
    """The items of a list were saved under their numbers."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[number]) for number in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}


@contextmanager
def _malformed(folder: Path) -> Iterator[None]:
    try:
        yield
    except (TiedSaveError, OSError):
        raise
    except Exception as error:  # a damaged pickle or zip can raise nearly anything
        raise DamagedError(f"{folder} is damaged: its .metadata or a .distcp file is malformed ({error!r}).") from error


class _Entries:
    """What a folder holds, by the flat keys of its metadata."""

    def __init__(self, folder: Path, *, lazy: bool) -> None:
        path = folder / ".metadata"
        if not disk.exists(path):
            raise DamagedError(f"{path} is missing. The save did not finish, or a copy left out the hidden file.")
        disk.require_file(path)
        with disk.open_file(path) as file:
            self.metadata = _MetadataUnpickler(file).load()
        self._folder, self._lazy = folder, lazy
        self._places = {
            (at.fqn, getattr(at, "offset", None)): place for at, place in self.metadata.storage_data.items()
        }
        self._mapped: dict[Path, mmap.mmap] = {}

    def files(self) -> list[Path]:
        """The files that have been read from."""
        return sorted(self._mapped)

    def tensor(self, key: str, name: str) -> TensorSpec:
        entry = self.metadata.state_dict_metadata[key]
        if not hasattr(entry, "chunks"):
            return TensorSpec(name, torch.uint8, (0,)).refused(
                "is not a tensor, and safetensors holds only those", remedy=None
            )
        pieces = []
        for chunk in (chunk for chunk in entry.chunks if all(chunk.sizes)):
            place = self._places[key, chunk.offsets]
            box = functools.cache(functools.partial(_chunk, self._memory(place), place, chunk.sizes, self._folder))
            for span, index in box_spans(entry.size, chunk.offsets, chunk.sizes):
                fetch = functools.partial(_part_of, box, index)
                pieces.append(Piece(span, fetch if self._lazy else fetch()))
        return TensorSpec(name, entry.properties.state[0], entry.size, tuple(pieces))

    def value(self, key: str) -> Any:
        """An entry that is not a tensor, such as a learning rate."""
        place = self._places[key, None]
        with torch.serialization.safe_globals([(value, name) for name, value in number_globals().items()]):
            return torch.load(_Range(self._memory(place), place.offset, place.length), weights_only=True)  # type: ignore[arg-type]

    def _memory(self, place: Any) -> mmap.mmap:
        """The file that has `place`."""
        path = self._folder / checked_name(place.relative_path, self._folder / ".metadata")
        if path not in self._mapped:
            if not disk.exists(path):
                raise DamagedError(
                    f"{path} is missing, and it holds one rank's share of the weights. "
                    "If the nodes have separate disks, copy the files of every node into this folder."
                )
            if not disk.require_file(path):
                raise DamagedError(f"{path} is empty. Copy it again.")
            self._mapped[path] = mapped(path)
        if getattr(place, "transform_descriptors", None):
            raise UnsupportedError(
                f"{self._folder} is compressed or otherwise transformed. Load it with torch, and save it plain."
            )
        if place.offset + place.length > len(self._mapped[path]):
            raise DamagedError(f"{path} is truncated. Copy it again.")
        return self._mapped[path]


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


def _chunk(memory: mmap.mmap, place: Any, sizes: tuple[int, ...], folder: Path) -> torch.Tensor:
    """Each chunk is a torch.save archive within the file. Only its description is read; its bytes stay mapped."""
    with _malformed(folder):
        archive = _Range(memory, place.offset, place.length)
        shape = torch.load(archive, map_location="meta", weights_only=True)  # type: ignore[arg-type]
        (record,) = (info for info in zipfile.ZipFile(archive).infolist() if "/data/" in info.filename)
        header = place.offset + record.header_offset
        start = header + 30 + sum(struct.unpack_from("<HH", memory, header + 26))
        storage = view(memory, start, record.file_size // shape.dtype.itemsize, shape.dtype)
        return storage.as_strided(shape.shape, shape.stride(), shape.storage_offset()).view(sizes)


def _part_of(box: Callable[[], torch.Tensor], index: tuple[int, ...]) -> torch.Tensor:
    return box()[index]
