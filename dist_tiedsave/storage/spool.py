"""One rank's share of a checkpoint that is in a bucket, kept in a temporary file.

A load reads twice, to verify and to fill, and several ranks may need the same bytes. So the files are cut into blocks,
which are dealt out to the ranks in turn. Each block is downloaded once, and is then read from its rank's spool.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage import local
from dist_tiedsave.storage.checksums import Extent, advanced, crc32
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.storage.stores.threads import in_threads


class Stretch(NamedTuple):
    """Bytes of a file that lie in one block."""

    rank: int
    file: str
    offset: int
    nbytes: int


class Spool:
    def __init__(self, sizes: Mapping[str, int], rank: int, ranks: int) -> None:
        """All ranks give the same `sizes`, in the same order."""
        self.sizes, self._rank, self._ranks = sizes, rank, ranks
        self._first_block: dict[str, int] = {}
        blocks = 0
        for name, size in sizes.items():
            self._first_block[name] = blocks
            blocks += -(-size // CHUNK)
        self._descriptor, path = tempfile.mkstemp(prefix="tiedsave-spool-")
        os.unlink(path)  # so that it goes with the process, however that ends
        self.close = weakref.finalize(self, _free, self._descriptor, os.getpid())

    def download(self, folder: Folder, tick: Callable[[], None]) -> None:
        def fetch(block: Stretch) -> None:
            data = memoryview(bytearray(block.nbytes))
            with Reader(folder) as read_into:
                read_into(block.file, block.offset, data)
            local.write_at(self._descriptor, data, self._position(block.file, block.offset))
            tick()

        blocks = (block for name, size in self.sizes.items() for block in self.stretches(name, 0, size))
        in_threads(fetch, [block for block in blocks if block.rank == self._rank], local.DOWNLOADS)

    def stretches(self, file: str, offset: int, nbytes: int) -> Iterator[Stretch]:
        end = offset + nbytes
        if end > self.sizes[file]:
            raise DamagedError(f"{file} ended early.", remedy="Is something else writing to it?")
        while offset < end:
            stop = min(end, (offset // CHUNK + 1) * CHUNK)
            yield Stretch((self._first_block[file] + offset // CHUNK) % self._ranks, file, offset, stop - offset)
            offset = stop

    def read_into(self, file: str, offset: int, into: memoryview) -> None:
        """Reads one of this rank's own stretches."""
        assert self.close.alive
        count = os.preadv(self._descriptor, [into], self._position(file, offset))
        assert count == len(into)

    def sums(self, extents: Sequence[Extent], tick: Callable[[], None]) -> list[int]:
        """This rank's share of each checksum. XOR the results of all ranks to get the checksums."""
        sums, buffer = [0] * len(extents), memoryview(bytearray(CHUNK))
        for number, extent in enumerate(extents):
            for stretch in self.stretches(*extent):
                if stretch.rank == self._rank:
                    data = buffer[: stretch.nbytes]
                    self.read_into(stretch.file, stretch.offset, data)
                    after = extent.offset + extent.nbytes - stretch.offset - stretch.nbytes
                    sums[number] ^= advanced(crc32(data), after)
                    tick()
        return sums

    def _position(self, file: str, offset: int) -> int:
        block, within = divmod(offset, CHUNK)
        return (self._first_block[file] + block) // self._ranks * CHUNK + within


def _free(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        os.ftruncate(descriptor, 0)  # a forked data loader holds a copy of the descriptor
    os.close(descriptor)
