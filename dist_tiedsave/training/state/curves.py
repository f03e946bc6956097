"""Asks a scheduler where it stands and which rates it gives, without changing it."""

from __future__ import annotations

import copy
import dis
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from dist_tiedsave.compat.schedulers import INNER, inner_schedulers
from dist_tiedsave.training.state import rng

_STORES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
# The whole numbers in a scheduler's state that change as it is stepped.
_COUNTERS = ("last_epoch", "last_batch_iteration", "_step_count", "T_cur", "T_i", "num_bad_epochs", "cooldown_counter")


def position_of(scheduler: Any) -> int:
    """How often it has been stepped. A ChainedScheduler leaves the counting to those inside it."""
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's start at -1
        return int(scheduler.last_batch_iteration) + 1
    if not hasattr(scheduler, "last_epoch") and (inner := inner_schedulers(scheduler)):
        return position_of(inner[0])
    return int(getattr(scheduler, "last_epoch", 0))


def position_in(state: Mapping[str, Any]) -> int:
    """As `position_of`, from a scheduler's state."""
    if "last_batch_iteration" in state:
        return int(state["last_batch_iteration"]) + 1
    if "last_epoch" not in state and state.get(INNER):
        return position_in(state[INNER][0])
    return int(state.get("last_epoch", 0))


def lengths(state: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers of steps that shape a schedule, such as `T_max`, without those that say where it stands."""
    found = {key: value for key, value in state.items() if type(value) is int and key not in _COUNTERS}
    found |= {key: state[key] for key in ("milestones", "total_size") if key in state}
    return found | {INNER: [lengths(inner) for inner in state.get(INNER, ())]}


def factors(scheduler: Any, positions: Sequence[int], state: Mapping[str, Any] | None = None) -> list[float | None]:
    """Those of a schedule that is code, as they would be after a load of `state`. Other schedules have none."""
    values: list[float | None] = []
    inner_states = (state or {}).get(INNER, ())
    for number, inner in enumerate(inner_schedulers(scheduler)):
        values += factors(inner, positions, inner_states[number] if number < len(inner_states) else None)
    functions = getattr(scheduler, "lr_lambdas", ())
    if functions and not _keeps_state(functions[0]):
        function = _with_attributes(functions[0], next(iter((state or {}).get("lr_lambdas", ())), None))
        with rng.borrowed(rng.cpu_states()):
            values += [_factor(function, position) for position in positions]
    return values


def _with_attributes(function: Any, saved: Mapping[str, Any] | None) -> Any:
    """torch saves and loads the attributes of a schedule that is a callable object."""
    if not saved or isinstance(function, FunctionType):
        return function
    if isinstance(function, MethodType):
        return function  # its attributes are those of the class's function
    loaded = copy.copy(function)
    vars(loaded).update(saved)
    return loaded


def rates_at(scheduler: Any, position: int) -> list[float] | None:
    """The rates of the groups that have parameters, if it were stepped to `position`. None if it cannot be asked."""
    groups = [_copy_of_group(group) for group in scheduler.optimizer.param_groups]
    trial = _copy_for(scheduler, SimpleNamespace(param_groups=groups, step=None))
    if trial is None or position < position_of(scheduler):
        return None
    try:
        with rng.borrowed(rng.cpu_states()):
            step_to(trial, position)
    except Exception:  # it wants more of its optimizer than the groups
        return None
    return [float(group["lr"]) for group in groups if group["params"]]


def _copy_of_group(group: dict[str, Any]) -> dict[str, Any]:
    """A rate may be a tensor, which a scheduler fills in place."""
    return {**group, "lr": copy.deepcopy(group.get("lr"))}


def _copy_for(scheduler: Any, optimizer: Any) -> Any:
    """None for a class of the user's, whose step() may change more than the scheduler."""
    if not type(scheduler).__module__.startswith(("torch.", "deepspeed.")):
        return None
    if any(map(_keeps_state, getattr(scheduler, "lr_lambdas", ()))):
        return None
    inner = [_copy_for(other, optimizer) for other in inner_schedulers(scheduler)]
    if None in inner:
        return None
    copied = copy.copy(scheduler)
    vars(copied).update({"optimizer": optimizer, INNER: inner})
    return copied


def step_to(scheduler: Any, position: int) -> None:
    """Of all functions here, this alone changes the scheduler."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping before the optimizer
        for _ in range(position - position_of(scheduler)):
            scheduler.step()


def takes_fractions(scheduler: LambdaLR) -> bool:
    """A table of rates, for one, has none between two steps."""
    return all(not _keeps_state(function) and _factor(function, 0.5) is not None for function in scheduler.lr_lambdas)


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


def are_close(a: Sequence[float | None], b: Sequence[float | None]) -> bool:
    return len(a) == len(b) and all(
        x == y or (x is not None and y is not None and math.isclose(x, y, rel_tol=1e-6, abs_tol=1e-12))
        for x, y in zip(a, b, strict=True)
    )
