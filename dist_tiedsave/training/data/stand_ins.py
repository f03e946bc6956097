"""What a followed loader works with in place of its sampler, and hands out in place of its iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from dist_tiedsave.training.data.one_pass import Pass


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


class Batches:
    """What iter(loader) returns. The first batch is fetched inside `beginning`."""

    def __init__(
        self,
        loader: Any,
        one: Pass,
        batches: Any,
        beginning: Callable[[], Any],
        *,
        on_batch: Callable[[Pass], None],
        on_end: Callable[[Pass], None],
    ) -> None:
        self._loader = loader  # `iter(DataLoader(...))` has no other reference to it
        self._pass, self._batches, self._beginning = one, batches, beginning
        self._on_batch, self._on_end = on_batch, on_end

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        one, beginning, self._beginning = self._pass, self._beginning, nullcontext
        one.note_steps()
        with beginning():
            batch = next(self._batches, self)
        if batch is self:
            self._on_end(one)
            raise StopIteration
        self._on_batch(one)
        return batch

    def __del__(self) -> None:
        self._pass.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class SizedBatches(Batches):
    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True
