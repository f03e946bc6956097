"""One pass of a loader over its data: counts what has been trained on, and can begin in the middle."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec

from dist_tiedsave.core.log import logger
from dist_tiedsave.training.data import shuffle
from dist_tiedsave.training.data.order import Order, length_of
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.job_store import world

_OPENING = 16


class Pass:
    """`activity` gives a number that changes with each optimizer step."""

    def __init__(self, start: Place, order: Order, activity: Callable[[], int]) -> None:
        self.start, self._activity = start, activity
        self.is_resumed = start.record.offset > 0
        self.state = RankState(opening={}, batches_per_step=start.state.get("batches_per_step", 0))
        # Batches that the script has been given, and those of them that an optimizer step has followed.
        self.handed = self._trained = 0
        self.is_at_end = self.is_exhausted = self.is_closed = False
        self._last_activity = activity()
        # The activity at which the training last came to the end of another loader.
        self._other_ended_at: int | None = None
        self._batch_size, self._shares, self._length = order.batch_size, order.shares, order.length
        self._drawn = 0
        # Where the sampler makes whole batches: the samples before each one.
        self._samples_before = array("q", [0]) if order.is_of_batches else None

    def note_steps(self) -> None:
        if not self.is_closed and self._last_activity != (now := self._activity()):
            self.state["batches_per_step"] = max(self.state["batches_per_step"], self.handed - self._trained)
            self._last_activity, self._trained = now, self.handed

    def note_end_of_other(self) -> None:
        if not self.is_closed:
            self._other_ended_at = self._activity()

    def close(self) -> None:
        """Later steps have nothing to do with this pass."""
        self.note_steps()
        self.is_closed = True

    @property
    def is_over(self) -> bool:
        """Whether the script's loop has come to its end, and was not broken off.

        zip() asks only one of its loaders for a batch too many, and then drops them all.
        """
        if self.is_exhausted or not self.is_closed:
            return self.is_exhausted
        return self._other_ended_at == self._last_activity or (self.is_trained_on and self.place().record.is_at_end)

    @property
    def is_trained_on(self) -> bool:
        self.note_steps()
        return self._trained > 0

    @property
    def has_untrained_batches(self) -> bool:
        self.note_steps()
        return not self.is_closed and self.handed > self._trained

    def place(self) -> Place:
        """Gradients are not saved, so batches that no step has followed do not count."""
        start = self.start.record
        if self.is_trained_on and not start.is_trained_on and not self.is_resumed:
            start = msgspec.structs.replace(start, epoch=0, samples=0)  # the passes so far were no training
        batches = self._trained if self.is_trained_on and not self.is_exhausted else self.handed
        offset = start.offset + batches * self._batch_size
        is_at_end = self.is_at_end and batches == self.handed
        if self._length is not None and self._length <= offset and self._drawn <= self._length + self._batch_size:
            offset, is_at_end = max(self._length, start.offset), True
        record = msgspec.structs.replace(
            start,
            offset=offset,
            samples=start.samples + self._samples_in(offset) - self._samples_in(start.offset),
            is_at_end=is_at_end,
            is_trained_on=start.is_trained_on or self.is_trained_on,
        )
        state = self.state.copy()
        if batches != self.handed:
            state.pop("before_fetch", None)
        return Place(record, state)

    def _samples_in(self, offset: int) -> int:
        before = self._samples_before
        if before is None or len(before) == 1:
            return offset
        return before[min(offset // self._shares, len(before) - 1)] * self._shares

    def indices(self, order: Order) -> Iterator[Any]:
        """Stands in for the sampler's items.

        The loader goes on to skip whole batches, after its own padding, so that at the same batch size the last batch
        is the unbroken run's. Here only what is left over of a batch is dropped.
        """
        offset = self.start.record.offset
        before = order.own_offset(offset)
        with self._drawing(order):
            self.state["shuffle"] = shuffle.capture(order.sampler)
            items = self._noting(iter(order.sampler), order)
            done = list(itertools.islice(items, before))
        self._check_opening()
        yield from done[before % order.per_batch :]
        count = order.own_items_after(offset)
        if count is None:
            yield from items
        else:
            # This rank may have one item fewer than another. It makes that up as the sampler itself would.
            rest = list(items)
            yield from (rest + (done or rest)[:1])[:count]

    def _drawing(self, order: Order) -> AbstractContextManager[None]:
        if saved := self.start.state.get("shuffle"):
            return shuffle.replayed(saved, order.sampler, is_of_batches=order.is_of_batches)
        return rng.borrowed(rng.cpu_states()) if self.is_resumed else nullcontext()

    def _noting(self, items: Iterator[Any], order: Order) -> Iterator[Any]:
        stride, first = (order.shares, order.share) if order.is_strided else (1, 0)
        for item in items:
            if self._drawn < _OPENING:
                index = item[0] if isinstance(item, list) and item else item
                if isinstance(index, int):
                    self.state["opening"][first + self._drawn * stride] = int(index)
            self._drawn += 1
            if self._samples_before is not None:
                self._samples_before.append(self._samples_before[-1] + (length_of(item) or 1))
            yield item

    def _check_opening(self) -> None:
        saved, record = self.start.state.get("opening", {}), self.start.record
        differs = any(saved.get(position, index) != index for position, index in self.state["opening"].items())
        if differs and world()[0] == 0:
            logger.warning(
                "The sampler of the data loader %r has not drawn the order that epoch %d had. The first %d of its new "
                "order are left out, so in this epoch up to that many are repeated and as many are skipped. "
                "Let the sampler draw from a torch.Generator, or from a seed and the epoch.",
                record.name, record.epoch, record.offset,
            )  # fmt: skip

    def fetches(self, begin: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Stands in for the batches of a loader with no workers, which Accelerate fetches one ahead."""
        fetch = functools.partial(next, iter(begin()), _END)
        saved = self.start.state.get("before_fetch")
        with rng.borrowed(saved) if saved else nullcontext():
            batch = fetch()
        while batch is not _END:
            yield batch
            self.state["before_fetch"] = rng.cpu_states()
            batch = fetch()


_END = object()
