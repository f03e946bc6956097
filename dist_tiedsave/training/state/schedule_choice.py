"""Chooses the position and the pace with which a scheduler goes on. It changes nothing.

Accelerate steps a prepared scheduler once per process: that is its *pace*. Some scripts stretch their
schedule to match and some do not, so on another number of ranks the live schedule has to be asked.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_tiedsave.compat.schedulers import last_rates_in
from dist_tiedsave.format.run_state import SchedulerRecord
from dist_tiedsave.training.state.curves import are_close, factors, lengths, rates_at

# Optimizer steps at which a schedule is sampled, to tell two apart where they agree at the saved step.
PROBES = tuple(2**power for power in range(24))


class Way(enum.Enum):
    # It takes the saved state.
    LOAD = enum.auto()
    # It takes the saved state, and is put at another position. Only a function of the position allows that.
    LOAD_AND_MOVE = enum.auto()
    # It stays as the script built it, and is stepped to the position.
    STEP = enum.auto()


@dataclass(frozen=True)
class Choice:
    way: Way
    position: int
    # Its steps for each optimizer step from now on.
    pace: int
    notice: str | None = None
    # Why this does not continue the saved run, in words that end a sentence. Only strict=False then goes on.
    fault: str | None = None


@dataclass(frozen=True)
class Comparison:
    """A live scheduler beside the saved one."""

    scheduler: Any
    # The pace that it would keep by itself.
    pace: int
    # Samples per optimizer step over all ranks, if the data loaders tell.
    batch_size: int | None
    saved: SchedulerRecord
    state: Mapping[str, Any]
    # Whether `fresh` asks for the script's schedule.
    is_rebuilt: bool

    @property
    def rescaled(self) -> int:
        """The position that the live pace would have reached in as many optimizer steps."""
        return self.saved.position * self.pace // self.saved.pace

    def factors(self, positions: list[int]) -> list[float | None]:
        return factors(self.scheduler, positions, self.state)


class _Fit(enum.IntEnum):
    """Where a live schedule gives the saved one's factors. More is better."""

    NOWHERE = 0
    HERE = 1
    EVERYWHERE = 2


def choose(both: Comparison) -> Choice:
    """How a live scheduler goes on from the saved one.

    | the live schedule is                     | it resumes                                              |
    |------------------------------------------|---------------------------------------------------------|
    | of another class                         | stepped to the same point, unless the rate would jump   |
    | stepped at the same pace                 | as saved, with a notice if the script has another curve |
    | stretched to the new pace                | at the rescaled position                                |
    | the saved one, with another global batch | at the saved position and the new pace                  |
    | the saved one, otherwise                 | at the saved position and pace, with a notice           |
    | not the saved one at either pace         | only if the global batch has changed as the pace has    |

    For example, 100 optimizer steps on 2 processes leave a scheduler at position 200, and the run resumes on 4. If
    the script multiplies the schedule's length by the number of processes, it goes on from 400. If the length is
    fixed and the global batch is the same, it goes on from 200, and is still stepped twice for each optimizer step.
    """
    saved = both.saved
    if type(both.scheduler).__name__ != saved.class_name:
        return _of_another_class(both)
    if saved.pace == both.pace:
        return Choice(Way.LOAD, saved.position, both.pace, _notice_of_another_curve(both))

    is_function = hasattr(both.scheduler, "lr_lambdas")
    has_saved_lengths = lengths(both.scheduler.state_dict()) == lengths(both.state)
    if both.is_rebuilt and not is_function and not has_saved_lengths:
        return Choice(Way.STEP, both.rescaled, both.pace)
    if saved.here:
        as_saved, stretched = _fit(both, saved.position, saved.pace), _fit(both, both.rescaled, both.pace)
        if is_function and stretched is not _Fit.NOWHERE and stretched >= as_saved:
            return _stretched(both, is_certain=bool(saved.curve) or stretched > as_saved)
        if as_saved is _Fit.NOWHERE or (as_saved is _Fit.HERE and not is_function):
            return _of_another_curve(both, is_function=is_function)
    # A schedule of the same length under another global batch counts samples, and the new pace is right.
    if has_saved_lengths and None not in (both.batch_size, saved.batch_size) and both.batch_size != saved.batch_size:
        return Choice(Way.LOAD, saved.position, both.pace)
    notice = (
        f"The scheduler goes on at {saved.pace} steps per optimizer step, as when it was saved, and not {both.pace}."
    )
    return Choice(Way.LOAD, saved.position, saved.pace, notice)


def _fit(both: Comparison, position: int, pace: int) -> _Fit:
    """How well the live schedule would go on from `position` if it were stepped at `pace`."""
    if not are_close(both.factors([position]), both.saved.here):
        return _Fit.NOWHERE
    is_same = are_close(both.factors([step * pace for step in PROBES]), both.saved.curve)
    return _Fit.EVERYWHERE if is_same else _Fit.HERE


def _notice_of_another_curve(both: Comparison) -> str | None:
    """A script may extend its schedule on purpose, and stock follows the new one too."""
    saved, now = both.saved, both.factors([both.saved.position])
    if not saved.here or not now or are_close(now, saved.here):
        return None
    return (
        f"The schedule is not the one that was saved: its factor here goes from {saved.here} to {now}. "
        "The run follows the script's schedule."
    )


def _of_another_class(both: Comparison) -> Choice:
    saved, position = both.saved, both.saved.position // both.saved.pace * both.pace
    notice = (
        f"The scheduler was a {saved.class_name} and is now a {type(both.scheduler).__name__}. "
        "The run follows the script's schedule, from the saved step."
    )
    before = last_rates_in(both.state)
    after = rates_at(both.scheduler, position) if before and not both.is_rebuilt else None
    if after is None or _are_among(after, before):
        return Choice(Way.STEP, position, both.pace, notice)
    return Choice(Way.STEP, position, both.pace, fault=f"the learning rate would go from {before} to {after}")


def _stretched(both: Comparison, *, is_certain: bool) -> Choice:
    """A stock checkpoint has the schedule's factor at one step only. Where that is flat, both positions give it."""
    saved, fault = both.saved, None
    if not is_certain and not both.is_rebuilt:
        from_saved = both.factors([saved.position + step * saved.pace for step in PROBES])
        if not are_close(from_saved, both.factors([both.rescaled + step * both.pace for step in PROBES])):
            fault = (
                f"{_change_of_pace(both)}, and the checkpoint does not tell whether the script stretches its schedule "
                "by the number of processes"
            )
    return Choice(Way.LOAD_AND_MOVE, both.rescaled, both.pace, fault=fault)


def _of_another_curve(both: Comparison, *, is_function: bool) -> Choice:
    """The schedule and the pace have both changed."""
    saved = both.saved
    if not is_function:
        # A load would put the saved milestones around functions that the script has stretched.
        after = None if both.is_rebuilt else rates_at(both.scheduler, both.rescaled)
        if both.is_rebuilt or (after and _are_among(after, last_rates_in(both.state))):
            return Choice(Way.STEP, both.rescaled, both.pace)
    if both.batch_size and saved.batch_size and both.batch_size * saved.pace == saved.batch_size * both.pace:
        # Each position stands for as many samples as before.
        return Choice(Way.LOAD, saved.position, both.pace, _notice_of_another_curve(both))
    if both.is_rebuilt:
        return Choice(Way.LOAD_AND_MOVE, both.rescaled, both.pace)
    fault = f"{_change_of_pace(both)}, and its schedule is not the saved one at either scale"
    return Choice(Way.LOAD, saved.position, both.pace, fault=fault)


def _change_of_pace(both: Comparison) -> str:
    return f"it was stepped {both.saved.pace} times per optimizer step and is now stepped {both.pace} times"


def _are_among(rates: list[float], saved: list[float]) -> bool:
    """Engines number the parameter groups differently."""
    return all(any(are_close([rate], [other]) for other in saved) for rate in rates)
