"""Resumes a scheduler so that the learning rate does not jump.

Accelerate steps a prepared scheduler once per process: that is its *pace*. Some scripts stretch their
schedule to match and some do not, so on another number of ranks the live schedule has to be asked.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dist_tiedsave.core.log import logger

# Optimizer steps at which a schedule is sampled, to tell two apart where they agree at the saved step.
_PROBES = tuple(2**power for power in range(24))


@dataclass(frozen=True)
class Schedule:
    file: str
    scheduler: Any
    # Accelerate's wrapper, where that steps the scheduler once per process, and the number of processes.
    wrapper: Any = None
    processes: int = 1

    @property
    def pace(self) -> int:
        return int(vars(self.wrapper).get("_tiedsave_pace", self.processes)) if self.wrapper else 1

    def record(self, batch_size: int | None) -> dict[str, Any]:
        return {
            "class": type(self.scheduler).__name__,
            "position": _position(self.scheduler),
            "pace": self.pace,
            "batch_size": batch_size,
            "here": _curve(self.scheduler, [_position(self.scheduler)]),
            "curve": _curve(self.scheduler, [step * self.pace for step in _PROBES]),
        }


def restore(
    schedule: Schedule, state: dict[str, Any], saved: dict[str, Any], batch_size: int | None, *, say: bool
) -> None:
    """Call it after the optimizer's groups have their saved rates."""
    scheduler, old = schedule.scheduler, saved["pace"]
    warn: Callable[..., None] = logger.warning if say else lambda *_: None
    _set_pace(schedule, None)
    new = schedule.pace
    if type(scheduler).__name__ != saved["class"]:
        _replay(scheduler, saved["position"] // old * new, saved["class"], warn)
        return
    lengths = _lengths(scheduler.state_dict())
    scheduler.load_state_dict(state)
    if old == new:
        return

    position, rescaled = saved["position"], saved["position"] * new // old
    if saved["here"]:
        fits = {
            pace: (
                _close(_curve(scheduler, [at]), saved["here"]),
                _close(_curve(scheduler, [step * pace for step in _PROBES]), saved["curve"]),
            )
            for pace, at in ((old, position), (new, rescaled))
        }
        if fits[new][0] and fits[new] >= fits[old] and hasattr(scheduler, "lr_lambdas"):
            scheduler.last_epoch = rescaled
            return
        if not fits[old][0] or (not fits[old][1] and not hasattr(scheduler, "lr_lambdas")):
            warn(
                "The scheduler was stepped %d times per optimizer step and is now stepped %d times, and its schedule "
                "is not the saved one at either scale. It resumes at position %d: check the learning rate.",
                old, new, position,
            )  # fmt: skip
            return
    # A schedule of the same length under another global batch counts samples, and Accelerate's pace is right.
    counts_samples = None not in (batch_size, saved["batch_size"]) and batch_size != saved["batch_size"]
    if counts_samples and lengths == _lengths(state):
        return
    _set_pace(schedule, old)
    warn("The scheduler goes on at %d steps per optimizer step, as when it was saved, and not %d.", old, new)


def _position(scheduler: Any) -> int:
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's start at -1
        return int(scheduler.last_batch_iteration) + 1
    return int(getattr(scheduler, "last_epoch", 0))


def _lengths(state: dict[str, Any]) -> dict[str, int]:
    return {k: v for k, v in state.items() if type(v) is int and k not in ("last_epoch", "_step_count", "T_cur")}


def _curve(scheduler: Any, positions: list[int]) -> list[float | None]:
    """The factors of a schedule that is code. Others are all in their state, which a load replaces."""
    values: list[float | None] = []
    for inner in getattr(scheduler, "_schedulers", ()):
        values += _curve(inner, positions)
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        for position in positions:
            try:
                value = float(function(position))
            except Exception:  # a table of rates, say, need not reach that far
                value = math.nan
            values.append(value if math.isfinite(value) else None)
    return values


def _close(a: list[float | None], b: list[float | None]) -> bool:
    return len(a) == len(b) and all(
        x == y or (x is not None and y is not None and math.isclose(x, y, rel_tol=1e-6, abs_tol=1e-12))
        for x, y in zip(a, b, strict=True)
    )


def _replay(scheduler: Any, position: int, saved_class: str, warn: Callable[..., None]) -> None:
    """Another kind of scheduler cannot take the state, so it is stepped to the same point."""
    groups = scheduler.optimizer.param_groups
    saved_rates = [float(group["lr"]) for group in groups]
    for group, rate in zip(groups, getattr(scheduler, "_last_lr", saved_rates), strict=False):
        group["lr"] = rate
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping before the optimizer
        for _ in range(position - _position(scheduler)):
            scheduler.step()
    rates = [float(group["lr"]) for group in groups]
    warn("The scheduler was a %s and is now a %s. The learning rate goes from %s to %s.",
         saved_class, type(scheduler).__name__, saved_rates, rates)  # fmt: skip


def _set_pace(schedule: Schedule, pace: int | None) -> None:
    if schedule.wrapper is None:
        return
    for name in ("step", "_tiedsave_pace") if "_tiedsave_pace" in vars(schedule.wrapper) else ():
        del vars(schedule.wrapper)[name]
    if pace is not None:
        vars(schedule.wrapper).update(step=functools.partial(_paced_step, schedule.wrapper), _tiedsave_pace=pace)


def _paced_step(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.split_batches = True  # so that it steps once per call
    try:
        for _ in range(wrapper._tiedsave_pace if wrapper.gradient_state.sync_gradients else 1):
            if getattr(wrapper.scheduler, "_step_count", 0) <= getattr(wrapper.scheduler, "total_steps", math.inf):
                type(wrapper).step(wrapper, *args, **kwargs)
    finally:
        wrapper.split_batches = False
