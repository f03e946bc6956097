"""Resumes a scheduler so that the learning rate does not jump.

Accelerate steps a prepared scheduler once per process: that is its *pace*. Some scripts stretch their
schedule to match and some do not, so on another number of ranks the live schedule has to be asked.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim.lr_scheduler import LambdaLR

from dist_tiedsave.compat.schedulers import last_rates, rates_by_formula
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.optimizer_record import UNKNOWN_CLASS
from dist_tiedsave.format.run_state import SchedulerRecord
from dist_tiedsave.training.state import rng

# The entries of a scheduler's state that have one value for each parameter group.
_PER_GROUP = re.compile(r".*(_lrs?|lambdas|momentums|moms)")
_STORES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
# Optimizer steps at which a schedule is sampled, to tell two apart where they agree at the saved step.
_PROBES = tuple(2**power for power in range(24))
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
        return int(vars(self.wrapper).get("_tiedsave_pace", self.processes)) if self.wrapper else 1

    def record(self, batch_size: int | None) -> SchedulerRecord:
        position = _position(self.scheduler)
        return SchedulerRecord(
            class_name=type(self.scheduler).__name__,
            position=position,
            pace=self.pace,
            batch_size=batch_size,
            here=_curve(self.scheduler, [position]),
            curve=_curve(self.scheduler, [step * self.pace for step in _PROBES]),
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
    saved: SchedulerRecord
    # The parameter groups that the checkpoint does not have.
    new_groups: tuple[int, ...] = ()


class _Fit(enum.IntEnum):
    """Where a live schedule gives the saved one's factors. More is better."""

    NOWHERE = 0
    HERE = 1
    EVERYWHERE = 2


def match(
    schedule: Schedule,
    state: dict[str, Any],
    saved: SchedulerRecord,
    groups: Mapping[int, SavedGroups],
    *,
    source: Path | str = "the checkpoint",
    is_rebuilt: bool = False,
) -> MatchedSchedule:
    """Refuses a scheduler that cannot take the saved one's place.

    `groups` is by the id of `param_groups`, and `source` is where the state is from. With `is_rebuilt`, `rebuild` is
    going to be called.
    """
    scheduler, name = schedule.scheduler, type(schedule.scheduler).__name__
    new_groups: tuple[int, ...] = ()
    if saved.class_name == UNKNOWN_CLASS:
        is_same = _public_keys(state) == _public_keys(scheduler.state_dict())
        saved = msgspec.structs.replace(saved, class_name=name if is_same else "scheduler of another class")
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
        if is_rebuilt and not isinstance(scheduler, LambdaLR) and not _replay_fault(scheduler, saved.position):
            fault = fault or _distance_fault(saved.position)
    if fault:
        raise MismatchError(
            f"The scheduler is a {name}, and cannot go on from the {saved.class_name} that was saved: {fault}. "
            f'Nothing was loaded from {source}. Build the scheduler as before, or give fresh=["scheduler"].'
        )
    return MatchedSchedule(schedule, state, saved, new_groups)


def restore(matched: MatchedSchedule, batch_size: int | None, *, say: bool) -> None:
    """Call it after the optimizer's groups have their saved rates.

    | the live schedule is                     | it resumes                                      |
    |------------------------------------------|-------------------------------------------------|
    | of another class                         | stepped to the same point, with a warning       |
    | stepped at the same pace                 | as saved, with a warning if its curve differs   |
    | stretched to the new pace                | at the rescaled position                        |
    | the saved one, with another global batch | at the saved position and the new pace          |
    | the saved one, otherwise                 | at the saved position and pace, with a warning  |
    | not the saved one at either pace         | at the saved position, with a warning           |

    For example, 100 optimizer steps on 2 processes leave a scheduler at position 200, and the run resumes on 4. If
    the script multiplies the schedule's length by the number of processes, it goes on from 400. If the length is
    fixed and the global batch is the same, it goes on from 200, and is still stepped twice for each optimizer step.
    """
    schedule, state, saved = matched.schedule, matched.state, matched.saved
    scheduler, old, new = schedule.scheduler, saved.pace, schedule.processes_per_step
    warn: Callable[..., None] = logger.warning if say else _say_nothing
    _set_pace(schedule, None)
    if type(scheduler).__name__ != saved.class_name:
        _replay(scheduler, saved.position // old * new, saved.class_name, warn)
        return
    lengths = _lengths(scheduler.state_dict())
    scheduler.load_state_dict(state)
    _catch_up(scheduler, matched.new_groups)
    if old == new:
        now = _curve(scheduler, [saved.position])
        if saved.here and now and not _close(now, saved.here):
            warn("The schedule is not the one that was saved: its factor here goes from %s to %s.", saved.here, now)
        return

    position, rescaled = saved.position, saved.position * new // old
    if saved.here:
        as_saved, stretched = _fit(scheduler, saved, position, old), _fit(scheduler, saved, rescaled, new)
        # Only such a schedule is a function of its position alone. Others keep lengths that the load has replaced.
        can_move = hasattr(scheduler, "lr_lambdas")
        if can_move and stretched is not _Fit.NOWHERE and stretched >= as_saved:
            scheduler.last_epoch = rescaled
            if not saved.curve and as_saved == stretched and len(set(_curve(scheduler, [rescaled, *_PROBES]))) > 1:
                warn(
                    "The checkpoint does not tell whether the script stretches its schedule by the number of "
                    "processes. It is taken to, and goes on from position %d, not %d: check the learning rate.",
                    rescaled, position,
                )  # fmt: skip
            return
        if as_saved is _Fit.NOWHERE or (as_saved is _Fit.HERE and not can_move):
            warn(
                "The scheduler was stepped %d times per optimizer step and is now stepped %d times, and its schedule "
                "is not the saved one at either scale. It resumes at position %d: check the learning rate.",
                old, new, position,
            )  # fmt: skip
            return
    # A schedule of the same length under another global batch counts samples, and Accelerate's pace is right.
    counts_samples = None not in (batch_size, saved.batch_size) and batch_size != saved.batch_size
    if counts_samples and lengths == _lengths(state):
        return
    if schedule.wrapper is None:
        warn("The scheduler was stepped %d times per optimizer step, and is now stepped once: check the rate.", old)
        return
    _set_pace(schedule, old)
    warn("The scheduler goes on at %d steps per optimizer step, as when it was saved, and not %d.", old, new)


def rebuild(scheduler: Any, as_built: dict[str, Any]) -> None:
    """Takes the schedule that the script built to the position that has been loaded.

    Call it once the groups have the script's rates again. A scheduler that needs a metric keeps what it has seen.
    """
    position, groups = _position(scheduler), scheduler.optimizer.param_groups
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


def takes_fractions(scheduler: LambdaLR) -> bool:
    """A table of rates, for one, has none between two steps."""
    return all(not _keeps_state(function) and _factor(function, 0.5) is not None for function in scheduler.lr_lambdas)


def _fit(scheduler: Any, saved: SchedulerRecord, position: int, pace: int) -> _Fit:
    """How well the live schedule would go on from `position` if it were stepped at `pace`."""
    if not _close(_curve(scheduler, [position]), saved.here):
        return _Fit.NOWHERE
    is_same = _close(_curve(scheduler, [step * pace for step in _PROBES]), saved.curve)
    return _Fit.EVERYWHERE if is_same else _Fit.HERE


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
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return "it needs a metric for each step, so it cannot be stepped to the same point"
    return None


def _distance_fault(position: int) -> str | None:
    if position > _MOST_STEPS_AGAIN:
        return f"it would have to be stepped {position} times to get to the same point, which takes too long"
    return None


def _say_nothing(*_: object) -> None:
    """In place of a warning, on the ranks that leave it to another."""


def _position(scheduler: Any) -> int:
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's start at -1
        return int(scheduler.last_batch_iteration) + 1
    return int(getattr(scheduler, "last_epoch", 0))


def _lengths(state: dict[str, Any]) -> dict[str, int]:
    """The whole numbers that shape a schedule, such as `T_max`, without those that say where it stands."""
    return {k: v for k, v in state.items() if type(v) is int and k not in ("last_epoch", "_step_count", "T_cur")}


def _curve(scheduler: Any, positions: list[int]) -> list[float | None]:
    """The factors of a schedule that is code. Others are all in their state, which a load replaces."""
    values: list[float | None] = []
    for inner in getattr(scheduler, "_schedulers", ()):
        values += _curve(inner, positions)
    functions = getattr(scheduler, "lr_lambdas", ())
    if functions and not _keeps_state(functions[0]):
        with rng.borrowed(rng.cpu_states()):
            values += [_factor(functions[0], position) for position in positions]
    return values


def _factor(function: Callable[..., Any], position: float) -> float | None:
    try:
        value = float(function(position))
    except Exception:  # a table of rates, say, need not reach that far
        return None
    return value if math.isfinite(value) else None


def _keeps_state(function: Any) -> bool:
    """Asking a schedule that counts its calls, or draws from an iterator, would change the training."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return True
    if {"next", "pop", "popleft", "append"}.intersection(code.co_names):
        return True
    return any(instruction.opname in _STORES for instruction in dis.get_instructions(code))


def _close(a: list[float | None], b: list[float | None]) -> bool:
    return len(a) == len(b) and all(
        x == y or (x is not None and y is not None and math.isclose(x, y, rel_tol=1e-6, abs_tol=1e-12))
        for x, y in zip(a, b, strict=True)
    )


def _replay(scheduler: Any, position: int, saved_class: str, warn: Callable[..., None]) -> None:
    """Another kind of scheduler cannot take the state, so it is stepped to the same point."""
    groups = scheduler.optimizer.param_groups
    saved_rates = [float(group["lr"]) for group in groups]
    for group, rate in zip(groups, last_rates(scheduler) or saved_rates, strict=False):
        group["lr"] = rate
    _step_to(scheduler, position)
    rates = [float(group["lr"]) for group in groups]
    warn("The scheduler was a %s and is now a %s. The learning rate goes from %s to %s.",
         saved_class, type(scheduler).__name__, saved_rates, rates)  # fmt: skip


def _step_to(scheduler: Any, position: int) -> None:
    if fault := _distance_fault(position):  # `match` has not seen a state that the stock code loaded
        raise MismatchError(f'The scheduler cannot be built anew: {fault}. Give fresh=["scheduler"] too.')
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping before the optimizer
        for _ in range(position - _position(scheduler)):
            scheduler.step()


def _set_pace(schedule: Schedule, pace: int | None) -> None:
    if schedule.wrapper is None:
        return
    if "_tiedsave_pace" in vars(schedule.wrapper):
        del schedule.wrapper.step, schedule.wrapper._tiedsave_pace
    if pace is not None:
        vars(schedule.wrapper).update(step=functools.partial(_paced_step, schedule.wrapper), _tiedsave_pace=pace)


def _paced_step(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.split_batches = True  # so that it steps once per call
    try:
        # Inside a gradient accumulation the wrapper only counts the call, and must count it once.
        calls = wrapper._tiedsave_pace if wrapper.gradient_state.sync_gradients else 1
        for _ in range(calls):
            # OneCycleLR raises when it is stepped past its end.
            if getattr(wrapper.scheduler, "_step_count", 0) <= getattr(wrapper.scheduler, "total_steps", math.inf):
                type(wrapper).step(wrapper, *args, **kwargs)
    finally:
        wrapper.split_batches = False
