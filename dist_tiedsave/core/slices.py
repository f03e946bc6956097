"""Formulas for a tensor of which different ranks have different slices, each of which may be sharded again.

Under tensor parallelism with ZeRO-3, say, a rank's parameter is some columns of the whole matrix, and the rank keeps
one stripe of that parameter. Under a pipeline the slice is the whole tensor, and only one stage has it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dist_tiedsave.core.sharding import Sharding
from dist_tiedsave.core.spans import Span, tiling_fault


class Block(NamedTuple):
    """The elements `span` of the whole tensor. In the slice their runs are `stride` apart, the first at `start`."""

    span: Span
    start: int = 0
    stride: int = 0

    def within(self, low: int, high: int) -> Iterator[Block]:
        """The parts of this block that lie in elements [low, high) of the slice."""
        span = self.span
        for cut, before in Span(self.start, span.length, span.runs, self.stride).clip(low, high):
            run, column = divmod(before, span.length)
            stride = span.stride if cut.runs > 1 else 0
            yield Block(
                Span(span.start + run * span.stride + column, cut.length, cut.runs, stride), cut.start, cut.stride
            )

    def in_slice(self, number: int) -> int:
        """The position in the slice of the block's element with this number."""
        run, column = divmod(number, self.span.length)
        return self.start + run * self.stride + column


def all_of(numel: int) -> tuple[Block, ...]:
    return (Block(Span(0, numel)),) if numel else ()


@dataclass(frozen=True)
class Slice:
    """Some blocks of a tensor, and how the slice that they make is sharded. Only a whole tensor is in a `Grid`."""

    blocks: tuple[Block, ...]
    sharding: Sharding | None = None

    @property
    def parts(self) -> int:
        return self.sharding.parts if self.sharding else 1

    def spans(self, part: int) -> Sequence[Span]:
        if self.sharding is None:
            return [block.span for block in self.blocks]
        held = self.sharding.spans(part)
        if self.sharding.strided:
            return held
        return [cut.span for span in held for block in self.blocks for cut in block.within(span.start, span.stop)]

    def parts_within(self, low: int, high: int) -> Iterator[int]:
        for block in self.blocks:
            for span, before in block.span.clip(low, high):
                first, last = block.in_slice(before), block.in_slice(before + span.size - 1)
                yield from self.sharding.parts_within(first, last + 1) if self.sharding else (0,)


class Holders:
    """The rank that supplies each part of a slice. Many slices share one of these."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = tuple(ranks)
        self.part_of = {rank: part for part, rank in enumerate(ranks)}

    def __repr__(self) -> str:
        return f"{len(self.ranks)} ranks from {self.ranks[0]} on"


@dataclass(frozen=True)
class Nested:
    """All the slices of a tensor. Its parts are numbered as the job's ranks are, and most may be empty."""

    numel: int
    parts: int
    slices: tuple[tuple[Slice, Holders], ...]

    @property
    def strided(self) -> bool:
        return any(
            (held.sharding and held.sharding.strided) or any(block.span.runs > 1 for block in held.blocks)
            for held, _ in self.slices
        )

    def spans(self, part: int) -> Sequence[Span]:
        own = ((held, holders.part_of[part]) for held, holders in self.slices if part in holders.part_of)
        return [span for held, stripe in own for span in held.spans(stripe)]

    def parts_within(self, low: int, high: int) -> Iterable[int]:
        return sorted({holders.ranks[part] for held, holders in self.slices for part in held.parts_within(low, high)})

    def fault(self) -> str | None:
        faults = (held.sharding.fault() for held, _ in self.slices if held.sharding)
        spans = tuple(block.span for held, _ in self.slices for block in held.blocks)
        return next(filter(None, faults), None) or _cover_fault(spans, self.numel)


@functools.lru_cache(maxsize=256)
def _cover_fault(spans: tuple[Span, ...], numel: int) -> str | None:
    return tiling_fault(spans, numel)
