"""Streams tensors into a safetensors file. The library's own writer can neither stream nor fsync."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.checksums import advanced, crc32
from dist_tiedsave.storage.disk import if_supported

if TYPE_CHECKING:
    from dist_tiedsave.core.plan import Entry

_MAX_BUFFERS = 512  # per system call; IOV_MAX is 1024
_CHUNKS_IN_CACHE = 4


def create(path: Path, header: bytes, nbytes: int) -> None:
    """Makes a file at its full size, for several ranks to fill. A full disk shows here, before any work."""
    with open(path, "xb") as file:
        file.write(header)
        file.flush()
        with if_supported():
            os.posix_fallocate(file.fileno(), 0, len(header) + nbytes)


class Writer:
    """One open file. `sums` collects this writer's share of each entry's checksum.

    With `created`, the file is there and others write to it too. Otherwise it is made here, and written
    strictly front to back if the caller gives its bytes in order, as bucket mounts require.
    `flushing` goes around the last flush and the close, in which such a mount uploads the whole file.
    """

    def __init__(
        self,
        path: Path,
        header: bytes,
        sums: dict[Entry, int],
        *,
        created: bool,
        flushing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._path, self._start, self._sums, self._flushing = path, len(header), sums, flushing
        self._recent: deque[tuple[int, int]] = deque()
        self._descriptor = os.open(path, os.O_WRONLY | (0 if created else os.O_CREAT | os.O_EXCL), 0o666)
        self._header = None if created else header

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._flushing():
            try:
                if kind is None:
                    self.write(())
                    os.fsync(self._descriptor)
            finally:
                os.close(self._descriptor)

    def write(self, parts: Iterable[tuple[Entry, int, memoryview]]) -> None:
        """Writes each part at a byte offset within its entry. Neighbours go in one system call."""
        if self._header is not None:
            self._flush([memoryview(self._header)], 0)
            self._header = None
        batch: list[memoryview] = []
        start = end = 0
        for entry, offset, data in parts:
            share = advanced(crc32(data), entry.tensor.nbytes - offset - len(data))
            self._sums[entry] = self._sums.get(entry, 0) ^ share
            position = self._start + entry.offset + offset
            if position != end or len(batch) == _MAX_BUFFERS or end - start >= CHUNK:
                self._flush(batch, start)
                batch, start = [], position
            batch.append(data)
            end = position + len(data)
        self._flush(batch, start)

    def _flush(self, batch: list[memoryview], start: int) -> None:
        position = start
        while batch:
            try:
                written = os.pwritev(self._descriptor, batch, position)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from None
            position += written
            while batch and written >= len(batch[0]):
                written -= len(batch.pop(0))
            if written:
                batch[0] = batch[0][written:]
        if position - start >= CHUNK // 16:
            self._write_back(start, position - start)

    def _write_back(self, start: int, length: int) -> None:
        """The first advice on a range starts its write-back. The second, a little later, frees its pages."""
        if not hasattr(os, "posix_fadvise"):
            return
        self._recent.append((start, length))
        with if_supported():
            os.posix_fadvise(self._descriptor, start, length, os.POSIX_FADV_DONTNEED)
            if len(self._recent) > _CHUNKS_IN_CACHE:
                os.posix_fadvise(self._descriptor, *self._recent.popleft(), os.POSIX_FADV_DONTNEED)
