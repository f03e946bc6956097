"""Moves a scheduler by more or less than one step at a time, so that its curve goes on by samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from dist_tiedsave.core.patches import overriding
from dist_tiedsave.training.state.schedulers import takes_fractions


def pace(scheduler: Any, by: Fraction, *, done: Fraction, total: int) -> Callable[[], None]:
    """From now on each step() moves `by` steps, from `done` and no further than `total`. Returns what undoes that.

    A schedule that is a function of its position, as all of transformers' are, is put between two of its steps. Any
    other is stepped as often as whole steps have passed.
    """
    is_function = isinstance(scheduler, LambdaLR) and takes_fractions(scheduler)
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
