"""Deals a checkpoint's bytes out to the ranks that verify or download it.

That happens before the live tensors are looked at, so each rank gets the bytes that it will most likely load. Its
second read then comes from its own node's cache, or from its own download.

| the bytes of              | go to                                                              |
|---------------------------|--------------------------------------------------------------------|
| a file of a rank's own    | that rank, or on another number of ranks to those in its place     |
| a large whole tensor      | all ranks, in equal stretches, as ZeRO-3 and FSDP2 shard it        |
| anything else             | the ranks in turn, in blocks of one chunk                          |
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dist_tiedsave.core.stored import CHUNK, Listing
from dist_tiedsave.storage.checksums import Extent, crc32

# Smaller stretches would be too many requests to a bucket.
_LEAST_BYTES = 1 << 20


class Stretch(NamedTuple):
    """At most one chunk of a file, which one rank has."""

    rank: int
    file: str
    offset: int
    nbytes: int


class _Segment(NamedTuple):
    """Bytes that go to one rank after another, from `first` on, `step` bytes at a time."""

    start: int
    stop: int
    first: int
    step: int


class Dealing:
    """All ranks give the same arguments. `sizes` has at least the files of the ranks' own."""

    def __init__(self, listings: Iterable[Listing], sizes: Mapping[str, int], ranks: int) -> None:
        self._ranks = ranks
        self._segments: dict[str, list[_Segment]] = {}
        for listing in listings:
            saved_ranks = 1 + max(listing.writers.values(), default=0)
            for file, writer in listing.writers.items():
                first = writer * ranks // saved_ranks
                count = max(1, (writer + 1) * ranks // saved_ranks - first)
                self._segments[file] = [_Segment(0, sizes[file], first, -(-sizes[file] // count))]
            for tensor in listing.tensors.values():
                if tensor.is_whole and tensor.nbytes >= ranks * _LEAST_BYTES:
                    step = -(-tensor.nbytes // tensor.itemsize // ranks) * tensor.itemsize
                    segment = _Segment(tensor.offset, tensor.offset + tensor.nbytes, 0, step)
                    self._segments.setdefault(tensor.file, []).append(segment)
        for segments in self._segments.values():
            segments.sort()

    def stretches(self, extent: Extent, of_rank: int | None = None) -> Iterator[Stretch]:
        """In the order of the file: all that make up the extent, or only those `of_rank`."""
        file, low, high = extent.file, extent.offset, extent.offset + extent.nbytes
        while low < high:
            start, stop, first, step = self._segment_at(file, low)
            stop = min(stop, high)
            turns = range((low - start) // step, (stop - 1 - start) // step + 1)
            if of_rank is not None:
                turns = turns[(of_rank - first - turns.start) % self._ranks :: self._ranks]
            for turn in turns:
                end = min(stop, start + (turn + 1) * step)
                for at in range(max(low, start + turn * step), end, CHUNK):
                    yield Stretch((first + turn) % self._ranks, file, at, min(CHUNK, end - at))
            low = stop

    def _segment_at(self, file: str, offset: int) -> _Segment:
        segments = self._segments.get(file, [])
        after = bisect.bisect_right(segments, offset, key=lambda segment: segment.start)
        if after and offset < segments[after - 1].stop:
            return segments[after - 1]
        stop = segments[after].start if after < len(segments) else 1 << 62
        return _Segment(0, stop, crc32(file.encode()) % self._ranks, CHUNK)
