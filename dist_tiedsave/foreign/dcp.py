"""torch.distributed.checkpoint folders, of FSDP, torchtitan and scripts. torch's reader unpickles anything."""

from __future__ import annotations

import functools
import math
import mmap
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import number_globals
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError, abbreviate
from dist_tiedsave.core.spans import box_spans
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.foreign.archives import FileRange, Unbuilt, load_archive
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.optimizer_state import SavedOptimizer, from_state_dict, nested
from dist_tiedsave.foreign.trees import by_name, optimizers_in, schedulers_in, weights_in
from dist_tiedsave.format.text import checked_name
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.local import mapped


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        known = {("torch", "Size"): tuple, ("collections", "OrderedDict"): OrderedDict}
        if (module, name) in known:
            return known[module, name]
        if module.startswith(("torch.distributed.checkpoint.", "pathlib")) or name == "_get_layout":
            return Unbuilt
        raise UnsupportedError(
            f"The checkpoint's .metadata is a pickle that would run {module}.{name}, so it is not read."
        )


@dataclass(frozen=True)
class _Entry:
    """A value that has not been read yet."""

    key: str
    # None unless it is a tensor.
    nbytes: int | None


class DcpFiles:
    """With `lazy`, a piece is looked up only when it is used, since that is slow."""

    def __init__(self, folder: Path, *, lazy: bool = False) -> None:
        self._folder = folder
        with _malformed(folder):
            self._entries = _Entries(folder, lazy=lazy)
            self._tree = self._entries.tree()

    @property
    def ranks(self) -> int:
        """Those that have written a file, such as `__3_0.distcp`."""
        places = self._entries.metadata.storage_data.values()
        return len({str(place.relative_path).rpartition("_")[0] for place in places}) or 1

    def weights(self) -> Checkpoint:
        values, branches, beside = weights_in(self._tree, lambda value: getattr(value, "nbytes", None))
        if not values:
            raise UnsupportedError(f"{self._folder} holds no weights. It has: {abbreviate(self._tree)}.")
        tensors = self._described(values)
        others = {path: functools.partial(self._described, node) for path, node in beside.items()}
        files = self._entries.files()
        return Checkpoint(tensors, files, "torch.distributed.checkpoint", branches=branches, beside=others)

    def require_all_files(self) -> None:
        """Also those that hold no weights."""
        with _malformed(self._folder):
            for place in self._entries.metadata.storage_data.values():
                self._entries.memory_with(place)

    def optimizers(self) -> dict[str, SavedOptimizer]:
        """torchtitan keeps an average of the weights in the form of an optimizer, but with no rate."""
        with _malformed(self._folder):
            found = {}
            for keys, node in optimizers_in(self._tree).items():
                state = nested(self._read(node))
                if all("lr" in group for group in state["param_groups"]):
                    found[keys] = from_state_dict(state, self._folder, self._entries.files())
            return by_name(found)

    def schedulers(self) -> dict[str, dict[str, Any]]:
        with _malformed(self._folder):
            return by_name({keys: self._read(node) for keys, node in schedulers_in(self._tree).items()})

    def _described(self, values: dict[Any, Any]) -> dict[str, TensorSpec]:
        with _malformed(self._folder):
            entries = {str(name): entry for name, entry in values.items() if isinstance(entry, _Entry)}
            return {name: self._entries.tensor(entry.key, name) for name, entry in entries.items()}

    def _read(self, node: Any) -> Any:
        """With a TensorSpec for each tensor."""
        if isinstance(node, dict):
            return {key: self._read(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(self._read, node))
        return self._entries.value(node.key) if node.nbytes is None else self._entries.tensor(node.key, node.key)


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

    def tree(self) -> Any:
        """All that was saved, nested as it was."""
        root: dict[Any, Any] = {}
        for key, entry in self.metadata.state_dict_metadata.items():
            *branches, last = (self.metadata.planner_data or {}).get(key, (key,))
            node = root
            for branch in branches:
                node = node.setdefault(branch, {})
            is_tensor = hasattr(entry, "chunks")
            node[last] = _Entry(key, math.prod(entry.size) * entry.properties.state[0].itemsize if is_tensor else None)
        return _with_lists(root)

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
            box = functools.cache(functools.partial(_chunk, self.memory_with(place), place, chunk.sizes, self._folder))
            for span, index in box_spans(entry.size, chunk.offsets, chunk.sizes):
                fetch = functools.partial(_part_of, box, index)
                pieces.append(Piece(span, fetch if self._lazy else fetch()))
        return TensorSpec(name, entry.properties.state[0], entry.size, tuple(pieces))

    def value(self, key: str) -> Any:
        """An entry that is not a tensor, such as a learning rate."""
        place = self._places[key, None]
        with torch.serialization.safe_globals([(value, name) for name, value in number_globals().items()]):
            return torch.load(FileRange(self.memory_with(place), place.offset, place.length), weights_only=True)  # type: ignore[arg-type]

    def memory_with(self, place: Any) -> mmap.mmap:
        """The file that has `place`."""
        path = self._folder / checked_name(place.relative_path, self._folder / ".metadata")
        if path not in self._mapped:
            if not disk.exists(path):
                raise DamagedError(
                    f"{path} is missing, and it holds one rank's share of the tensors. "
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


def _chunk(memory: mmap.mmap, place: Any, sizes: tuple[int, ...], folder: Path) -> torch.Tensor:
    """Each chunk is a torch.save archive within the file."""
    with _malformed(folder):
        data = load_archive(memory, place.offset, place.length)
        if not isinstance(data, torch.Tensor):
            raise UnsupportedError(f"{folder} holds a {type(data).__name__}, and to build that would run its code.")
        return data.view(sizes)


def _part_of(box: Callable[[], torch.Tensor], index: tuple[int, ...]) -> torch.Tensor:
    return box()[index]
