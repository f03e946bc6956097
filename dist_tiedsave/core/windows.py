"""Cuts a file into windows of one chunk. Where a window lies is arithmetic, so a rank visits only its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dist_tiedsave.core.plan import Entry, File, lay_out
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import Conversion, TensorSpec


@dataclass(frozen=True)
class Window:
    """At most one chunk of a file, or of the inputs of a conversion: each rank sends one message for it."""

    file: File
    # Entries, each with a range of its elements.
    slices: list[tuple[Entry, int, int]]
    conversion: Conversion[TensorSpec] | None = None
    # On a conversion's last window, the entries of the file that can now be made.
    outputs: tuple[Entry, ...] = ()

    @property
    def progress(self) -> int:
        if self.conversion:
            return sum(entry.tensor.nbytes for entry in self.outputs)
        return sum((high - low) * entry.tensor.dtype.itemsize for entry, low, high in self.slices)


@dataclass(frozen=True)
class Stretch:
    """Entries that lie end to end: some of a file's, or the inputs of the conversion that makes `outputs`.

    The widest elements come first, so no window ends inside an element.
    """

    entries: Sequence[Entry]
    conversion: Conversion[TensorSpec] | None = None
    outputs: tuple[Entry, ...] = ()

    @property
    def count(self) -> int:
        """The number of its windows. There is always one, so that a file of no bytes is written too."""
        if not self.entries:
            return 1
        first, last = self.entries[0], self.entries[-1]
        return max(1, -(-(last.offset + last.tensor.nbytes - first.offset) // CHUNK))

    def cuts(self, entry: Entry, span: Span) -> Iterator[tuple[int, Span, int]]:
        """Cuts a span of an entry at the windows. Yields each window's number, and what `Span.clip` gives."""
        size, origin = entry.tensor.dtype.itemsize, entry.offset - self.entries[0].offset
        for number in range((origin + span.start * size) // CHUNK, (origin + span.stop * size - 1) // CHUNK + 1):
            low = (number * CHUNK - origin) // size
            for cut, before in span.clip(low, low + CHUNK // size):
                yield number, cut, before


def stretches(file: File) -> list[Stretch]:
    found = []
    for conversion, run in itertools.groupby(file.entries, key=lambda entry: entry.tensor.conversion):
        entries = tuple(run)
        found.append(
            Stretch(lay_out(conversion.inputs.values()), conversion, entries) if conversion else Stretch(entries)
        )
    return found or [Stretch(())]


def windows(file: File) -> Iterator[Window]:
    """Yields the windows of a file, from front to back."""
    for stretch in stretches(file):
        slices: list[list[tuple[Entry, int, int]]] = [[] for _ in range(stretch.count)]
        for entry in stretch.entries:
            for number, span, _ in stretch.cuts(entry, Span(0, entry.tensor.numel)):
                slices[number].append((entry, span.start, span.stop))
        yield from (Window(file, own, stretch.conversion) for own in slices[:-1])
        yield Window(file, slices[-1], stretch.conversion, stretch.outputs)
