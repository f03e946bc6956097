"""Writes to a shared file on tmpfs, and does not queue for it.

The kernel lets only one write() into a file at a time. On a disk that hardly shows, but in memory the copy is all that
there is to do. So a rank that finds another writing copies through a mapping, which is slower but waits for nobody.
On a disk that would not be safe: an error of the device would end the process with SIGBUS.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dist_tiedsave.storage.stores.file_system import FileOutput
from dist_tiedsave.storage.stores.mounts import if_supported

# What is summed is then still in the processor's cache when it is copied.
STEP = 1 << 20
_LEAST_BYTES = 256 << 10
_MADV_POPULATE_WRITE = 23
# Unlike mmap's own method, this gives up the interpreter lock.
_madvise = ctypes.CDLL(None).madvise


class MappedOutput(FileOutput):
    """The file must have its full size already."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, os.O_RDWR)

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        if sum(map(len, buffers)) < _LEAST_BYTES:
            super().write(buffers, offset)
            return
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it guards nothing, and only says "busy"
        except OSError:
            if self._copy_through_mapping(buffers, offset):
                return
        super().write(buffers, offset)
        with if_supported():
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _copy_through_mapping(self, buffers: Sequence[memoryview], offset: int) -> bool:
        """Returns False if the pages cannot be had, as when tmpfs is full. To touch them would raise SIGBUS."""
        skip = offset % mmap.PAGESIZE
        # The mapping ends when the last array on it does.
        mapping = mmap.mmap(self._descriptor, skip + sum(map(len, buffers)), offset=offset - skip)
        pages = np.frombuffer(mapping, np.uint8)
        if _madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), _MADV_POPULATE_WRITE) != 0:
            return False
        np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers], out=pages[skip:])
        return True
