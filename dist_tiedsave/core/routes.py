"""Who writes what. Each file has an owner; other ranks send to it, or write beside it where that is safe."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dist_tiedsave.core.plan import Entry, File, Plan, find_holders, lay_out
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Conversion, TensorSpec


class RankLocation(NamedTuple):
    """What a rank tells of itself. `disk` names the local file system on which it sees the folder, if it is one."""

    host: str
    sees: bool
    disk: str | None
    parts: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Routes:
    owners: tuple[int, ...]
    # The ranks that may write their own byte ranges, each with its disk.
    disks: Mapping[int, str]
    holders: tuple[Mapping[int, int], ...]

    def writes_beside(self, rank: int, owner: int) -> bool:
        return rank in self.disks and self.disks[rank] == self.disks.get(owner)


def make_routes(plan: Plan, places: Sequence[RankLocation], writers: int | str) -> Routes:
    by_host: dict[str, list[int]] = {}
    for rank, place in enumerate(places):
        if place.sees:
            by_host.setdefault(place.host, []).append(rank)
    # One rank of every host comes before any host's second, so that a few files use many network links.
    able = [rank for row in itertools.zip_longest(*by_host.values()) for rank in row if rank is not None]
    able = able[:writers] if isinstance(writers, int) else able

    loads = [(0, order, rank) for order, rank in enumerate(able)]
    owners = []
    for file in plan.files:
        load, order, rank = loads[0]
        heapq.heapreplace(loads, (load + file.nbytes, order, rank))
        owners.append(rank)
    disks = {rank: disk for rank in able if (disk := places[rank].disk) and len(able) > 1}
    return Routes(tuple(owners), disks, tuple(find_holders(plan, [place.parts for place in places])))


class Suppliers:
    """Tells which rank supplies a part of a tensor. Rank 0 supplies all that is replicated."""

    def __init__(self, plan: Plan, routes: Routes) -> None:
        self._holders: dict[Hashable, Mapping[int, int]] = dict(zip(plan.groups(), routes.holders, strict=True))

    def of(self, tensor: TensorSpec, part: int) -> int:
        index = tensor.shard_index
        return self._holders[index.group][part] if index else 0

    def is_me(self, tensor: TensorSpec, rank: int) -> bool:
        index = tensor.shard_index
        part = index.part if index else 0
        return part is not None and self.of(tensor, part) == rank


@dataclass(frozen=True)
class Window:
    """At most one chunk of a file, or of the inputs of a conversion: each rank sends one message for it."""

    file: File
    # Entries, each with a range of its elements.
    slices: list[tuple[Entry, int, int]]
    conversion: Conversion[TensorSpec] | None = None
    # On a conversion's last window, the entries of the file that can now be made.
    outputs: tuple[Entry, ...] = ()

    @property
    def progress(self) -> int:
        if self.conversion:
            return sum(entry.tensor.nbytes for entry in self.outputs)
        return sum((high - low) * entry.tensor.dtype.itemsize for entry, low, high in self.slices)


def windows(file: File) -> Iterator[Window]:
    """A file's windows, front to back. There is always one, so that a file of no bytes is written too."""
    if not file.entries:
        yield Window(file, [])
    for conversion, run in itertools.groupby(file.entries, key=lambda entry: entry.tensor.conversion):
        if conversion is None:
            yield from (Window(file, slices) for slices in _cut(tuple(run)))
        else:
            *first, last = _cut(lay_out(conversion.inputs.values()))
            yield from (Window(file, slices, conversion) for slices in first)
            yield Window(file, last, conversion, tuple(run))


def _cut(entries: Sequence[Entry]) -> Iterator[list[tuple[Entry, int, int]]]:
    slices: list[tuple[Entry, int, int]] = []
    room = CHUNK
    for entry in entries:
        itemsize, low, numel = entry.tensor.dtype.itemsize, 0, entry.tensor.numel
        while low < numel:
            if room < itemsize:
                yield slices
                slices, room = [], CHUNK
            high = min(numel, low + room // itemsize)
            slices.append((entry, low, high))
            room -= (high - low) * itemsize
            low = high
    yield slices
