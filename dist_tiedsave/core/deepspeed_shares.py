"""Where DeepSpeed's model parallelism puts a rank's tensors. Live engines and their checkpoints say it alike.

AutoTP and AutoEP have *affine maps*, which say which elements of a tensor each rank has. Each piece of a map is a box,
with an offset and strides into the whole tensor (`source`) and into the rank's shard (`dest`).
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.slices import Block
from dist_tiedsave.core.spans import Span

# A tensor of one expert of a `deepspeed.moe` layer.
CLASSIC_EXPERT = re.compile(r"(?P<list>(?:.*\.)?deepspeed_experts)\.(?P<number>\d+)\.(?P<rest>.*)")


def stacked(name: str, shape: tuple[int, ...], first: int, count: int, half: int | None = None) -> Location:
    """Locates `count` experts from number `first` on, in a tensor that has one matrix for each expert.

    With `half`, each of those is the gate's matrix above the up projection's, and this is one of the two.
    """
    each = shape[1] * shape[2]
    if half is None:
        return Location(name, shape, (Block(Span(first * each, count * each)),))
    length, is_strided = each // 2, count > 1
    span = Span(first * each + half * length, length, count, each if is_strided else 0)
    return Location(name, shape, (Block(span, 0, length if is_strided else 0),))


def blocks_of(affine_map: Mapping[str, Any], rank: int) -> tuple[Block, ...] | None:
    """The blocks that a rank holds. None if one is multiplied by some factor, which no copy of bytes could undo."""
    pieces = affine_map["ranks"][rank]["pieces"]
    if any(piece.get("scale", 1) != 1 for piece in pieces):
        return None
    return tuple(block for piece in pieces if all(piece["shape"]) for block in _blocks(piece))


def fits_map(shape: tuple[int, ...], affine_map: Mapping[str, Any], rank: int) -> bool:
    """Whether a shard has the shape that the map says. Some layers inherit a map that is not how they were cut."""
    said = tuple(affine_map["ranks"][rank]["shard_shape"])
    return said == shape if len(said) == len(shape) else math.prod(said) == math.prod(shape)


def _blocks(piece: Mapping[str, Any]) -> Iterator[Block]:
    (source, source_strides), (dest, dest_strides) = piece["source"], piece["dest"]
    axes = [axis for axis in zip(piece["shape"], source_strides, dest_strides, strict=True) if axis[0] > 1]
    length = 1
    while axes and axes[-1][1:] == (length, length):  # the last axes make a run, as far as both sides are dense
        length *= axes.pop()[0]
    is_in_order = bool(axes) and min(axes[-1][1:]) >= length
    runs, source_step, dest_step = axes.pop() if is_in_order else (1, 0, 0)
    for index in itertools.product(*(range(size) for size, _, _ in axes)):
        start = source + sum(at * axis[1] for at, axis in zip(index, axes, strict=True))
        at_dest = dest + sum(at * axis[2] for at, axis in zip(index, axes, strict=True))
        yield Block(Span(start, length, runs, source_step), at_dest, dest_step)
