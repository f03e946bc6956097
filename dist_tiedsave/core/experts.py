"""The names and the layout of DeepSpeed's experts, which live engines and their checkpoints have alike."""

from __future__ import annotations

import re

from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.slices import Block
from dist_tiedsave.core.spans import Span

# A tensor of one expert of a `deepspeed.moe` layer.
CLASSIC_EXPERT = re.compile(r"(?P<list>(?:.*\.)?deepspeed_experts)\.(?P<number>\d+)\.(?P<rest>.*)")


def stacked(name: str, shape: tuple[int, ...], first: int, count: int, half: int | None = None) -> Location:
    """`count` experts from number `first` on, in a tensor that has one matrix for each expert.

    With `half`, each of those is the gate's matrix above the up projection's, and this is one of the two.
    """
    each = shape[1] * shape[2]
    if half is None:
        return Location(name, shape, (Block(Span(first * each, count * each)),))
    length, is_strided = each // 2, count > 1
    span = Span(first * each + half * length, length, count, each if is_strided else 0)
    return Location(name, shape, (Block(span, 0, length if is_strided else 0),))
