"""Moves the pieces of a plan into its files.

Each rank does two jobs at once. It *supplies* its pieces, by sending them to the file's owner or
writing them itself, and it *collects* the files that it owns. All suppliers go through the windows
in one order, so the earliest unfinished window can always finish, and nothing deadlocks.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import torch

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.plan import Entry, File, Plan
from dist_tiedsave.core.routes import Routes, Suppliers, Window, windows
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec, Values, whole
from dist_tiedsave.core.views import chunks, memory, select
from dist_tiedsave.transfer.host import Buffer, Copier, as_bytes, cuda_device, read_ahead
from dist_tiedsave.transfer.team import Team

_IN_FLIGHT = 2
_TAGS = 1024

# An entry, some of its elements, and their bytes.
Part = tuple[Entry, Span, torch.Tensor]


class Sink(Protocol):
    def write(self, parts: Iterable[tuple[Entry, int, memoryview]]) -> None: ...


@dataclass
class _Arrival:
    """A window whose messages are on their way."""

    window: Window
    parts: list[Part] = field(default_factory=list)
    waits: list[Callable[[], None]] = field(default_factory=list)


class _OpenFile(ExitStack):
    """Keeps one file open, and closes it when the next is asked for."""

    def __init__(self, open_file: Callable[[File], AbstractContextManager[Sink]]) -> None:
        super().__init__()
        self._open_file = open_file
        self._current: tuple[File, Sink] | None = None

    def sink(self, file: File) -> Sink:
        if self._current is None or self._current[0] is not file:
            self.close()
            self._current = (file, self.enter_context(self._open_file(file)))
        return self._current[1]


class Gather:
    def __init__(
        self,
        team: Team,
        plan: Plan,
        routes: Routes,
        open_file: Callable[[File], AbstractContextManager[Sink]],
        progress: Callable[[int], object],
    ) -> None:
        self._team, self._routes, self._open_file, self._progress = team, routes, open_file, progress
        self._suppliers = Suppliers(plan, routes)
        self._device = cuda_device(plan.sources())
        self._files: dict[int, list[File]] = {}
        for file, owner in zip(plan.files, routes.owners, strict=True):
            self._files.setdefault(owner, []).append(file)

    def run(self) -> None:
        """Collective."""
        if self._team.size == 1:
            self._collect()
        else:
            self._team.together(self._supply, self._collect)

    def _windows(self, owner: int) -> Iterator[tuple[int, int, Window]]:
        every = itertools.chain.from_iterable(map(windows, self._files.get(owner, ())))
        return ((owner, number % _TAGS, window) for number, window in enumerate(every))

    def _writes_itself(self, rank: int, owner: int, window: Window, tensor: TensorSpec) -> bool:
        # A block of columns would take a system call for each row, so the owner puts those together.
        return self._routes.writes_beside(rank, owner) and window.conversion is None and not tensor.strided

    def _own_cuts(self, window: Window) -> Iterator[tuple[Entry, Span, Piece, int]]:
        for entry, low, high in window.slices:
            if self._suppliers.is_me(entry.tensor, self._team.rank):
                for piece in entry.tensor.pieces:
                    for span, before in piece.span.clip(low, high):
                        yield entry, span, piece, before

    def _supply(self) -> None:
        team, copier, spare = self._team, Copier(), Buffer(self._device)
        buffers = itertools.cycle([Buffer(self._device) for _ in range(_IN_FLIGHT)])
        sending: deque[Callable[[], None]] = deque()
        turns = itertools.zip_longest(*map(self._windows, self._files))
        with ExitStack() as stack:
            files = {owner: stack.enter_context(_OpenFile(self._open_file)) for owner in self._files}
            for owner, tag, window in filter(None, itertools.chain.from_iterable(turns)):
                spare.clear()
                written: list[Part] = []
                sent = []
                for entry, span, piece, before in self._own_cuts(window):
                    dtype = entry.tensor.dtype
                    if self._writes_itself(team.rank, owner, window, entry.tensor):
                        written.append((entry, span, as_bytes(copier, piece, before, span.size, dtype, spare)))
                    elif owner != team.rank:
                        sent.append((piece, before, span.size, dtype))
                if sent:
                    if len(sending) == _IN_FLIGHT:
                        sending.popleft()()
                    sending.append(team.send(_message(copier, sent, next(buffers)), owner, tag))
                if written:
                    copier.finish()
                    files[owner].sink(window.file).write(_addressed(written))
                if sent or written:
                    team.tick()
                if owner != team.rank or self._routes.writes_beside(owner, owner):
                    self._progress(window.progress)
            for wait in sending:
                wait()

    def _collect(self) -> None:
        team, copier, spare, scratch = self._team, Copier(), Buffer(self._device), Buffer(None)
        shared = self._routes.writes_beside(team.rank, team.rank)
        inputs: Values = {}
        with _OpenFile(self._open_file) as file:
            for arrival in self._arrivals():
                window, parts = arrival.window, arrival.parts
                spare.clear()
                for entry, span, piece, before in self._own_cuts(window):
                    if not self._writes_itself(team.rank, team.rank, window, entry.tensor):
                        parts.append(
                            (entry, span, as_bytes(copier, piece, before, span.size, entry.tensor.dtype, spare))
                        )
                copier.finish()
                for wait in arrival.waits:
                    wait()
                if window.conversion:
                    _place_inputs(window, parts, inputs)
                    if window.outputs:
                        _write_outputs(window, inputs, file.sink(window.file), copier, spare)
                        inputs = {}
                elif parts or not shared:
                    file.sink(window.file).write(_addressed(_in_order(window, parts, scratch)))
                if parts:
                    team.tick()
                if not shared:
                    self._progress(window.progress)

    def _arrivals(self) -> Iterator[_Arrival]:
        """The windows that this rank owns. The next one is being received while the caller writes this one."""
        buffers = itertools.cycle([Buffer(None) for _ in range(_IN_FLIGHT)])
        posted: deque[_Arrival] = deque()
        for _, tag, window in self._windows(self._team.rank):
            if self._team.size == 1:  # as in consolidate, whose pieces lie in mapped files
                for _, span, piece, before in self._own_cuts(window):
                    read_ahead(piece, before, span.size)
            posted.append(self._post(window, tag, next(buffers)))
            if len(posted) == _IN_FLIGHT:
                yield posted.popleft()
        yield from posted

    def _post(self, window: Window, tag: int, buffer: Buffer) -> _Arrival:
        me = self._team.rank
        expected: dict[int, list[tuple[Entry, Span]]] = {}
        for entry, low, high in window.slices:
            tensor, sharding = entry.tensor, entry.tensor.sharding
            for part in sharding.parts_within(low, high) if sharding else (0,):
                rank = self._suppliers.of(tensor, part)
                if rank != me and not self._writes_itself(rank, me, window, tensor):
                    for held in sharding.spans(part) if sharding else (Span(0, tensor.numel),):
                        for span, _ in held.clip(low, high):
                            expected.setdefault(rank, []).append((entry, span))
        arrival = _Arrival(window)
        buffer.clear()
        for rank, cuts in expected.items():
            sizes = [span.size * entry.tensor.dtype.itemsize for entry, span in cuts]
            message = buffer.take(sum(sizes))
            arrival.waits.append(self._team.receive(message, rank, tag))
            arrival.parts += [(*cut, data) for cut, data in zip(cuts, message.split(sizes), strict=True)]
        return arrival


def _message(copier: Copier, cuts: list[tuple[Piece, int, int, torch.dtype]], buffer: Buffer) -> torch.Tensor:
    buffer.clear()
    if len(cuts) == 1:
        message = as_bytes(copier, *cuts[0], buffer)
    else:
        for piece, before, count, dtype in cuts:
            copier.to_host(copier.data(piece), before, buffer.take(count * dtype.itemsize).view(dtype))
        message = buffer.taken()
    copier.finish()
    return message


def _addressed(parts: Iterable[Part]) -> Iterator[tuple[Entry, int, memoryview]]:
    return ((entry, span.start * entry.tensor.dtype.itemsize, memory(data)) for entry, span, data in parts)


def _place(part: Part, target: torch.Tensor, first: int) -> None:
    """Copies a part into `target`, the bytes of its tensor from element `first` on."""
    entry, span, data = part
    size = entry.tensor.dtype.itemsize
    in_bytes = Span(span.start * size, span.length * size, span.runs, span.stride * size)
    select(target, in_bytes, first * size).copy_(data.view(span.runs, -1))


def _in_order(window: Window, parts: list[Part], scratch: Buffer) -> Iterator[Part]:
    """The parts as single runs in the order of the file."""
    by_entry: dict[Entry, list[Part]] = {}
    for part in parts:
        by_entry.setdefault(part[0], []).append(part)
    scratch.clear()
    for entry, low, high in window.slices:
        found = by_entry.get(entry, [])
        if all(span.runs == 1 for _, span, _ in found):
            yield from sorted(found, key=lambda part: part[1].start)
        else:
            target = scratch.take((high - low) * entry.tensor.dtype.itemsize)
            for part in found:
                _place(part, target, low)
            yield entry, Span(low, high - low), target


def _place_inputs(window: Window, parts: list[Part], inputs: Values) -> None:
    assert window.conversion
    if not inputs:
        for tensor in window.conversion.inputs.values():
            inputs[tensor.name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for part in parts:
        _place(part, inputs[part[0].tensor.name].view(-1).view(torch.uint8), 0)


def _write_outputs(window: Window, inputs: Values, sink: Sink, copier: Copier, spare: Buffer) -> None:
    assert window.conversion
    outputs = window.conversion.run(inputs)
    for entry in window.outputs:
        planned, made = entry.tensor, whole(entry.tensor.name, outputs[entry.tensor.name_in_conversion].detach())
        if made.shape != planned.shape:
            raise UnsupportedError(f"Converting {planned.name} gave shape {made.shape}, not {planned.shape}.")
        for low, high in chunks(planned):
            spare.clear()
            data = as_bytes(copier, made.pieces[0], low, high - low, planned.dtype, spare)
            copier.finish()
            sink.write(_addressed([(entry, Span(low, high - low), data)]))
