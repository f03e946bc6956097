"""Reads a file of torch.save that names unknown classes. They are left unbuilt, so none of their code runs.

torch's own safe reader refuses such a file. This one gives a pickle nothing to call but the few functions below, which
make views of the mapped file and plain containers.
"""

from __future__ import annotations

import functools
import io
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import number_globals
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError
from dist_tiedsave.foreign.checkpoint import view
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.local import mapped

_STORAGE_DTYPES = {
    "Bool": torch.bool, "Byte": torch.uint8, "Char": torch.int8, "Short": torch.int16, "Int": torch.int32,
    "Long": torch.int64, "Half": torch.float16, "BFloat16": torch.bfloat16, "Float": torch.float32,
    "Double": torch.float64, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
    "Untyped": torch.uint8,
}  # fmt: skip
# A zip file's header before each record, which ends with the lengths of two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class Unbuilt:
    """Stands for an object, in a class of the same name. It keeps its arguments and state, and does nothing."""

    args: tuple[Any, ...]

    def __new__(cls, *args: object, **_: object) -> Unbuilt:
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        state = vars(self).get("state")
        # A class with slots has a pair of dicts as its state.
        for attributes in state if isinstance(state, tuple) else [state]:
            if isinstance(attributes, dict) and name in attributes:
                return attributes[name]
        raise AttributeError(name)

    # A pickle fills a subclass of dict or list through these.
    def __setitem__(self, key: object, value: object) -> None: ...

    def extend(self, items: object) -> None: ...


class UnbuiltTensor(Unbuilt):
    """Stands for a tensor of a subclass, such as a DTensor, or for one that is sparse or quantized."""


class FileRange(io.RawIOBase):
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


def read_archive(path: Path) -> Any:
    """Its tensors stay in the file, which is mapped."""
    try:
        size = disk.require_file(path)
        return load_archive(mapped(path), 0, size)
    except (TiedSaveError, OSError):
        raise
    except Exception as error:  # a damaged pickle or zip can raise nearly anything
        raise DamagedError(f"{path} is truncated or malformed ({error!r}).", remedy="Copy it again.") from error


def load_archive(memory: mmap.mmap, offset: int, length: int) -> Any:
    """The archive that lies in these bytes."""
    archive = zipfile.ZipFile(FileRange(memory, offset, length))
    records = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def storage(key: str, dtype: torch.dtype) -> torch.Tensor:
        record = records[f"data/{key}"]
        if record.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError("A file of torch.save has been compressed.", remedy="Give the file as it was saved.")
        header = offset + record.header_offset
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(memory, header))
        return view(memory, start, record.file_size // dtype.itemsize, dtype)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _harmless(module, name)

        def persistent_load(self, saved: Any) -> torch.Tensor:
            _, kind, key, *_ = saved
            return storage(key, _STORAGE_DTYPES.get(kind.__name__.removesuffix("Storage"), torch.uint8))

    return Unpickler(io.BytesIO(archive.read(records["data.pkl"]))).load()


def _harmless(module: str, name: str) -> Any:
    if module == "torch" and isinstance(getattr(torch, name, None), torch.dtype):
        return getattr(torch, name)
    full_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
    if known := _TYPES.get(full_name) or number_globals().get(full_name):
        return known
    if function := _FUNCTIONS.get(full_name):
        return functools.partial(function)  # a pickle can set attributes of what it is given
    return _stand_in(name, UnbuiltTensor if name.startswith("_rebuild_") and module.startswith("torch") else Unbuilt)


def _stand_in(name: str, base: type[Unbuilt] = Unbuilt) -> type[Unbuilt]:
    return type(name, (base,), {})


def _tensor(
    storage: torch.Tensor,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    _: bool,
    __: object,
    lazy_signs: Mapping[str, bool] | None = None,
) -> torch.Tensor | UnbuiltTensor:
    if lazy_signs and any(lazy_signs.values()):
        return UnbuiltTensor()
    return storage.as_strided(shape, strides, offset)


def _tensor_of_a_newer_dtype(storage: torch.Tensor, *arguments: Any) -> torch.Tensor | UnbuiltTensor:
    """Its storage is saved as bytes."""
    *before, dtype = arguments[:6]
    return _tensor(storage.view(dtype), *before, *arguments[6:])


def _with_class(rebuild: Any, kind: Any, arguments: Sequence[Any], state: object) -> Any:
    """A plain tensor comes this way too, if it has attributes."""
    if kind.__name__ in ("Tensor", "Parameter"):
        return rebuild(*arguments)
    unbuilt = _stand_in(kind.__name__, UnbuiltTensor)(*arguments)
    unbuilt.state = state
    return unbuilt


_TYPES = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}
_FUNCTIONS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_a_newer_dtype,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _with_class,
    # This is how a pickle names a class inside a class, and how it holds bytes.
    "builtins.getattr": lambda _, name: _stand_in(name),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
}
