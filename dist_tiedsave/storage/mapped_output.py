"""Writes to a shared file on tmpfs through a mapping.

The kernel lets only one write() into a file at a time. On a disk that hardly shows, but in memory the copy is all that
there is to do, and the ranks would queue for it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dist_tiedsave.storage.store import LocalOutput

_LEAST_BYTES = 256 << 10
_MADV_POPULATE_WRITE = 23
# Unlike mmap's own method, this gives up the interpreter lock.
_madvise = ctypes.CDLL(None).madvise


class MappedOutput(LocalOutput):
    """The file must have its full size already."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, os.open(path, os.O_RDWR))

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        nbytes, skip = sum(map(len, buffers)), offset % mmap.PAGESIZE
        if nbytes >= _LEAST_BYTES:
            # The mapping ends when the last array on it does.
            pages = np.frombuffer(mmap.mmap(self._descriptor, skip + nbytes, offset=offset - skip), np.uint8)
            # A page that could not be had would end the process with SIGBUS. This gets them all, or returns an error.
            if _madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), _MADV_POPULATE_WRITE) == 0:
                np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers], out=pages[skip:])
                return
        super().write(buffers, offset)
