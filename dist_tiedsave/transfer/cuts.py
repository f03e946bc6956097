"""Some elements of a piece on their way to a file, and the threads in which a rank writes its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from dist_tiedsave.core.plan import Entry, File
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Piece
from dist_tiedsave.core.views import memory
from dist_tiedsave.transfer.cpu_memory import Buffer, Copier, as_bytes, batches
from dist_tiedsave.transfer.threads import shared_among_threads

# A file that takes writes at any place is dealt out to the threads in stretches of this size.
_STRETCH_BYTES = 32 * CHUNK

# An entry, some of its elements, and their bytes.
Part = tuple[Entry, Span, torch.Tensor]


class Sink(Protocol):
    def write(self, parts: Iterable[tuple[Entry, int, memoryview]]) -> None: ...


OpenFile = Callable[[File], AbstractContextManager[Sink]]


class Cut(NamedTuple):
    """Some elements of one of this rank's pieces, which has `before` others before them."""

    entry: Entry
    span: Span
    piece: Piece
    before: int

    @property
    def nbytes(self) -> int:
        return self.span.size * self.entry.tensor.dtype.itemsize

    def as_part(self, copier: Copier, spare: Buffer) -> Part:
        dtype = self.entry.tensor.dtype
        return self.entry, self.span, as_bytes(copier, self.piece, self.before, self.span.size, dtype, spare)


class Task(NamedTuple):
    """What one thread writes while it has a file open."""

    file: File
    cuts: Sequence[Cut]


def in_chunks(entry: Entry) -> Iterator[Cut]:
    """This rank's pieces, each of which is one run."""
    step = CHUNK // entry.tensor.dtype.itemsize
    for piece in entry.tensor.pieces:
        start, length = piece.span.start, piece.span.length
        for before in range(0, length, step):
            yield Cut(entry, Span(start + before, min(step, length - before)), piece, before)


def whole_file(file: File) -> Task:
    return Task(file, [cut for entry in file.entries for cut in in_chunks(entry)])


def in_stretches(tasks: Sequence[Task]) -> list[Task]:
    """A file takes one write at a time, so the files take turns."""
    of_files = [
        [Task(file, some) for some in batches(cuts, lambda cut: cut.nbytes, _STRETCH_BYTES)] for file, cuts in tasks
    ]
    return [task for turn in itertools.zip_longest(*of_files) for task in turn if task]


def addressed(parts: Iterable[Part]) -> Iterator[tuple[Entry, int, memoryview]]:
    return ((entry, span.start * entry.tensor.dtype.itemsize, memory(data)) for entry, span, data in parts)


def writers(
    tasks: Sequence[Task], open_file: OpenFile, device: int | None, threads: int, done: Callable[[int], object]
) -> list[Callable[[], None]]:
    """A function for each thread. `done` hears of the cuts that have been written, and may raise to stop them."""
    own_tasks = shared_among_threads(tasks)

    def write() -> None:
        copier, spare = Copier(), Buffer(device)
        for file, cuts in own_tasks():
            with open_file(file) as sink:
                for batch in batches(cuts, lambda cut: cut.nbytes):
                    spare.clear()
                    parts = [cut.as_part(copier, spare) for cut in batch]
                    copier.finish()
                    sink.write(addressed(parts))
                    done(len(batch))

    return [write] * min(threads, len(tasks))
