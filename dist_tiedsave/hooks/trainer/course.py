"""How many steps a Trainer has left, and how fast its schedule moves, once the global batch size has changed.

The schedule stays the one that the run began with, counted in steps of the first batch size. For example, a run of
100 steps at a batch of 8 is resumed at step 40 with a batch of 16. It has 30 steps left, and so ends at step 70. Each
of them moves the schedule by 2.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import msgspec

from dist_tiedsave.format.data_record import PacingRecord


@dataclass(frozen=True)
class Course:
    record: PacingRecord
    # The step at which this call of train() begins, and the one at which it ends.
    first_step: int
    last_step: int
    # The schedule's length, where it stands at `first_step`, and how far each step moves it.
    schedule_length: int
    done: Fraction
    pace: Fraction = Fraction(1)
    is_rescaled: bool = False

    def record_at(self, step: int) -> PacingRecord:
        if not self.is_rescaled:
            return self.record
        done = self.done + (step - self.first_step) * self.pace
        return msgspec.structs.replace(self.record, first_steps_done=(done.numerator, done.denominator))


def plan_course(
    live: PacingRecord, saved: PacingRecord | None, *, step: int, epochs: float, stock_steps: int, steps_behind: int
) -> Course:
    """`live` and `stock_steps` are of a run that starts with today's arguments. Such a run would have taken
    `steps_behind` steps to get to where this one is in the data.
    """
    if saved is None or (saved.batch_size == live.batch_size and saved.first_steps_done is None):
        return Course(live, step, stock_steps, stock_steps, Fraction(step))

    # A user who changes max_steps along with the batch size has done the conversion.
    is_converted = live.max_steps != saved.max_steps and live.batch_size != saved.batch_size
    meant_at = live.batch_size if is_converted else saved.max_steps_batch_size
    record = msgspec.structs.replace(
        saved, batch_size=live.batch_size, max_steps=live.max_steps, max_steps_batch_size=meant_at
    )
    done = Fraction(*saved.first_steps_done) if saved.first_steps_done else Fraction(step)
    if live.max_steps > 0:
        length = math.ceil(Fraction(live.max_steps * meant_at, saved.first_batch_size))
        pace = Fraction(live.batch_size, saved.first_batch_size)
        left = max(0, math.ceil((length - done) / pace))
    else:
        # The last step of an epoch may be a short one, so the ratio of the sizes would not end with the data.
        length = math.ceil(epochs * saved.first_steps_per_epoch)
        left = max(0, stock_steps - steps_behind)
        pace = max(Fraction(0), (length - done) / max(left, 1))
    return Course(record, step, step + left, length, done, pace, is_rescaled=True)
