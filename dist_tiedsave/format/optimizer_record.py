"""groups.json: all of an optimizer's state but its tensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.format.text import json_bytes

GROUPS = "groups.json"
# Stock checkpoints do not record the class of an optimizer or a scheduler.
UNKNOWN_CLASS = ""
_POSITION = "position:"


def position_name(position: int) -> str:
    """Stands for a parameter that stock code saved with no name. A resume gives it one."""
    return f"{_POSITION}{position}"


def is_position(name: str) -> bool:
    return name.startswith(_POSITION)


class GroupRecord(msgspec.Struct, frozen=True):
    # Values here and below are tagged where JSON lacks their type.
    options: dict[str, Any]
    params: list[str]


class ParameterRecord(msgspec.Struct, frozen=True):
    """The state of one parameter."""

    # Of the parameter, or of its master weights.
    dtype: str
    # The dtype of each tensor, by its key in the state.
    tensors: dict[str, str]
    scalars: dict[str, Any]


class OptimizerRecord(msgspec.Struct, frozen=True):
    class_name: str = msgspec.field(name="class")
    groups: list[GroupRecord]
    # The loss scale, and DeepSpeed's counts of steps and samples.
    counters: Any
    params: dict[str, ParameterRecord]

    def encode(self) -> bytes:
        return json_bytes(msgspec.to_builtins(self))


def decode_optimizer_record(raw: dict[str, Any], path: Path) -> OptimizerRecord:
    try:
        return msgspec.convert(raw, OptimizerRecord)
    except msgspec.ValidationError as error:
        raise DamagedError(f"{path} is malformed ({error}). Restore it from a copy.") from error
