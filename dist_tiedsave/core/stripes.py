"""Tensors that are stored as they lie on the ranks: each rank's stripes in files of its own.

A *bundle* is some tensors that the same ranks share. It has one file for each part that has any of their elements:

                     part 0: state.rank0-0.safetensors   part 1: state.rank1-0.safetensors
    exp_avg/embed    elements 0 to 499                   elements 500 to 999
    exp_avg/norm     elements 0 to 4                     elements 5 to 8

The files' layout follows from the formula, so a reader opens no header, and no list grows with ranks times tensors.
Importing this does not import torch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_tiedsave.core.sharding import Striped
from dist_tiedsave.core.stored import DTYPES, Run, Stored


class StripedTensor(NamedTuple):
    """It lies at `offset` in a flat buffer that is cut into stripes of `size` elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    offset: int

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    def sharding(self, parts: int) -> Striped:
        return Striped(math.prod(self.shape), parts, self.size, self.offset)

    def nbytes_in(self, part: int) -> int:
        low = part * self.size - self.offset
        return max(0, min(math.prod(self.shape), low + self.size) - max(0, low)) * self.itemsize


@dataclass(frozen=True)
class Bundle:
    # The rank that writes each part.
    ranks: tuple[int, ...]
    # In the order of each file, which has the widest elements first.
    tensors: tuple[StripedTensor, ...]


def stripes_file(stem: str, rank: int, bundle: int) -> str:
    return f"{stem}.rank{rank}-{bundle}.safetensors"


def record_file(stem: str) -> str:
    return f"{stem}.stripes.json"


def bundled(tensors: Sequence[StripedTensor], replicas: Sequence[tuple[int, ...]], most_bytes: int) -> list[Bundle]:
    """Deals tensors that share their parts out to the sets of ranks that hold them, and limits each file's size."""
    shares: list[list[StripedTensor]] = [[] for _ in replicas]
    loads = [0] * len(replicas)
    for tensor in tensors:
        least = loads.index(min(loads))
        shares[least].append(tensor)
        loads[least] += math.prod(tensor.shape) * tensor.itemsize
    return [
        Bundle(ranks, tuple(sorted(some, key=lambda tensor: -tensor.itemsize)))
        for ranks, share in zip(replicas, shares, strict=True)
        for some in _within_limit(share, most_bytes)
    ]


def _within_limit(tensors: Sequence[StripedTensor], most_bytes: int) -> Iterator[list[StripedTensor]]:
    some: list[StripedTensor] = []
    # The bytes of tensors that begin a buffer and may reach every part, and those of the others by their parts.
    in_all, in_one, most_in_one = 0, dict[int, int](), 0
    for tensor in tensors:
        reached = range(tensor.offset // tensor.size, (tensor.offset + math.prod(tensor.shape) - 1) // tensor.size + 1)
        own = {} if tensor.offset == 0 else {part: tensor.nbytes_in(part) for part in reached}
        everywhere = tensor.nbytes_in(0) if tensor.offset == 0 else 0
        most = max([most_in_one, *(in_one.get(part, 0) + nbytes for part, nbytes in own.items())])
        if some and in_all + everywhere + most > most_bytes:
            yield some
            some, in_all, in_one, most = [], 0, {}, max(own.values(), default=0)
        some.append(tensor)
        in_all, most_in_one = in_all + everywhere, most
        for part, nbytes in own.items():
            in_one[part] = in_one.get(part, 0) + nbytes
    if some:
        yield some


@dataclass(eq=False)
class BundleFiles:
    """A bundle's files, as a reader finds them."""

    bundle: Bundle
    # Each part's name and size. A part that has no elements has no file.
    files: dict[int, tuple[str, int]]
    _offsets: dict[int, list[int]] = field(default_factory=dict)

    def offsets(self, part: int) -> list[int]:
        """Where each tensor's stripe begins. The last one ends with the file, and the header comes before the first."""
        if part not in self._offsets:
            sizes = [tensor.nbytes_in(part) for tensor in self.bundle.tensors]
            self._offsets[part] = list(itertools.accumulate(sizes, initial=self.files[part][1] - sum(sizes)))
        return self._offsets[part]


@dataclass(frozen=True)
class StoredStripes(Stored):
    """Tensor number `offset` of a bundle. Its `file` is the record, for messages."""

    within: BundleFiles

    @property
    def place_in_files(self) -> tuple[str, int]:
        return next(iter(self.within.files.values()))[0], self.offset

    def runs(self, low: int, high: int) -> Iterator[Run]:
        tensor = self.within.bundle.tensors[self.offset]
        sharding = tensor.sharding(len(self.within.bundle.ranks))
        for part in sharding.parts_within(low, high) if low < high else ():
            for span in sharding.spans(part):
                start, stop = max(low, span.start), min(high, span.stop)
                at = self.within.offsets(part)[self.offset] + (start - span.start) * tensor.itemsize
                yield Run(self.within.files[part][0], at, start, stop)
