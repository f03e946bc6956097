"""One rank's share of a checkpoint that is in a bucket, kept in a temporary file.

A load reads twice, to verify and to fill, and several ranks may need the same bytes. So each byte is downloaded once,
by the rank that it is dealt to, and is then read from that rank's spool. The spool has holes for the other bytes.
"""

from __future__ import annotations

import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.storage import local
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.storage.dealing import Dealing, Stretch
from dist_tiedsave.storage.folder import Folder, Reader
from dist_tiedsave.storage.stores.threads import in_threads


class Spool:
    def __init__(self, sizes: Mapping[str, int], dealing: Dealing, rank: int) -> None:
        self.sizes, self.dealing, self._rank = sizes, dealing, rank
        self._starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._descriptor, path = tempfile.mkstemp(prefix="tiedsave-spool-")
        os.unlink(path)  # so that it goes with the process, however that ends
        self.close = weakref.finalize(self, _free, self._descriptor, os.getpid())

    def download(self, folder: Folder, tick: Callable[[], None]) -> None:
        def fetch(stretch: Stretch) -> None:
            data = memoryview(bytearray(stretch.nbytes))
            with Reader(folder) as read_into:
                read_into(stretch.file, stretch.offset, data)
            local.write_at(self._descriptor, data, self._starts[stretch.file] + stretch.offset)
            tick()

        files = (Extent(name, 0, size) for name, size in self.sizes.items())
        in_threads(fetch, [own for file in files for own in self.dealing.stretches(file, self._rank)], local.DOWNLOADS)

    def stretches(self, file: str, offset: int, nbytes: int) -> Iterator[Stretch]:
        if offset + nbytes > self.sizes[file]:
            raise DamagedError(f"{file} ended early.", remedy="Is something else writing to it?")
        return self.dealing.stretches(Extent(file, offset, nbytes))

    def read_into(self, file: str, offset: int, into: memoryview) -> None:
        """Reads one of this rank's own stretches."""
        assert self.close.alive
        count = os.preadv(self._descriptor, [into], self._starts[file] + offset)
        assert count == len(into)


def _free(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        os.ftruncate(descriptor, 0)  # a forked data loader holds a copy of the descriptor
    os.close(descriptor)
