"""Does reads of bytes that are spread over the ranks, each of which has only its own share.

The ranks go in rounds. In each they tell one another what they want next, and then send and receive it. A rank that
wants no more goes on serving until none does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from dist_tiedsave.core.views import memory
from dist_tiedsave.transfer.cpu_memory import Buffer, Copier, batches
from dist_tiedsave.transfer.scatter import Fetcher, Read, ReadInto
from dist_tiedsave.transfer.team import Team

# A rank, and a file, an offset and a length that it has.
Held = tuple[int, str, int, int]
Locate = Callable[[str, int, int], Iterable[Held]]
# A file, an offset and a length.
Range = tuple[str, int, int]


class _Exchange(Fetcher):
    def __init__(self, team: Team, locate: Locate, read_own: ReadInto) -> None:
        super().__init__(team, None)
        self._locate, self._read_own = locate, read_own
        self._outgoing, self._incoming = Buffer(None), Buffer(None)

    def run(self, reads: Iterable[Read], device: int | None = None, threads: int | None = None) -> None:
        if threads != 1:
            # Ranks that need the same bytes start at different places, or they would all ask one rank at a time.
            reads = list(reads)
            start = len(reads) * self._team.rank // self._team.size
            reads = reads[start:] + reads[:start]
        buffer, copier = Buffer(device), Copier()
        for batch in batches(reads, Read.padded_size):
            buffer.clear()
            places = [_place(read, buffer) for read in batch]
            self._fill(batch, places)
            for read, data in zip(batch, places, strict=True):
                if read.into is None:
                    read.put(data, copier)
            copier.finish()

    def serve_the_rest(self) -> None:
        while self._round({}):
            pass

    def _fill(self, batch: Sequence[Read], places: Sequence[torch.Tensor]) -> None:
        wanted: dict[int, list[tuple[Range, torch.Tensor]]] = {}
        for read, place in zip(batch, places, strict=True):
            for rank, file, offset, nbytes in self._locate(read.file, read.offset, read.nbytes):
                part = place[offset - read.offset :][:nbytes]
                if rank == self._team.rank:
                    self._read_own(file, offset, memory(part))
                else:
                    wanted.setdefault(rank, []).append(((file, offset, nbytes), part))
        self._team.tick()
        if wanted:
            self._round(wanted)

    def _round(self, wanted: dict[int, list[tuple[Range, torch.Tensor]]]) -> bool:
        """Returns whether any rank wanted anything. Collective."""
        team = self._team
        own = {rank: [where for where, _ in parts] for rank, parts in wanted.items()}
        requests: list[dict[int, list[Range]]] = team.decide(own, list)
        # All receives are posted before any send is waited for, so no two ranks wait for each other.
        self._incoming.clear()
        messages = {rank: self._incoming.take(_total(ranges)) for rank, ranges in own.items()}
        waits = [team.receive(message, rank) for rank, message in messages.items()]
        for rank in (*range(team.rank + 1, team.size), *range(team.rank)):
            if ranges := requests[rank].get(team.rank):
                self._outgoing.clear()
                for file, offset, nbytes in ranges:
                    self._read_own(file, offset, memory(self._outgoing.take(nbytes)))
                team.send(self._outgoing.taken(), rank)()
        for wait in waits:
            wait()
        for rank, parts in wanted.items():
            for (_, part), data in zip(parts, messages[rank].split([len(part) for _, part in parts]), strict=True):
                part.copy_(data)
        return any(requests)


@contextmanager
def exchanging(team: Team, locate: Locate, read_own: ReadInto) -> Iterator[Fetcher]:
    """`locate` cuts a range into those that each rank has, and `read_own` reads one of this rank's. Collective."""
    team.connect(range(team.size))
    exchange = _Exchange(team, locate, read_own)
    yield exchange
    exchange.serve_the_rest()


def _place(read: Read, buffer: Buffer) -> torch.Tensor:
    return buffer.take(read.padded_size())[: read.nbytes] if read.into is None else read.into


def _total(ranges: Sequence[Range]) -> int:
    return sum(nbytes for _, _, nbytes in ranges)
