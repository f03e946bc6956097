"""CRC-32 of bytes that many ranks handle, in any order.

CRC-32 is linear: the checksum of a whole is the XOR of its parts' checksums, each advanced over the
bytes that follow that part. So a rank keeps one number per tensor, and one XOR over the ranks ends it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

# Small enough to stay in the processor's cache between the read and the sum.
_READ_SIZE = 1 << 20


class Extent(NamedTuple):
    file: str
    offset: int
    nbytes: int


def crc32(data: bytes | memoryview, start: int = 0) -> int:
    return zlib_ng.crc32(data, start)


def advanced(crc: int, bytes_after: int) -> int:
    """A part's share of the checksum of the whole."""
    while bytes_after:
        step = min(bytes_after, 1 << 30)  # crc32_combine takes a 32-bit length
        crc = zlib_ng.crc32_combine(crc, 0, step)
        bytes_after -= step
    return crc


def share_of(extents: Sequence[Extent], share: int, shares: int) -> Iterator[tuple[int, int, int]]:
    """One of `shares` equal stretches of the extents laid end to end, as (extent number, start, stop)."""
    total = sum(extent.nbytes for extent in extents)
    low, high = total * share // shares, total * (share + 1) // shares
    for number, extent in enumerate(extents):
        start, stop = max(low, 0), min(high, extent.nbytes)
        if start < stop:
            yield number, start, stop
        low, high = low - extent.nbytes, high - extent.nbytes


def sum_share(
    extents: Sequence[Extent],
    share: int,
    shares: int,
    read_into: Callable[[str, int, memoryview], None],
    tick: Callable[[], None] = lambda: None,
) -> list[int]:
    """One share of every extent's checksum. XOR the results of all shares to get the checksums."""
    sums, summer = [0] * len(extents), Summer(tick)
    for number, start, stop in share_of(extents, share, shares):
        extent = extents[number]
        sums[number] = summer.share(extent, extent.offset + start, extent.offset + stop, read_into)
    return sums


class Summer:
    """Reads through a buffer of its own, so it is for one thread."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._buffer, self._tick = memoryview(bytearray(_READ_SIZE)), tick

    def share(self, extent: Extent, start: int, stop: int, read_into: Callable[[str, int, memoryview], None]) -> int:
        """What the file's bytes [start, stop) add to the checksum of an extent that has them."""
        crc = 0
        for at in range(start, stop, _READ_SIZE):
            part = self._buffer[: stop - at]
            read_into(extent.file, at, part)
            crc = crc32(part, crc)
            self._tick()
        return advanced(crc, extent.offset + extent.nbytes - stop)
