"""How a tensor is split into numbered parts, as a formula.

Every rank derives the same formula, so no rank ever collects a list of all pieces of all tensors. A *part* is
one rank's numbered share of a tensor. Its elements lie in one or more spans, and a *piece* is a span with its memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dist_tiedsave.core.spans import Span, box_spans, tiling_fault


class ShardIndex(NamedTuple):
    """The part that this rank holds. Tensors with an equal `group` number their parts alike."""

    group: Hashable
    part: int | None


class Sharding(Protocol):
    """`Striped`, `Grid`, `Range`, or `slices.Nested`."""

    @property
    def parts(self) -> int: ...

    @property
    def strided(self) -> bool:
        """Whether a span may have several runs."""

    def spans(self, part: int) -> Sequence[Span]: ...

    def parts_within(self, low: int, high: int) -> Iterable[int]:
        """At least the parts that have any of the elements [low, high)."""

    def fault(self) -> str | None:
        """How the parts fail to cover the tensor exactly once, if they do."""


@dataclass(frozen=True)
class Striped:
    """A flat buffer cut into `parts` stripes of `size` elements, with the tensor at `offset` in it."""

    numel: int
    parts: int
    size: int
    offset: int = 0

    strided = False

    def spans(self, part: int) -> Sequence[Span]:
        start = max(0, part * self.size - self.offset)
        stop = min(self.numel, (part + 1) * self.size - self.offset)
        return (Span(start, stop - start),) if start < stop else ()

    def parts_within(self, low: int, high: int) -> Iterable[int]:
        return range((low + self.offset) // self.size, (high - 1 + self.offset) // self.size + 1)

    def fault(self) -> str | None:
        held = min(self.numel, self.parts * self.size - self.offset)
        start = max(0, -self.offset)
        return tiling_fault([Span(start, max(0, held - start))], self.numel)


class Cut(NamedTuple):
    """Dimension `dim` split `ways` ways as torch.chunk does; within each of `blocks` blocks, if several."""

    dim: int
    ways: int
    blocks: int = 1


def in_order_made(cuts: Mapping[int, Cut]) -> dict[int, Cut]:
    """Takes the cut of each dimension of a mesh. FSDP2 marks as strided one that it made after tensor parallelism's."""
    ordered = dict(cuts)
    for mesh_dim, cut in cuts.items():
        later = math.prod(other.ways for at, other in cuts.items() if at > mesh_dim and other.dim == cut.dim)
        if cut.blocks > 1 and cut.blocks == later:
            del ordered[mesh_dim]
            ordered[mesh_dim] = Cut(cut.dim, cut.ways)
    return ordered


def part_at(cuts: Mapping[int, Cut], coordinate: Sequence[int]) -> int:
    """The number of the part that is held at this place of the mesh."""
    part = 0
    for mesh_dim, cut in cuts.items():
        part = part * cut.ways + coordinate[mesh_dim]
    return part


@dataclass(frozen=True)
class Grid:
    """Cuts applied one after another. A part's number has one digit for each cut, the first highest."""

    shape: tuple[int, ...]
    cuts: tuple[Cut, ...]

    @property
    def parts(self) -> int:
        return math.prod(cut.ways for cut in self.cuts)

    @property
    def strided(self) -> bool:
        return any(cut.dim > 0 for cut in self.cuts)

    def ranges(self, part: int) -> list[list[range]]:
        """For each dimension, the indices that `part` holds."""
        held = [[range(size)] for size in self.shape]
        below = self.parts
        for cut in self.cuts:
            below //= cut.ways
            held[cut.dim] = _take(held[cut.dim], cut, part // below % cut.ways)
        return held

    def blocks(self, part: int) -> Iterator[tuple[Span, tuple[slice, ...], tuple[int, ...]]]:
        """Each span of `part`, with the slices and then the index that find it in the local tensor."""
        placed = [
            list(zip(ranges, itertools.accumulate(map(len, ranges), initial=0), strict=False))
            for ranges in self.ranges(part)
        ]
        for box in itertools.product(*placed):
            local = tuple(slice(at, at + len(held)) for held, at in box)
            for span, index in box_spans(self.shape, [held.start for held, _ in box], [len(held) for held, _ in box]):
                yield span, local, index

    def spans(self, part: int) -> Sequence[Span]:
        return [span for span, _, _ in self.blocks(part)]

    def parts_within(self, low: int, high: int) -> Iterable[int]:
        return [part for part, start, stop in _extents(self) if start < high and stop > low]

    def fault(self) -> str | None:
        return _grid_fault(self)


@dataclass(frozen=True)
class Range:
    """`numel` elements of a larger tensor, from `first` on."""

    whole: Sharding
    first: int
    numel: int

    @property
    def parts(self) -> int:
        return self.whole.parts

    @property
    def strided(self) -> bool:
        return self.whole.strided

    def spans(self, part: int) -> Sequence[Span]:
        cuts = (cut for span in self.whole.spans(part) for cut, _ in span.clip(self.first, self.first + self.numel))
        return [cut._replace(start=cut.start - self.first) for cut in cuts]

    def parts_within(self, low: int, high: int) -> Iterable[int]:
        return self.whole.parts_within(self.first + low, self.first + high)

    def fault(self) -> str | None:
        return self.whole.fault()


def _chunk(ranges: list[range], ways: int, index: int) -> list[range]:
    """Chunk number `index` of the indices in `ranges`, when they are split `ways` ways as torch.chunk does."""
    size = math.ceil(sum(map(len, ranges)) / ways)
    low, high, result = index * size, (index + 1) * size, []
    for held in ranges:
        result.append(held[max(low, 0) : max(high, 0)])
        low, high = low - len(held), high - len(held)
    return [held for held in result if held]


def _take(ranges: list[range], cut: Cut, index: int) -> list[range]:
    return [held for block in range(cut.blocks) for held in _chunk(_chunk(ranges, cut.blocks, block), cut.ways, index)]


@functools.lru_cache(maxsize=64)
def _extents(grid: Grid) -> list[tuple[int, int, int]]:
    every = ((part, grid.spans(part)) for part in range(grid.parts))
    return [(part, min(s.start for s in spans), max(s.stop for s in spans)) for part, spans in every if spans]


@functools.lru_cache(maxsize=256)
def _grid_fault(grid: Grid) -> str | None:
    # Parts are products of one choice per dimension, so they tile the tensor if each dimension is tiled.
    for dim, size in enumerate(grid.shape):
        shares = [[range(size)]]
        for cut in (cut for cut in grid.cuts if cut.dim == dim):
            shares = [_take(share, cut, index) for share in shares for index in range(cut.ways)]
        if fault := tiling_fault((Span(held.start, len(held)) for share in shares for held in share), size):
            return f"in dimension {dim}, {fault}"
    return None
