"""The private side of torch's learning-rate schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_tiedsave.compat.base import Mark

_HOME = "torch.optim.lr_scheduler"
_FORMULA = Mark("_get_closed_form_lr", _HOME)
_LAST_RATES = Mark("_last_lr", _HOME)
# Where a SequentialLR or a ChainedScheduler has its schedulers, and where its state has theirs.
INNER = "_schedulers"
_INNER = Mark(INNER, _HOME)


def check() -> None:
    _FORMULA.check()
    _LAST_RATES.check()
    _INNER.check()


def inner_schedulers(scheduler: Any) -> list[Any]:
    return list(_INNER.on(scheduler) or ())


def last_rates_in(state: Mapping[str, Any]) -> list[float]:
    """As `last_rates`, from a scheduler's state. Empty if that does not have them."""
    return [float(rate) for rate in state.get("_last_lr") or () if rate is not None]


def rates_by_formula(scheduler: Any) -> list[float] | None:
    """Each group's rate at the scheduler's position. None for one that can only go on from the rate before."""
    formula = _FORMULA.on(scheduler)
    return None if formula is None else list(formula())


def last_rates(scheduler: Any) -> list[float] | None:
    """What the scheduler last gave its groups, if it remembers. This is its own list, and not a copy."""
    rates: list[float] | None = _LAST_RATES.on(scheduler)
    return rates
