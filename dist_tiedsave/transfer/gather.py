"""Moves the pieces of a plan into its files.

Each rank does three jobs at once. It *supplies* pieces by sending them to their file's owner, it *writes* those that it
may write itself, and it *collects* the files that it owns. All suppliers go through the windows in one order, so the
earliest unfinished window can always finish, and nothing deadlocks.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.plan import Entry, File, Plan
from dist_tiedsave.core.routes import Routes, Suppliers
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import TensorSpec, Values, whole
from dist_tiedsave.core.views import chunks, select
from dist_tiedsave.core.windows import Window, stretches, windows
from dist_tiedsave.transfer.cpu_memory import Buffer, Copier, as_bytes, cuda_device, read_ahead
from dist_tiedsave.transfer.cuts import (
    Cut,
    OpenFile,
    Part,
    Sink,
    Task,
    addressed,
    in_chunks,
    in_stretches,
    whole_file,
    writers,
)
from dist_tiedsave.transfer.team import Team

_IN_FLIGHT = 2
_TAGS = 1024


@dataclass
class _Supplies:
    """What one rank has to supply, but for the parts of its own files that it collects."""

    # By the number of the window among its owner's, and the owner.
    sent: dict[tuple[int, int], list[Cut]] = field(default_factory=dict)
    written: dict[File, list[Cut]] = field(default_factory=dict)


@dataclass
class _Incoming:
    """A window whose messages are on their way."""

    window: Window
    parts: list[Part] = field(default_factory=list)
    waits: list[Callable[[], None]] = field(default_factory=list)


class _OpenFile(ExitStack):
    """Keeps one file open, and closes it when the next is asked for."""

    def __init__(self, open_file: OpenFile) -> None:
        super().__init__()
        self._open_file = open_file
        self._current: tuple[File, Sink] | None = None

    def sink(self, file: File) -> Sink:
        if self._current is None or self._current[0] is not file:
            self.close()
            self._current = (file, self.enter_context(self._open_file(file)))
        return self._current[1]


class Gather:
    """One rank's part in writing the files of one plan."""

    def __init__(
        self,
        team: Team,
        plan: Plan,
        routes: Routes,
        open_file: OpenFile,
        progress: Callable[[int], object],
        threads: int,
    ) -> None:
        self._team, self._routes, self._open_file, self._progress = team, routes, open_file, progress
        self._suppliers = Suppliers(plan, routes)
        self._device = cuda_device(plan.sources())
        self._owners = dict(zip(plan.files, routes.owners, strict=True))
        self._stretches = {file: stretches(file) for file in plan.files}
        self._threads = threads
        self._to_join = set(filter(_needs_joining, plan.files))
        # A rank that is alone has nothing to wait for, and gives its threads a file each where they cannot share one.
        self._side_by_side: list[File] = []
        if team.size == 1 and threads > 1 and not routes.disks:
            self._side_by_side = [file for file in plan.files if file not in self._to_join]
        # An owner's windows are numbered through all of its files.
        self._first_window: dict[File, int] = {}
        counts: Counter[int] = Counter()
        for file, owner in self._owners.items():
            self._first_window[file] = counts[owner]
            counts[owner] += sum(stretch.count for stretch in self._stretches[file])

    def run(self, own_files: Sequence[File], more_bytes: int) -> None:
        """Also writes `own_files`, of which no other rank knows. Those of all ranks have `more_bytes`. Collective."""
        supplies = self._supplies()
        tasks = [*map(whole_file, own_files), *self._tasks(supplies)]
        report = self._reporter(len(supplies.sent) + sum(len(task.cuts) for task in tasks), more_bytes)
        self._team.connect(owner for _, owner in supplies.sent)
        jobs = writers(tasks, self._open_file, self._device, self._threads, report)
        if self._team.size > 1:
            jobs = [lambda: self._supply(supplies, report), self._collect, *jobs]
        else:
            jobs = [self._collect, *jobs]
        self._team.together(*jobs)

    def _tasks(self, supplies: _Supplies) -> list[Task]:
        # A file takes one write at a time, so the ranks begin with different ones.
        shared = deque(Task(*item) for item in supplies.written.items())
        shared.rotate(-self._team.rank)
        return [*map(whole_file, self._side_by_side), *(in_stretches(shared) if self._threads > 1 else shared)]

    def _writes_itself(self, rank: int, owner: int, tensor: TensorSpec, *, is_converted: bool) -> bool:
        # A block of columns would take a system call for each row, so the owner puts those together.
        return self._routes.writes_beside(rank, owner) and not is_converted and not tensor.strided

    def _supplies(self) -> _Supplies:
        me, supplies = self._team.rank, _Supplies()
        for file, owner in self._owners.items():
            first = self._first_window[file]
            for stretch in self._stretches[file]:
                for entry in stretch.entries:
                    tensor = entry.tensor
                    if not tensor.pieces or not self._suppliers.is_me(tensor, me):
                        continue
                    if self._writes_itself(me, owner, tensor, is_converted=stretch.conversion is not None):
                        supplies.written.setdefault(file, []).extend(in_chunks(entry))
                    elif owner != me:
                        for piece in tensor.pieces:
                            for number, span, before in stretch.cuts(entry, piece.span):
                                cut = Cut(entry, span, piece, before)
                                supplies.sent.setdefault((first + number, owner), []).append(cut)
                first += stretch.count
        return supplies

    def _supply(self, supplies: _Supplies, report: Callable[[int], None]) -> None:
        team, copier = self._team, Copier()
        buffers = itertools.cycle([Buffer(self._device) for _ in range(_IN_FLIGHT)])
        sending: deque[Callable[[], None]] = deque()
        for number, owner in sorted(supplies.sent):
            if len(sending) == _IN_FLIGHT:
                sending.popleft()()
            message = _message(copier, supplies.sent[number, owner], next(buffers))
            sending.append(team.send(message, owner, number % _TAGS))
            report(1)
        for wait in sending:
            wait()

    def _reporter(self, steps: int, more_bytes: int) -> Callable[[int], None]:
        """Turns this rank's `steps` into bytes of progress. `_collect` reports the files that it writes alone."""
        me, done, lock = self._team.rank, 0, threading.Lock()
        shares_own = self._routes.writes_beside(me, me)
        files = [file for file, owner in self._owners.items() if owner != me or shares_own]
        total = more_bytes + sum(file.nbytes for file in (*files, *self._side_by_side))

        def report(count: int) -> None:
            nonlocal done
            self._team.tick()
            with lock:
                self._progress(total * (done + count) // steps - total * done // steps)
                done += count

        if not steps:
            self._progress(total)
        return report

    def _own_cuts(self, window: Window) -> Iterator[Cut]:
        for entry, low, high in window.slices:
            if self._suppliers.is_me(entry.tensor, self._team.rank):
                for piece in entry.tensor.pieces:
                    for span, before in piece.span.clip(low, high):
                        yield Cut(entry, span, piece, before)

    def _windows_to_collect(self) -> Iterator[tuple[int, Window]]:
        """The windows of this rank's files, each with its tag. A file that all ranks write in place has none."""
        team = self._team
        all_write = all(self._routes.writes_beside(rank, team.rank) for rank in range(team.size))
        for file in (file for file, owner in self._owners.items() if owner == team.rank):
            if not (all_write or file in self._side_by_side) or file in self._to_join:
                for number, window in enumerate(windows(file), self._first_window[file]):
                    yield number % _TAGS, window

    def _collect(self) -> None:
        team, copier, spare, scratch = self._team, Copier(), Buffer(self._device), Buffer(None)
        me = team.rank
        shared = self._routes.writes_beside(me, me)
        inputs: Values = {}
        with _OpenFile(self._open_file) as file:
            for incoming in self._incoming_windows():
                window, parts = incoming.window, incoming.parts
                spare.clear()
                for cut in self._own_cuts(window):
                    if not self._writes_itself(me, me, cut.entry.tensor, is_converted=window.conversion is not None):
                        parts.append(cut.as_part(copier, spare))
                copier.finish()
                for wait in incoming.waits:
                    wait()
                if window.conversion:
                    _place_inputs(window, parts, inputs)
                    if window.outputs:
                        _write_outputs(window, inputs, file.sink(window.file), copier, spare)
                        inputs = {}
                elif parts or not shared:
                    file.sink(window.file).write(addressed(_in_order(window, parts, scratch)))
                if parts:
                    team.tick()
                if not shared:
                    self._progress(window.progress)

    def _incoming_windows(self) -> Iterator[_Incoming]:
        """The windows that this rank owns. The next one is being received while the caller writes this one."""
        buffers = itertools.cycle([Buffer(None) for _ in range(_IN_FLIGHT)])
        posted: deque[_Incoming] = deque()
        for tag, window in self._windows_to_collect():
            if self._team.size == 1:  # as in consolidate, whose pieces lie in mapped files
                for _, span, piece, before in self._own_cuts(window):
                    read_ahead(piece, before, span.size)
            posted.append(self._post(window, tag, next(buffers)))
            if len(posted) == _IN_FLIGHT:
                yield posted.popleft()
        yield from posted

    def _post(self, window: Window, tag: int, buffer: Buffer) -> _Incoming:
        """Starts to receive what the other ranks have of a window."""
        me, is_converted = self._team.rank, window.conversion is not None
        expected: dict[int, list[tuple[Entry, Span]]] = {}
        for entry, low, high in window.slices:
            tensor, sharding = entry.tensor, entry.tensor.sharding
            parts = sharding.parts_within(low, high) if sharding else (0,)
            for part in parts:
                rank = self._suppliers.of(tensor, part)
                if rank == me or self._writes_itself(rank, me, tensor, is_converted=is_converted):
                    continue
                spans = sharding.spans(part) if sharding else (Span(0, tensor.numel),)
                for held in spans:
                    for span, _ in held.clip(low, high):
                        expected.setdefault(rank, []).append((entry, span))
        incoming = _Incoming(window)
        buffer.clear()
        for rank, cuts in expected.items():
            sizes = [span.size * entry.tensor.dtype.itemsize for entry, span in cuts]
            message = buffer.take(sum(sizes))
            incoming.waits.append(self._team.receive(message, rank, tag))
            incoming.parts += [(*cut, data) for cut, data in zip(cuts, message.split(sizes), strict=True)]
        return incoming


def _needs_joining(file: File) -> bool:
    return any(entry.tensor.conversion or entry.tensor.strided for entry in file.entries)


def _message(copier: Copier, cuts: list[Cut], buffer: Buffer) -> torch.Tensor:
    buffer.clear()
    if len(cuts) == 1:
        message = cuts[0].as_part(copier, buffer)[2]
    else:
        for entry, span, piece, before in cuts:
            dtype = entry.tensor.dtype
            copier.to_cpu(copier.data(piece), before, buffer.take(span.size * dtype.itemsize).view(dtype))
        message = buffer.taken()
    copier.finish()
    return message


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
            sink.write(addressed([(entry, Span(low, high - low), data)]))
