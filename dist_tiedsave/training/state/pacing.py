"""Moves a scheduler by more or less than one step at a time, to keep its saved pace or to go on by samples."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from dist_tiedsave.core.patches import overriding
from dist_tiedsave.training.state.curves import takes_fractions

# By the id of each scheduler that `set_pace` has changed: its pace, and what undoes that.
_paced: dict[int, tuple[int, Callable[[], None]]] = {}


def pace(scheduler: Any, by: Fraction, *, done: Fraction, total: int) -> Callable[[], None]:
    """From now on each step() moves `by` steps, from `done` and no further than `total`. Returns what undoes that.

    A schedule that is a function of its position, as all of transformers' are, is put between two of its steps. Any
    other is stepped as often as whole steps have passed.
    """
    is_function = isinstance(scheduler, LambdaLR) and takes_fractions(scheduler) and pace_of(scheduler) is None
    position = Fraction(scheduler.last_epoch).limit_denominator() if is_function else done

    def step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal position
        if args or kwargs:
            stock(*args, **kwargs)  # it is stepped with a metric, at each evaluation
            return
        before, position = position, max(position, min(position + by, Fraction(total)))
        if is_function:
            scheduler.last_epoch = (int(position) if position.denominator == 1 else float(position)) - 1
            stock()
            return
        for _ in range(math.floor(position) - math.floor(before)):
            stock()

    return overriding(scheduler, step=step)


def pace_of(scheduler: Any) -> int | None:
    """What `set_pace` has given it."""
    return _paced[id(scheduler)][0] if id(scheduler) in _paced else None


def set_pace(scheduler: Any, steps: int | None) -> None:
    """From now on each step() moves it that many steps. None makes it as it was."""
    if id(scheduler) in _paced:
        _paced.pop(id(scheduler))[1]()
    if steps is None or steps == 1:
        return
    reference = weakref.ref(scheduler)

    def step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for _ in range(steps):
            if not _has_ended(reference()):
                stock(*args, **kwargs)

    _paced[id(scheduler)] = steps, overriding(scheduler, step=step)
    weakref.finalize(scheduler, _paced.pop, id(scheduler), None)


@contextmanager
def step_by_step(scheduler: Any) -> Iterator[None]:
    """Inside, each step() moves it one step."""
    steps = pace_of(scheduler)
    set_pace(scheduler, None)
    try:
        yield
    finally:
        set_pace(scheduler, steps)


def pace_of_wrapper(wrapper: Any) -> int | None:
    """What `set_pace_of_wrapper` has given it."""
    return vars(wrapper).get("_tiedsave_pace")  # type: ignore[no-any-return]


def set_pace_of_wrapper(wrapper: Any, steps: int | None) -> None:
    """As `set_pace` for Accelerate's wrapper, which by itself steps its scheduler once per process."""
    if "_tiedsave_pace" in vars(wrapper):
        del wrapper.step, wrapper._tiedsave_pace
    if steps is not None:
        vars(wrapper).update(step=functools.partial(_paced_step, wrapper), _tiedsave_pace=steps)


def _paced_step(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.split_batches = True  # so that it steps once per call
    try:
        # Inside a gradient accumulation the wrapper only counts the call, and must count it once.
        calls = wrapper._tiedsave_pace if wrapper.gradient_state.sync_gradients else 1
        for _ in range(calls):
            if not _has_ended(wrapper.scheduler):
                type(wrapper).step(wrapper, *args, **kwargs)
    finally:
        wrapper.split_batches = False


def _has_ended(scheduler: Any) -> bool:
    """OneCycleLR raises when it is stepped past its end."""
    return bool(getattr(scheduler, "_step_count", 0) > getattr(scheduler, "total_steps", math.inf))
