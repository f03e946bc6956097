"""Checks a scheduler's file against the manifest and the live scheduler."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from dist_tiedsave.format.malformed import MAX_COUNT, decoding, require
from dist_tiedsave.format.run_state import SchedulerRecord
from dist_tiedsave.training.resume.checks.kinds import NUMBER, kind_of, require_same_kind

# Where a scheduler keeps its position, with what to add to that: DeepSpeed's start at -1.
_POSITIONS = {"last_batch_iteration": 1, "last_epoch": 0}
_RATES = ("base_lrs", "_last_lr", "min_lrs", "max_lrs")
# What torch's and DeepSpeed's schedulers may have as None in one run, and not in another.
_OPTIONAL = ("_last_lr", "_scale_fn_custom", "default_min_lr", "verbose")
# They divide by these.
_PERIODS = ("step_size", "T_max", "T_0", "T_i", "total_size")
_COUNTS = (*_POSITIONS, "_step_count", "T_cur", "num_bad_epochs", "cooldown_counter")


def check_scheduler_state(state: Any, saved: SchedulerRecord, scheduler: Any, path: Path) -> None:
    with decoding(path):
        require(isinstance(state, dict), "the scheduler's state", state, "a dict")
        _check_counts(state)
        _check_position(state, saved, scheduler)
        if type(scheduler).__name__ == saved.class_name:
            _check_against(state, scheduler)


def _check_counts(state: dict[str, Any]) -> None:
    for key in _COUNTS:
        if key in state and state[key] is not None:
            is_count = kind_of(state[key]) == NUMBER and -1 <= state[key] <= MAX_COUNT
            require(is_count, repr(key), state[key], f"a number from -1 to {MAX_COUNT}")


def _check_position(state: dict[str, Any], saved: SchedulerRecord, scheduler: Any) -> None:
    key = next((key for key in _POSITIONS if state.get(key) is not None), None)
    if key is None or not (saved.position or hasattr(scheduler, key)):
        return  # the manifest has 0 for a scheduler that wraps another, and has no position of its own
    if (position := int(state[key]) + _POSITIONS[key]) != saved.position:
        raise ValueError(f"it is at position {position}, and the manifest says {saved.position}")


def _check_against(state: dict[str, Any], scheduler: Any) -> None:
    """torch's load_state_dict makes each entry an attribute, whatever its name and its value."""
    live = scheduler.state_dict()
    is_torchs = type(scheduler).__module__.startswith(("torch.", "deepspeed."))
    for key in (*_POSITIONS, "base_lrs", "lr_lambdas", "_schedulers"):
        if key in live and key not in state:
            raise ValueError(f"it has no {key!r}")
    for key, value in state.items():
        require(isinstance(key, str), "a key", key, "text")
        if key not in live and (key == "optimizer" or callable(getattr(scheduler, key, None))):
            raise ValueError(f"it has an entry {key!r}, which is no part of a scheduler's state")
        if key in _POSITIONS or (is_torchs and (value is not None or key not in _OPTIONAL)):
            require_same_kind(value, live.get(key), repr(key))
        if is_torchs and kind_of(value) == NUMBER:
            require(not math.isnan(value), repr(key), value, NUMBER)
            require(key not in _PERIODS or value != 0, repr(key), value, "a number of steps")
    if is_torchs:
        _check_lists(state, scheduler)


def _check_lists(state: dict[str, Any], scheduler: Any) -> None:
    has_own_rates = None in (getattr(scheduler, "base_lrs", None) or ())  # the optimizer works them out
    for key in _RATES:
        rates = [rate for rate in state.get(key) or () if rate is not None or not has_own_rates]
        are_numbers = all(kind_of(rate) == NUMBER and not math.isnan(rate) for rate in rates)
        require(are_numbers, repr(key), state.get(key), "a list of numbers")
    functions = state.get("lr_lambdas", ())
    are_states = all(function is None or isinstance(function, dict) for function in functions)
    require(are_states, "'lr_lambdas'", functions, "a list of dicts and None")
    if "lr_lambdas" in state:
        require(len(functions) == len(state["base_lrs"]), "'lr_lambdas'", functions, "as long as 'base_lrs'")
    for inner_state, inner in zip(state.get("_schedulers", ()), getattr(scheduler, "_schedulers", ()), strict=False):
        require(isinstance(inner_state, dict), "an inner scheduler's state", inner_state, "a dict")
        _check_counts(inner_state)
        if inner_state.keys() == inner.state_dict().keys():  # or else it is of another class
            _check_against(inner_state, inner)
