"""Tells memory that nothing has set from values that somebody meant.

`to_empty()` leaves no mark on a tensor. What it gives is zeros, or whatever the memory held before: old values, and
the allocator's pointers, which read as subnormal, huge or NaN. So this weighs evidence, and the caller names to the
user whatever stays in doubt.
"""

from __future__ import annotations

import enum

import torch

_SUBNORMAL = torch.finfo(torch.float32).tiny
_HUGE_FLOAT = 1e15
_HUGE_INTEGER = 2**31
# Enough for a table that went through bfloat16, or was computed on another device.
_ROUNDING = 2**-6
# Fewer steps up or down than this agree with a pattern by chance.
_FEWEST_STEPS = 3


class Verdict(enum.Enum):
    """What a live buffer holds, beside what its module's code gives."""

    # The same values, but for rounding.
    RIGHT = enum.auto()
    # Values that no computation leaves, such as NaN.
    JUNK = enum.auto()
    # Zeros that the script did not write.
    BLANK = enum.auto()
    # The script wrote to it, or it rises and falls as the module's own does: rotary frequencies of another base.
    CHOSEN = enum.auto()
    # Ordinary numbers with no such likeness.
    UNCLEAR = enum.auto()


def judge(live: torch.Tensor, initial: torch.Tensor, *, is_written: bool) -> Verdict:
    """Both are flat and on the host."""
    initial = initial.to(live.dtype)
    ours, theirs = _as_numbers(live), _as_numbers(initial)
    if torch.allclose(ours, theirs, rtol=_ROUNDING if _is_inexact(live) else 0, atol=0, equal_nan=True):
        return Verdict.RIGHT
    if is_written:
        return Verdict.CHOSEN
    if has_junk(live) and not has_junk(initial):
        return Verdict.JUNK
    if not ours.any():
        return Verdict.BLANK
    return Verdict.CHOSEN if _has_pattern_of(ours, theirs, is_mask=live.dtype == torch.bool) else Verdict.UNCLEAR


def has_junk(buffer: torch.Tensor) -> bool:
    numbers = _as_numbers(buffer).abs()
    if buffer.dtype == torch.bool:
        return bool((numbers > 1).any())
    if _is_inexact(buffer):
        return bool((numbers.isnan() | ((numbers > 0) & (numbers < _SUBNORMAL))).any())
    return bool((numbers >= _HUGE_INTEGER).any())


def is_wild(weights: torch.Tensor) -> bool:
    """Whether no model could run on them. Trained weights do have subnormals, and a mask has its dtype's extremes."""
    if not weights.is_floating_point():
        return False
    numbers = _as_numbers(weights).abs()
    return bool((numbers.isnan() | ((numbers > _HUGE_FLOAT) & (numbers < torch.finfo(weights.dtype).max))).any())


def is_blank(weights: torch.Tensor) -> bool:
    return not (_as_numbers(weights).abs() >= _SUBNORMAL).any()


def _has_pattern_of(ours: torch.Tensor, theirs: torch.Tensor, *, is_mask: bool) -> bool:
    if is_mask:
        return True  # old memory is hardly ever made of the bytes 0 and 1 alone
    steps = theirs.diff().sign()
    agreement = ours.diff().sign() * steps
    return not (agreement < 0).any() and int((agreement > 0).sum()) >= _FEWEST_STEPS


def _is_inexact(values: torch.Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _as_numbers(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that has every operation, and that shows a bool's whole byte."""
    if values.dtype == torch.bool:
        return values.view(torch.uint8).float()
    if values.is_complex():
        return torch.view_as_real(values).reshape(-1)
    return values.float() if values.is_floating_point() and values.dtype.itemsize <= 4 else values.double()
