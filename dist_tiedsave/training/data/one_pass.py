"""One pass of a loader over its data: counts what has been handed out, and what has been trained on."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable
from dataclasses import replace

import msgspec

from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data.call_site import stack_of_script
from dist_tiedsave.training.data.order import Order
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.data.trail import Trail


class Pass:
    """`activity` gives a number that changes with each optimizer step, and `gradients` a value for each backward."""

    def __init__(
        self, start: Place, order: Order, activity: Callable[[], int], gradients: Callable[[], Hashable]
    ) -> None:
        self.start, self._activity, self._gradients = start, activity, gradients
        self.is_resumed = start.is_inside_epoch
        # Where the script has asked for it, and how the epoch began.
        self.site = stack_of_script()
        self.state = RankState(opening={})
        self.trail = Trail(order.per_fetch)
        # Batches that the script has been given, and those of them that an optimizer step has followed.
        self.handed = self.trained = 0
        self.batches_per_step = start.state.get("batches_per_step", 0)
        self.is_at_end = self.is_exhausted = self.is_closed = self.has_had_backward = False
        # It is trained on behind a prefetcher, which may come to its end before the first step.
        self.is_read_ahead = False
        # The sampler and the loader after its last fetch, where a prefetcher may have moved them on by the next save.
        self.state_after_fetch = RankState()
        self._last_activity, self._gradients_at_start = activity(), gradients()
        # The activity at which the training last came to the end of another loader.
        self._other_ended_at: int | None = None
        # The activity at which a save was last due while it was open, and whether one became due only afterwards.
        self._due_at: int | None = None
        self._was_left_before_due = False
        # This rank's items before the first batch, and in each batch.
        self.first_position, self._per_batch = order.own_offset(start.record.offset), order.per_batch
        self._batch_size, self._shares, self._length = order.batch_size, order.shares, order.length
        # Where the sampler makes whole batches: the samples before each one.
        self.samples_before = array("q", [0]) if order.is_of_batches else None

    def note_steps(self) -> None:
        if self.is_closed:
            return
        if self._last_activity != (now := self._activity()):
            self.batches_per_step = max(self.batches_per_step, self.handed - self.trained)
            self._last_activity, self.trained = now, self.handed
        if self.handed and not (self.trained or self.has_had_backward):
            self.has_had_backward = self._gradients() not in (None, self._gradients_at_start)

    def note_batch(self, *, is_at_end: bool, oldest_needed: int) -> None:
        # An evaluation never trains, and must not keep a note of every batch.
        is_evaluation = not (self.trained or self.has_had_backward) and self.handed > max(self.batches_per_step, 1)
        done = min(self.handed if is_evaluation else self.trained, oldest_needed)
        self.trail.forget_before(self._position_after(done))
        self.handed += 1
        self.is_at_end = is_at_end

    def note_end_of_other(self) -> None:
        if not self.is_closed:
            self._other_ended_at = self._activity()

    def note_due(self) -> None:
        """A script may break off its loop because a save is due."""
        if not self.is_closed:
            self._due_at = self._activity()
        elif self._due_at != self._last_activity:
            self._was_left_before_due = True

    def close(self) -> None:
        """Later steps have nothing to do with this pass."""
        self.note_steps()
        self.is_closed = True

    def move_start(self, *, epochs: int, samples: int = 0, items: int = 0) -> None:
        """For a pass that turns out to be of a later epoch. `items` of this rank's belong to the earlier ones."""
        record = self.start.record
        self.start = self.start.with_record(
            epoch=record.epoch + epochs, samples=record.samples + samples, offset=record.offset - items * self._shares
        )
        self.first_position -= items

    @property
    def is_over(self) -> bool:
        """Whether the script's loop has come to its end, and was not broken off.

        zip() asks only one of its loaders for a batch too many, and then drops them all.
        """
        if self.is_exhausted or not self.is_closed:
            return self.is_exhausted
        if self._other_ended_at == self._last_activity:
            return True
        record = self.record()
        is_cut_short = self._was_left_before_due or record.offset == self.start.state.get("cut_at")
        return self.is_trained_on and (record.is_at_end or is_cut_short)

    @property
    def is_trained_on(self) -> bool:
        self.note_steps()
        return self.trained > 0

    @property
    def has_untrained_batches(self) -> bool:
        self.note_steps()
        return not self.is_closed and self.handed > self.trained

    def place_after(self, batches: int) -> Place:
        record, position = self._record_after(batches), self._position_after(batches)
        state: RankState = {**self.state, **self.trail.state_at(position), "batches_per_step": self.batches_per_step}
        state["opening"] = self.state["opening"].copy() | self.trail.witnesses(position)
        if "cut_at" in self.start.state:
            state["cut_at"] = self.start.state["cut_at"]
        if not record.offset and self.handed:
            state["has_begun"] = True
        return replace(self.start, record=record, state=state, is_derived=False)

    def record(self) -> DataRecord:
        return self._record_after(self.done())

    def _record_after(self, batches: int) -> DataRecord:
        start = self.start.record
        is_training = self.is_trained_on or self.is_read_ahead or (self.has_had_backward and self.is_exhausted)
        if is_training and not start.is_trained_on and not self.is_resumed:
            start = msgspec.structs.replace(start, epoch=0, samples=0)  # the passes so far were no training
        offset = start.offset + batches * self._batch_size
        is_at_end = self.is_at_end and batches == self.handed
        # An endless sampler may have a nominal length.
        if self._length is not None and self._length <= offset and self.trail.drawn <= self._length + self._batch_size:
            offset, is_at_end = max(self._length, start.offset), True
        return msgspec.structs.replace(
            start,
            offset=offset,
            samples=start.samples + self._samples_in(offset) - self._samples_in(start.offset),
            is_at_end=is_at_end,
            is_trained_on=start.is_trained_on or is_training,
        )

    def done(self, *, counts_handed: bool = False) -> int:
        """Gradients are not saved, so batches that no step has followed do not count, unless it `counts_handed`."""
        self.note_steps()
        return self.handed if counts_handed or self.is_exhausted else self.trained

    def _position_after(self, batches: int) -> int:
        return self.first_position + batches * self._per_batch

    def _samples_in(self, offset: int) -> int:
        before = self.samples_before
        if before is None or len(before) == 1:
            return offset
        return before[min(offset // self._shares, len(before) - 1)] * self._shares
