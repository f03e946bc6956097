"""Where the training stands when the script reads ahead of it, with a prefetcher of its own.

The script *takes* a batch when it calls next(), or, where a thread fetches, when it gets the batch from that thread.
At each step it has trained on all that it has taken but the last few, which are its *lead*. With a lead of 1:

    taken    1 2   3   end
    step         1   2     3
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from dist_tiedsave.training.data.call_site import Loop, running_loop
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.priming import MOST_AHEAD, Priming
from dist_tiedsave.training.data.threads import Relay

_MOST_IN_A_QUEUE = 1024


class Mark(NamedTuple):
    """A pass, and a number of its batches. `is_over` says that the script has left its loop after them."""

    one: Pass
    batches: int
    is_over: bool = False


class Lead:
    """Of one loader, over all its passes, since a prefetcher may read on into the next one.

    `activity` is a count that rises with each optimizer step. `saved` is the lead that the checkpoint has.
    """

    def __init__(self, activity: Callable[[], int], *, saved: int, batches_per_step: int) -> None:
        self.batches, self._saved = saved, saved
        self._activity, self._last_activity = activity, activity()
        self._home = self._fetching = threading.current_thread()
        self._relay: Relay[Mark] = Relay(self._home, self._deliver)
        self._priming: Priming | None = None
        self._is_settled = self._has_ended = False
        # The last takes, how many there have been, and how many of them were trained on.
        self._takes: deque[Mark] = deque(maxlen=4 * MOST_AHEAD)
        self._taken = self._trained = self._taken_at_step = 0
        self._mark: Mark | None = None
        self.batches_per_step, self._activity_per_step = max(batches_per_step, 1), 1
        # The script's loop in which it took the last batch of a pass.
        self._loop: Loop | None = None

    @property
    def is_threaded(self) -> bool:
        return self._fetching not in (self._home, threading.main_thread())

    @property
    def is_unknown(self) -> bool:
        """Whether another thread than this one fetches, and nothing has told us which of its batches were taken."""
        if self._fetching in (threading.current_thread(), threading.main_thread()):
            return False
        return self.is_threaded and not self._taken and self._activity() != self._last_activity

    @property
    def is_filled(self) -> bool:
        """Whether a prefetcher holds batches that it will hand out, wherever the loader goes now."""
        if self.is_threaded and self._fetching is not threading.current_thread():
            return not self._taken
        return self._priming is not None and self._priming.is_filled_when_made

    def stop(self) -> None:
        self._relay.stop()

    # What the loader tells, in the thread that fetches.

    def before_fetch(self) -> None:
        self._fetching = threading.current_thread()
        if not self._is_absent and not self.is_threaded:
            self._note_steps()

    def note_fetch(self, mark: Mark, batch: Any) -> None:
        """The end of a pass comes as a mark that `is_over`."""
        self._mark = self._mark or Mark(mark.one, 0)
        if self.is_threaded:
            self._relay.send(mark, is_first_of_pass=mark.batches <= 1)
        elif not self._is_absent:
            self._note(mark, batch)

    def reads_on_after(self, one: Pass) -> bool:
        """Whether the pass that begins now is read while this one is still to be trained on."""
        if not one.is_exhausted or not one.handed or one.is_trained_on:
            return False
        if self.is_threaded:
            return threading.current_thread() is self._fetching and not (
                self._has_ended and self._takes and self._takes[-1].one is one
            )
        return one.is_resumed and one.handed <= self.batches + self.batches_per_step and bool(self.batches)

    def oldest_needed(self, one: Pass) -> int:
        """The place cannot lie before this many batches of the pass."""
        if self._is_absent:
            return one.handed
        return one.handed - (_MOST_IN_A_QUEUE if self.is_threaded else self._takes.maxlen or 0)

    @property
    def _is_absent(self) -> bool:
        return self._is_settled and not self.batches and not self.is_threaded

    # What follows from it, in the thread that trains.

    def _deliver(self, marks: list[Mark], item: Any) -> None:
        self._note_steps()
        for mark in marks:
            if mark.is_over or mark is marks[-1]:
                self._note(mark, item)

    def _note(self, mark: Mark, batch: Any) -> None:
        is_new_pass = not self._takes or self._takes[-1].one is not mark.one
        if mark.is_over:
            if not self._has_ended:
                self._loop = running_loop()
            self._is_settled |= bool(self._saved or (self._priming and self._priming.has_compared_steps))
            self._has_ended, self._priming = True, None
            return
        if is_new_pass and not self._is_settled:
            self._priming = Priming()
        if self._priming:
            self._priming.note_take(batch, has_had_backward=mark.one.has_had_backward)
        self._takes.append(mark)
        self._taken, self._has_ended = self._taken + 1, False

    def _note_steps(self) -> None:
        before, self._last_activity = self._last_activity, self._activity()
        if self._last_activity <= before or not self._taken:
            return
        since_step, self._taken_at_step = self._taken - self._taken_at_step, self._taken
        if self._has_ended:  # it trains on what it has in hand, and takes no more
            steps = max(1, (self._last_activity - before) // self._activity_per_step)
            self._move_to(max(self._taken + 1 - self.batches, self._trained + steps * self.batches_per_step))
            return
        if not since_step:
            return
        if self._priming:
            self._priming.note_step()
            self.batches = self._priming.lead(saved=self._saved)
            if self._priming.is_settled:
                self._is_settled, self._priming = True, None
        # The first step of a pass comes after the prefetcher has been filled.
        is_first = since_step >= self._takes[-1].batches
        if not is_first or not self._trained:
            self.batches_per_step = max(1, since_step - (self.batches if is_first else 0))
        self._activity_per_step = self._last_activity - before
        self._move_to(self._taken - self.batches)

    def _move_to(self, trained: int) -> None:
        self._trained = min(trained, self._taken)
        behind = self._taken - self._trained
        if behind < len(self._takes):
            self._mark = self._takes[-1 - behind]
            if self.batches or self.is_threaded:
                self._mark.one.is_read_ahead = True

    def credit_steps(self, steps: int | None) -> None:
        """As `Track.credit_steps`."""
        if self.is_unknown:
            return
        self._note_steps()
        whole = (self._taken - self.batches - self._trained) // self.batches_per_step
        if whole > (0 if steps else 1):
            batches = min(steps or whole, whole) * self.batches_per_step
            self._taken_at_step += batches
            self._move_to(self._trained + batches)

    def mark(self) -> Mark | None:
        """Where the training stands. None if it does not read ahead, so that the passes' own counts hold."""
        if self._is_absent or self.is_unknown:
            return None
        is_relayed = self.is_threaded and self._fetching is not threading.current_thread()
        self._note_steps()
        if self._mark is None or not (self.batches or is_relayed):
            return None
        one, batches, _ = self._mark
        newest = self._takes[-1].one if self._takes else one
        has_more = batches < one.handed and one.is_exhausted
        if newest is not one and one.is_closed and not has_more and not newest.is_closed:
            return Mark(newest, 0)
        if not one.is_exhausted or not batches:
            return Mark(one, batches, is_over=bool(batches) and one.is_over and batches == one.handed)
        if newest is not one:
            return Mark(one, batches, is_over=not has_more)
        if self._has_ended and self._loop:
            is_over = not self._loop.is_running
        else:  # nothing tells whether a loop that calls next() has ended, and its steps say what it has done
            is_over = not has_more and (self._has_ended or not is_relayed)
        return Mark(one, one.handed if is_over else batches, is_over)
