"""Which elements of a tensor a piece holds, counted in row-major order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """`runs` runs of `length` elements each, `stride` apart, the first at `start`.

    One run is a flat shard. Several are a block of columns, as under tensor parallelism.
    """

    start: int
    length: int
    runs: int = 1
    stride: int = 0

    @property
    def size(self) -> int:
        return self.length * self.runs

    @property
    def stop(self) -> int:
        return self.start + (self.runs - 1) * self.stride + self.length

    def clip(self, low: int, high: int) -> Iterator[tuple[Span, int]]:
        """The spans inside [low, high), each with the number of this span's elements that come before it."""
        first, last = self._before(low), self._before(high)
        while first < last:
            run, column = divmod(first, self.length)
            start = self.start + run * self.stride + column
            whole_runs = 0 if column else (last - first) // self.length
            if whole_runs > 1:
                clipped = Span(start, self.length, whole_runs, self.stride)
            else:
                clipped = Span(start, min(self.length - column, last - first))
            yield clipped, first
            first += clipped.size

    def _before(self, index: int) -> int:
        if index <= self.start:
            return 0
        if index >= self.stop:
            return self.size
        if self.runs == 1:
            return index - self.start
        run, column = divmod(index - self.start, self.stride)
        return run * self.length + min(column, self.length)


def box_spans(
    shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> Iterator[tuple[Span, tuple[int, ...]]]:
    """The spans that make up a box, each with the index into the box that selects its elements."""
    if not math.prod(sizes):
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    start = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    cut = [dim for dim in range(1, len(shape)) if sizes[dim] != shape[dim]]
    if not cut:
        yield Span(start, math.prod(sizes)), ()
        return
    # A run reaches from the last cut dimension to the end. Runs are evenly spaced back to the cut before that one.
    inner = cut[-1]
    outer = cut[-2] if len(cut) > 1 else 0
    length, runs = math.prod(sizes[inner:]), math.prod(sizes[outer:inner])
    for index in itertools.product(*map(range, sizes[:outer])):
        first = start + sum(i * stride for i, stride in zip(index, strides, strict=False))
        yield Span(first, length, runs, strides[inner - 1] if runs > 1 else 0), index


def tiling_fault(spans: Iterable[Span], total: int) -> str | None:
    """Says how `spans` fail to cover [0, total) exactly once, if they do."""
    spans = list(spans)
    if len(spans) == 1 and spans[0][:3] == (0, total, 1):
        return None
    runs = sorted((s.start + run * s.stride, s.length) for s in spans if s.size for run in range(s.runs))
    position = 0
    for start, length in runs:
        if start > position:
            return f"elements {position} to {start - 1} are in no piece"
        if start < position:
            return f"element {start} is in two pieces"
        position += length
    if position < total:
        return f"elements {position} to {total - 1} are in no piece"
    return f"the pieces hold {position} elements, not {total}" if position > total else None
