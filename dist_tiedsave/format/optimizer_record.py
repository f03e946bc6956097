"""groups.json: all of an optimizer's state but its tensors."""

from __future__ import annotations

import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.stored import DTYPES
from dist_tiedsave.format.data_record import Count, Positive
from dist_tiedsave.format.malformed import MAX_COUNT, decoding, require, require_count
from dist_tiedsave.format.text import record_bytes

GROUPS = "groups.json"
# Stock checkpoints do not record the class of an optimizer or a scheduler.
UNKNOWN_CLASS = ""
# The endings of the keys that go with a quantized moment's codes.
SCALES, LEVELS = ".scales", ".levels"
# State that is not element-wise was a plain tensor or a DTensor of one parameter, or was that of a flat buffer of many.
Alike = Literal["plain", "dtensor", "flat"]
_POSITION = "position:"
# torch's own limit.
_MAX_DIMENSIONS = 64
_STEP_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "cur_iter")
_SIGNED_COUNTERS = ("last_overflow_iter", "cur_hysteresis")
_SCALER_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def position_name(position: int) -> str:
    """Stands for a parameter that stock code saved with no name. A resume gives it one."""
    return f"{_POSITION}{position}"


def is_position(name: str) -> bool:
    return name.startswith(_POSITION)


class GroupRecord(msgspec.Struct, frozen=True):
    # Values here and below are tagged where JSON lacks their type.
    options: dict[str, Any]
    params: list[str]


class BlocksRecord(msgspec.Struct, frozen=True):
    """How a quantized moment's scales are laid out: see `core/quantized.py`."""

    block: Positive
    size: Positive
    offset: Count


class ParameterRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The state of one parameter."""

    # Of the parameter, or of its master weights.
    dtype: str
    # The dtype of each tensor, by its key in the state.
    tensors: dict[str, str]
    scalars: dict[str, Any]
    # By the key of each quantized moment.
    blocks: dict[str, BlocksRecord] = {}
    # The keys of the tensors that all ranks had alike beside their shards, each with its form.
    alike: dict[str, Alike] = {}


class OptimizerRecord(msgspec.Struct, frozen=True):
    class_name: str = msgspec.field(name="class")
    groups: list[GroupRecord]
    # The loss scale, and DeepSpeed's counts of steps and samples.
    counters: Any
    params: dict[str, ParameterRecord]

    def encode(self) -> bytes:
        return record_bytes(msgspec.to_builtins(self))


def decode_optimizer_record(raw: dict[str, Any], path: Path) -> OptimizerRecord:
    """Checks all that can be checked without the tensors and the live optimizer."""
    with decoding(path):
        record = msgspec.convert(raw, OptimizerRecord)
        _check_names(record)
        for group in record.groups:
            for key, value in group.options.items():
                _check_tagged(value, f"the option {key!r}")
        for name, state in record.params.items():
            _check_state(name, state)
        _check_counters(record.counters)
    return record


def _check_names(record: OptimizerRecord) -> None:
    grouped = Counter(name for group in record.groups for name in group.params)
    if repeated := [name for name, count in grouped.items() if count > 1]:
        raise ValueError(f"its groups list {abbreviate(repeated)} more than once")
    if ungrouped := [name for name in record.params if name not in grouped]:
        raise ValueError(f"it has state for {abbreviate(ungrouped)}, which no group lists")
    if any("params" in group.options for group in record.groups):
        raise ValueError("a group has an option called 'params'")


def _check_state(name: str, state: ParameterRecord) -> None:
    for dtype in (state.dtype, *state.tensors.values()):
        require(dtype in DTYPES, f"a dtype of {name}", dtype, "one that safetensors has")
    for key, value in state.scalars.items():
        require(key not in state.tensors, f"{key!r} of {name}", value, "a tensor or a scalar, not both")
        _check_tagged(value, f"{key!r} of {name}")
    for key, blocks in state.blocks.items():
        is_whole = {key, key + SCALES, key + LEVELS} <= state.tensors.keys() and blocks.offset < blocks.size
        require(is_whole, f"the blocks of {key!r} of {name}", blocks, "within a stripe, with their three tensors")
    if "step" in state.scalars:
        _check_number(state.scalars["step"], f"the step of {name}", most=MAX_COUNT)


def _check_counters(tagged: Any) -> None:
    _check_tagged(tagged, "a counter")
    counters = _tagged_dict(tagged, "'counters'")
    for key, value in counters.items():
        if key in _STEP_COUNTERS or key in _SIGNED_COUNTERS:
            require_count(value, f"the counter {key!r}", least=-MAX_COUNT if key in _SIGNED_COUNTERS else 0)
    if "cur_scale" in counters:
        _check_number(counters["cur_scale"], "the loss scale")
    # The state of a scaler that is turned off is empty.
    if "autocast_scaler" in counters and (scaler := _tagged_dict(counters["autocast_scaler"], "'autocast_scaler'")):
        for key in _SCALER_KEYS:
            _check_number(scaler.get(key), f"{key!r} of 'autocast_scaler'")


def _tagged_dict(value: Any, what: str) -> dict[str, Any]:
    require(isinstance(value, dict) and "dict" in value, what, value, "a tagged dict")
    return dict(value["dict"])


def _check_number(value: Any, what: str, *, most: float = sys.float_info.max) -> None:
    number: Any = value.get("tensor") if isinstance(value, dict) else value
    require(type(number) in (int, float) and 0 <= number <= most, what, value, f"a number from 0 to {most:.3g}")


def _check_tagged(value: Any, what: str) -> None:
    """Accepts only the forms that docs/format.md lists."""
    if isinstance(value, list):
        for item in value:
            _check_tagged(item, what)
    elif isinstance(value, float):
        require(math.isfinite(value), what, value, "finite, or tagged as a float")
    elif isinstance(value, dict):
        _check_tagged(_inside_tag(value, what), what)


def _inside_tag(value: dict[str, Any], what: str) -> list[Any]:
    """The values that a tag holds, which may be tagged themselves."""
    if value.keys() == {"tensor", "of", "ndim"}:
        number = value["tensor"]
        is_number = isinstance(number, int | float) or (isinstance(number, dict) and "float" in number)
        require(is_number and isinstance(value["of"], str), what, value, "a tensor of one number")
        require_count(value["ndim"], f"the 'ndim' in {what}", most=_MAX_DIMENSIONS)
        return [number]
    if value.keys() == {"tuple"} and isinstance(value["tuple"], list):
        return value["tuple"]
    if value.keys() == {"dict"} and isinstance(value["dict"], dict):
        return list(value["dict"].values())
    is_float = value.keys() == {"float"} and value["float"] in ("inf", "-inf", "nan")
    is_dtype = value.keys() == {"dtype"} and isinstance(value["dtype"], str)
    require(is_float or is_dtype, what, value, "tagged as a tuple, a dict, a float, a dtype or a tensor")
    return []
