"""Saves a scheduler, and resumes it so that the learning rate does not jump."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim.lr_scheduler import LambdaLR

from dist_tiedsave.compat.accelerate import wrapper_that_steps
from dist_tiedsave.compat.schedulers import last_rates, rates_by_formula
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.optimizer_record import UNKNOWN_CLASS
from dist_tiedsave.format.run_state import SchedulerRecord
from dist_tiedsave.training.state import curves, pacing
from dist_tiedsave.training.state.schedule_choice import PROBES, Choice, Comparison, Way, choose
from dist_tiedsave.transfer.job_store import world

# The entries of a scheduler's state that have one value for each parameter group.
_PER_GROUP = re.compile(r".*(_lrs?|lambdas|momentums|moms)")
# The most steps through which a resume takes a scheduler, one at a time.
_MOST_STEPS_AGAIN = 10**7


@dataclass(frozen=True)
class Schedule:
    scheduler: Any
    # Accelerate's wrapper, where that steps the scheduler once per process, and the number of processes.
    wrapper: Any = None
    processes: int = 1

    @property
    def processes_per_step(self) -> int:
        """The pace that Accelerate would keep by itself."""
        return self.processes if self.wrapper else 1

    @property
    def pace(self) -> int:
        kept = pacing.pace_of_wrapper(self.wrapper) if self.wrapper else pacing.pace_of(self.scheduler)
        return kept or self.processes_per_step

    def set_pace(self, pace: int) -> None:
        if self.wrapper:
            pacing.set_pace_of_wrapper(self.wrapper, None if pace == self.processes else pace)
        else:
            pacing.set_pace(self.scheduler, pace)

    def record(self, batch_size: int | None) -> SchedulerRecord:
        position = curves.position_of(self.scheduler)
        return SchedulerRecord(
            class_name=type(self.scheduler).__name__,
            position=position,
            pace=self.pace,
            batch_size=batch_size,
            here=curves.factors(self.scheduler, [position]),
            curve=curves.factors(self.scheduler, [step * self.pace for step in PROBES]),
        )


@dataclass(frozen=True)
class SavedGroups:
    """How an optimizer's parameter groups were numbered. DeepSpeed drops empty ones, so that depends on the engine."""

    count: int
    # For each live group, the saved one. None for a group that is empty, new or fresh.
    numbers: list[int | None]


@dataclass(frozen=True)
class MatchedSchedule:
    schedule: Schedule
    state: dict[str, Any]
    choice: Choice
    # The parameter groups that the checkpoint does not have.
    new_groups: tuple[int, ...] = ()


def match(
    schedule: Schedule,
    state: dict[str, Any],
    saved: SchedulerRecord,
    groups: Mapping[int, SavedGroups],
    *,
    batch_size: int | None,
    strict: bool,
    source: Path | str = "the checkpoint",
    is_rebuilt: bool = False,
) -> MatchedSchedule:
    """Chooses how the scheduler goes on, and refuses one that cannot take the saved one's place. It changes nothing.

    `groups` is by the id of `param_groups`, and `source` is where the state is from. With `is_rebuilt`, `rebuild` is
    going to be called.
    """
    scheduler, name = schedule.scheduler, type(schedule.scheduler).__name__
    saved = _completed(saved, state, scheduler)
    if schedule.wrapper is None and saved.pace > 1 and (wrapper := wrapper_that_steps(scheduler)):
        schedule = Schedule(scheduler, wrapper, world()[1])  # a Checkpointer has the one inside a prepared scheduler
    cannot = f"The scheduler is a {name}, and cannot go on from the {saved.class_name} that was saved"
    new_groups: tuple[int, ...] = ()
    if name != saved.class_name:
        position = saved.position // saved.pace * schedule.processes_per_step
        fault = _replay_fault(scheduler, position) or _distance_fault(position)
    else:
        live = scheduler.state_dict()
        param_groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if id(param_groups) in groups:
            state = _regrouped(state, live, groups[id(param_groups)])
            new_groups = tuple(i for i, number in enumerate(groups[id(param_groups)].numbers) if number is None)
        fault = _shape_fault(state, live)
        # One that needs a metric keeps what it has seen.
        is_rebuilt = is_rebuilt and not _needs_metric(scheduler)
    if not fault:
        choice = choose(Comparison(scheduler, schedule.processes_per_step, batch_size, saved, state, is_rebuilt))
        if choice.way is Way.STEP or (is_rebuilt and not isinstance(scheduler, LambdaLR)):
            fault = _replay_fault(scheduler, choice.position) or _distance_fault(choice.position)
        is_ahead = curves.position_of(scheduler) > choice.position
        if choice.way is Way.STEP and is_ahead and not isinstance(scheduler, LambdaLR):
            fault = f"that was at step {choice.position}, and this is past it and cannot be stepped back"
    if fault:
        raise MismatchError(
            f"{cannot}: {fault}. "
            f'Nothing was loaded from {source}. Build the scheduler as before, or give fresh=["scheduler"].'
        )
    if choice.fault and strict:
        raise MismatchError(
            f"{cannot}: {choice.fault}. Nothing was loaded from {source}. Resume it as it was saved, or give "
            'fresh=["lr"] for the script\'s rate and schedule at the saved step, fresh=["scheduler"] to start the '
            f"schedule anew, or strict=False to go on from position {choice.position}."
        )
    return MatchedSchedule(schedule, state, choice, new_groups)


def _completed(saved: SchedulerRecord, state: dict[str, Any], scheduler: Any) -> SchedulerRecord:
    """A stock checkpoint does not name the class, and earlier releases have position 0 for a ChainedScheduler."""
    if saved.class_name == UNKNOWN_CLASS:
        name = "bare step count" if _public_keys(state) == {"last_epoch"} else "scheduler of another class"
        if _public_keys(state) == _public_keys(scheduler.state_dict()):
            name = type(scheduler).__name__
        saved = msgspec.structs.replace(saved, class_name=name)
    if saved.class_name == "ChainedScheduler" and saved.position != curves.position_in(state):
        saved = msgspec.structs.replace(saved, position=curves.position_in(state), here=[])
    return saved


def restore(matched: MatchedSchedule, *, say: bool) -> None:
    """Call it after the optimizer's groups have their saved rates."""
    schedule, scheduler, choice = matched.schedule, matched.schedule.scheduler, matched.choice
    if choice.way is Way.STEP and curves.position_of(scheduler) > choice.position:
        scheduler.last_epoch = choice.position
        _catch_up(scheduler, range(len(scheduler.optimizer.param_groups)))
    elif choice.way is Way.STEP:
        for group, rate in zip(scheduler.optimizer.param_groups, last_rates(scheduler) or (), strict=False):
            set_option(group, "lr", rate)
        _step_to(scheduler, choice.position)
    else:
        scheduler.load_state_dict(matched.state)
        _catch_up(scheduler, matched.new_groups)
        if choice.way is Way.LOAD_AND_MOVE:
            scheduler.last_epoch = choice.position
    schedule.set_pace(choice.pace)
    if say and choice.fault:
        logger.warning(
            "The scheduler goes on from position %d, although %s. Its rates may differ from the uninterrupted run's.",
            choice.position, choice.fault,
        )  # fmt: skip
    elif say and choice.notice:
        logger.warning(choice.notice)


def rebuild(scheduler: Any, as_built: dict[str, Any]) -> None:
    """Takes the schedule that the script built to the position that has been loaded.

    Call it once the groups have the script's rates again. A scheduler that needs a metric keeps what it has seen.
    """
    position, groups = curves.position_of(scheduler), scheduler.optimizer.param_groups
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = as_built["base_lrs"]
        _catch_up(scheduler, range(len(groups)))
    elif _replay_fault(scheduler, position) is None:
        scheduler.load_state_dict(as_built)
        _step_to(scheduler, position)


def _catch_up(scheduler: Any, numbers: Iterable[int]) -> None:
    """Gives these groups the rate of the scheduler's position, where a formula tells it."""
    for number in numbers:
        if isinstance(scheduler, LambdaLR):
            rate = scheduler.base_lrs[number] * scheduler.lr_lambdas[number](scheduler.last_epoch)
        elif rates := rates_by_formula(scheduler):
            rate = rates[number]
        else:
            return
        set_option(scheduler.optimizer.param_groups[number], "lr", rate)
        if remembered := last_rates(scheduler):
            remembered[number] = float(rate)


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(float(value))  # a captured graph holds its address
    else:
        group[key] = value


def _regrouped(state: dict[str, Any], live: dict[str, Any], groups: SavedGroups) -> dict[str, Any]:
    """The saved state, with its values for each group in the order of the live groups."""
    if groups.numbers == list(range(groups.count)):
        return state
    result = dict(state)
    for key, values in state.items():
        now = live.get(key)
        if not isinstance(values, list) or not isinstance(now, list):
            continue
        if key == "_schedulers" and len(values) == len(now):
            result[key] = [_regrouped(inner, other, groups) for inner, other in zip(values, now, strict=True)]
        elif _PER_GROUP.fullmatch(key) and (len(values), len(now)) == (groups.count, len(groups.numbers)):
            result[key] = [now[i] if number is None else values[number] for i, number in enumerate(groups.numbers)]
    return result


def _public_keys(state: dict[str, Any]) -> set[str]:
    """Those that tell the class. Older releases of torch have `verbose` in all."""
    return {key for key in state if not key.startswith("_") and key != "verbose"}


def _shape_fault(state: dict[str, Any], live: dict[str, Any]) -> str | None:
    for key, values in state.items():
        now = live.get(key)
        if not isinstance(values, list) or not isinstance(now, list):
            continue
        if key == "_schedulers":
            if len(values) != len(now):
                return f"that had {len(values)} schedulers inside, and this has {len(now)}"
            if fault := next(filter(None, map(_shape_fault, values, now)), None):
                return fault
        elif key in ("base_lrs", "min_lrs") and len(values) != len(now):
            return f"that had {len(values)} parameter groups, and this has {len(now)}"
    return None


def _replay_fault(scheduler: Any, position: int) -> str | None:
    if position > getattr(scheduler, "total_steps", math.inf):
        return f"that was at step {position}, and this has only {scheduler.total_steps}"
    if _needs_metric(scheduler):
        return "it needs a metric for each step, so it cannot be stepped to the same point"
    return None


def _needs_metric(scheduler: Any) -> bool:
    with pacing.step_by_step(scheduler):  # the method that keeps a pace takes any arguments
        signature = inspect.signature(scheduler.step)
    try:
        signature.bind()
    except TypeError:
        return True
    return False


def _distance_fault(position: int) -> str | None:
    if position > _MOST_STEPS_AGAIN:
        return f"it would have to be stepped {position} times to get to the same point, which takes too long"
    return None


def _step_to(scheduler: Any, position: int) -> None:
    if fault := _distance_fault(position):  # `match` has not seen a state that the stock code loaded
        raise MismatchError(f'The scheduler cannot be built anew: {fault}. Give fresh=["scheduler"] too.')
    with pacing.step_by_step(scheduler):
        curves.step_to(scheduler, position)
