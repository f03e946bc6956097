"""What a followed loader works with in place of its sampler, and hands out in place of its iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.verdict import NoVerdict, Verdict


class SamplerStandIn:
    """A sampler whose items come from `items`."""

    def __init__(self, sampler: Any, items: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler, self._items = sampler, items

    def __iter__(self) -> Iterator[Any]:
        return self._items(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


@dataclass
class Begun:
    """A pass whose iterator has been made."""

    one: Pass
    batches: Iterator[Any]
    # The loader's own iterator, whose length and attributes a script may ask for.
    source: Any = None
    # The first batch is fetched inside this.
    around_fetch: Callable[[], AbstractContextManager[object]] = nullcontext
    has_fetched: bool = False


class Tracker(Protocol):
    # Changes with each resume.
    generation: int
    verdict: Verdict | NoVerdict

    def begin_pass(self, begin: Callable[[], Iterator[Any]]) -> Begun: ...

    def before_fetch(self, one: Pass) -> None: ...

    def note_batch(self, one: Pass, batch: Any) -> None: ...

    def note_end(self, one: Pass) -> None: ...


class Batches:
    """What iter(loader) returns. If a resume has come since then, it goes on from the saved place."""

    def __init__(self, loader: Any, tracker: Tracker, begin: Callable[[], Iterator[Any]], begun: Begun) -> None:
        self._loader = loader  # `iter(DataLoader(...))` has no other reference to it
        self._tracker, self._generation, self._begin, self._begun = tracker, tracker.generation, begin, begun
        self.before_first: Callable[[Batches, Pass], None] | None = None

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._generation != self._tracker.generation:
            self._begun.one.close()
            self._generation, self._begun = self._tracker.generation, self._tracker.begin_pass(self._begin)
        begun = self._begun
        if self.before_first and not begun.one.handed:
            self.before_first(self, begun.one)
        self._tracker.before_fetch(begun.one)
        batch = next(begun.batches, self) if begun.has_fetched else self._first_batch(begun)
        if batch is self:
            self._tracker.note_end(begun.one)
            raise StopIteration
        self._tracker.note_batch(begun.one, batch)
        return batch

    def _first_batch(self, begun: Begun) -> Any:
        begun.has_fetched, verdict = True, self._tracker.verdict
        with verdict.seeking(), begun.around_fetch():
            batch = next(begun.batches, self)
        verdict.settle()
        return batch

    def __del__(self) -> None:
        self._begun.one.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._begun.source, name)


class SizedBatches(Batches):
    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True
