"""A tensor as a safetensors file holds it. Importing this does not import torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# torch's name for a dtype: (safetensors' name, bytes per element)
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("F4", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}

# torch packs two of these values into an element. A file's header counts the values, along the last dimension.
FP4 = "float4_e2m1fn_x2"

# The unit in which bytes are sent, written and read. A multiple of every element size.
CHUNK = 8 << 20


@functools.cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class Run(NamedTuple):
    """Elements [low, high) of a tensor, which lie one after another from `offset` of `file`."""

    file: str
    offset: int
    low: int
    high: int


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie: `offset` counts from the start of `file`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether it lies in one file. Otherwise only `runs` says where."""
        return type(self) is Stored

    @property
    def place_in_files(self) -> tuple[str, int]:
        """Tensors that are read in this order are read from the front of each file to its back."""
        return self.file, self.offset

    def runs(self, low: int, high: int) -> Iterator[Run]:
        yield Run(self.file, self.offset + low * self.itemsize, low, high)


@dataclass(frozen=True)
class Listing:
    """The tensors of one set of files. `ties` maps each alias to the name that was kept."""

    tensors: dict[str, Stored]
    ties: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    partial: bool = False
    # The files that hold one rank's stripes, each with that rank.
    writers: dict[str, int] = field(default_factory=dict)

    def by_any_name(self) -> dict[str, Stored]:
        return {**{alias: self.tensors[kept] for alias, kept in self.ties.items()}, **self.tensors}
