"""Compares a saved value with the live one that it is to replace."""

from __future__ import annotations

import numbers
from typing import Any

import numpy
import torch

from dist_tiedsave.format.malformed import require

NUMBER, SEQUENCE = "a number", "a list or a tuple"


def kind_of(value: Any) -> str | None:
    """None for None, and for objects of other classes."""
    if isinstance(value, numbers.Real | numpy.bool_) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return NUMBER
    if isinstance(value, list | tuple):
        return SEQUENCE
    if isinstance(value, dict):
        return "a dict"
    return "text" if isinstance(value, str) else None


def require_same_kind(saved: Any, live: Any, what: str) -> None:
    """Anything can replace a live value that is of no known kind."""
    if kind := kind_of(live):
        require(kind_of(saved) == kind, what, saved, kind)
    if kind == NUMBER:
        float(saved)  # raises for a whole number that no float can hold
