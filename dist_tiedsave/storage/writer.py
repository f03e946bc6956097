"""Streams tensors into a safetensors file. The library's own writer can neither stream nor fsync."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import advanced, crc32
from dist_tiedsave.storage.stores.file_system import FileOutput
from dist_tiedsave.storage.stores.mapped_output import STEP, MappedOutput
from dist_tiedsave.storage.stores.mounts import is_in_memory
from dist_tiedsave.storage.stores.protocol import Output

if TYPE_CHECKING:
    from dist_tiedsave.core.plan import Entry

    Part = tuple[Entry, int, memoryview]

_MAX_BUFFERS = 512  # per system call; IOV_MAX is 1024


class Writer:
    """One open file. `sums` collects this writer's share of each entry's checksum.

    If it is `shared`, the file is there and others write to it too. Otherwise it is made here, and written
    strictly front to back if the caller gives its bytes in order, as bucket mounts require.
    `flushing` goes around the last flush and the close, in which such a mount uploads the whole file.
    If `before_finish` raises, the file is abandoned. `watch` sees each part while it is in the processor's cache.
    """

    def __init__(
        self,
        path: Path,
        header: bytes,
        sums: dict[Entry, int],
        *,
        size: int,
        shared: bool,
        flushing: Callable[[], AbstractContextManager[None]] = nullcontext,
        before_finish: Callable[[], None] = lambda: None,
        watch: Callable[[Entry, memoryview], None] | None = None,
    ) -> None:
        self._start, self._sums, self._flushing = len(header), sums, flushing
        self._before_finish, self._watch = before_finish, watch
        is_mapped = shared and is_in_memory(path)
        self._output: Output
        if is_mapped:
            self._output = MappedOutput(path)
        elif shared:
            self._output = FileOutput(disk.real_path(path), os.O_WRONLY)
        else:
            self._output = disk.create(path, size)
        self._step = STEP if is_mapped else CHUNK
        self._header = None if shared else header

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._flushing():
            try:
                if kind is None:
                    self.write(())
                    self._before_finish()
                    self._output.finish(sync=True)
            finally:
                self._output.close()

    def write(self, parts: Iterable[Part]) -> None:
        """Writes each part at a byte offset within its entry. Neighbours go in one system call."""
        if self._header is not None:
            self._send([memoryview(self._header)], 0)
            self._header = None
        batch: list[memoryview] = []
        start = end = 0
        for entry, offset, data in self._in_steps(parts):
            position = self._start + entry.offset + offset
            if position != end or len(batch) == _MAX_BUFFERS or end - start >= self._step:
                self._send(batch, start)
                batch, start = [], position
            share = advanced(crc32(data), entry.tensor.nbytes - offset - len(data))
            self._sums[entry] = self._sums.get(entry, 0) ^ share
            if self._watch:
                self._watch(entry, data)
            batch.append(data)
            end = position + len(data)
        self._send(batch, start)

    def _in_steps(self, parts: Iterable[Part]) -> Iterator[Part]:
        for entry, offset, data in parts:
            for at in range(0, len(data), self._step):
                yield entry, offset + at, data[at : at + self._step]

    def _send(self, batch: list[memoryview], start: int) -> None:
        if batch:
            self._output.write(batch, start)
