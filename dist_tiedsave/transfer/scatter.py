"""Moves stored bytes into live pieces. A rank that cannot see the folder asks rank 0 for the ranges it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch

from dist_tiedsave.core import views
from dist_tiedsave.core.conversions import range_of
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import CHUNK, Stored
from dist_tiedsave.core.tensors import Conversion, Converted, Source, TensorSpec, torch_dtype, whole
from dist_tiedsave.core.views import memory, raw_bytes, select
from dist_tiedsave.transfer.cpu_memory import Buffer, Copier, batches, cuda_device
from dist_tiedsave.transfer.team import Team
from dist_tiedsave.transfer.threads import read_threads, shared_among_threads

ReadInto = Callable[[str, int, memoryview], None]
OpenReader = Callable[[], AbstractContextManager[ReadInto]]


@dataclass(frozen=True)
class Read:
    """At most one chunk of a file. `put` takes the bytes, unless they can be read straight `into` their place."""

    file: str
    offset: int
    nbytes: int
    put: Callable[[torch.Tensor, Copier], object]
    into: torch.Tensor | None = None

    def padded_size(self) -> int:
        return _padded(self.nbytes)


class Fetcher:
    """Does reads from the folder, or with no `open_reader` through the rank that has it."""

    def __init__(self, team: Team, open_reader: OpenReader | None, server: int = 0) -> None:
        self._team, self._open_reader, self._server = team, open_reader, server

    def run(self, reads: Iterable[Read], device: int | None = None, threads: int | None = None) -> None:
        """With one thread, the reads are done in order."""
        if self._open_reader is None:
            self._ask(reads, device)
            return
        own_reads, open_reader = shared_among_threads(reads), self._open_reader

        def work() -> None:
            buffer, copier = Buffer(device), Copier()
            with open_reader() as read_into:
                for read in own_reads():
                    buffer.clear()
                    data = buffer.take(read.nbytes) if read.into is None else read.into
                    read_into(read.file, read.offset, memory(data))
                    if read.into is None:
                        read.put(data, copier)
                        copier.finish()
                    self._team.tick()

        self._team.together(*[work] * (threads or read_threads()))

    def _ask(self, reads: Iterable[Read], device: int | None) -> None:
        buffer, copier = Buffer(device), Copier()
        for batch in batches(reads, Read.padded_size):
            buffer.clear()
            parts = [buffer.take(read.padded_size())[: read.nbytes] for read in batch]
            self._team.send_object([(read.file, read.offset, read.nbytes) for read in batch], self._server)
            self._team.receive(buffer.taken(), self._server)()
            for read, data in zip(batch, parts, strict=True):
                read.put(data, copier)
            copier.finish()


@contextmanager
def asking(team: Team, server: int) -> Iterator[Fetcher]:
    """A Fetcher whose reads go to the rank `server`, which must be in `serve`."""
    yield Fetcher(team, None, server)
    team.send_object(None, server)


def serve(team: Team, clients: Sequence[int], open_reader: OpenReader) -> None:
    """Answers the clients in turn, until each has said that it is done."""
    waiting, buffer = list(clients), Buffer(None)
    with open_reader() as read_into:
        while waiting:
            for rank in list(waiting):
                ranges = team.receive_object(rank)
                if ranges is None:
                    waiting.remove(rank)
                    continue
                buffer.clear()
                for file, offset, nbytes in ranges:
                    read_into(file, offset, memory(buffer.take(_padded(nbytes))[:nbytes]))
                team.send(buffer.taken(), rank)()


def fill(fetcher: Fetcher, pairs: Sequence[tuple[Source, TensorSpec]]) -> None:
    """Fills this rank's pieces of each tensor from its source."""
    pairs = [direct for source, tensor in pairs for direct in _without_conversion(source, tensor)]
    stored = [(source, tensor) for source, tensor in pairs if isinstance(source, Stored)]
    stored.sort(key=lambda pair: pair[0].place_in_files)
    device = cuda_device(tensor for _, tensor in pairs)
    fetcher.run((read for source, tensor in stored for read in _reads(source, tensor)), device)

    converted: dict[Conversion[Stored], list[tuple[str, TensorSpec]]] = {}
    for source, tensor in pairs:
        if isinstance(source, Converted) and tensor.pieces:
            converted.setdefault(source.conversion, []).append((source.name, tensor))
    for conversion, targets in converted.items():
        inputs = {
            name: torch.empty(source.shape, dtype=torch_dtype(source.dtype), device="cpu")
            for name, source in conversion.inputs.items()
        }
        fetcher.run(
            read for name, data in inputs.items() for read in _reads(conversion.inputs[name], whole(name, data))
        )
        outputs, copier = conversion.run(inputs), Copier()
        for name, tensor in targets:
            values = outputs.pop(name) if sum(other == name for other, _ in targets) == 1 else outputs[name]
            for piece, own in views.for_pieces(tensor, values):
                copier.from_cpu(piece.data, 0, own)
            copier.finish()


def _without_conversion(source: Source, tensor: TensorSpec) -> list[tuple[Source, TensorSpec]]:
    """Stored tensors that are only laid end to end go straight to their ranges, so that no rank reads them all."""
    if not isinstance(source, Converted) or not source.ranges:
        return [(source, tensor)]
    ranges = [(s, range_of(tensor, first, replace(tensor, shape=s.shape))) for s, first in source.ranges]
    are_views = all(isinstance(piece.source, torch.Tensor) for _, part in ranges for piece in part.pieces)
    return list(ranges) if are_views else [(source, tensor)]


def whole_on_every_rank(team: Team, tensor: TensorSpec) -> torch.Tensor:
    """A CPU copy of all of a live tensor. Collective if it is sharded."""
    if not tensor.is_in_parts:
        return views.read(tensor, 0, tensor.numel).view(tensor.shape)
    team.agree({"the tensor that a module is given whole": f"{tensor.name} {tensor.shape}"})
    values = torch.empty(tensor.numel, dtype=tensor.dtype, device="cpu")
    for low, high in views.chunks(tensor):
        holds_some = any(piece.span.start < high and piece.span.stop > low for piece in tensor.pieces)
        own = views.read(tensor, low, high).view(torch.uint8) if holds_some else None
        values[low:high] = team.decide(own, _overlay).view(tensor.dtype)
    return values.view(tensor.shape)


def _overlay(copies: list[torch.Tensor | None]) -> torch.Tensor:
    """Each rank's copy is zero where that rank holds nothing, and replicas are equal."""
    return functools.reduce(torch.bitwise_or, [copy for copy in copies if copy is not None])


def _reads(source: Stored, tensor: TensorSpec) -> Iterator[Read]:
    dtype = torch_dtype(source.dtype)
    # The source has fewer elements only where the tensor has gained rows since. Those stay as they are.
    step, end = CHUNK // dtype.itemsize, source.nbytes // dtype.itemsize
    for piece in tensor.pieces:
        data = piece.data
        for low in range(piece.span.start, min(piece.span.stop, end), step):
            for run in source.runs(low, min(low + step, piece.span.stop, end)):
                for span, before in piece.span.clip(run.low, run.high):
                    yield Read(
                        run.file,
                        run.offset + (span.start - run.low) * dtype.itemsize,
                        (span.stop - span.start) * dtype.itemsize,
                        functools.partial(_put, data, before, span, dtype),
                        raw_bytes(data, before, span.size, dtype) if span.runs == 1 else None,
                    )


def _put(data: torch.Tensor, before: int, span: Span, dtype: torch.dtype, raw: torch.Tensor, copier: Copier) -> None:
    copier.from_cpu(data, before, select(raw.view(dtype), span, span.start).reshape(-1))


def _padded(nbytes: int) -> int:
    """Keeps the next part of a message aligned for any dtype."""
    return -(-nbytes // 8) * 8
