"""Simplifies the conversions of a layout before they are planned.

Conversions that feed one another are joined, so that the transfer only meets conversions of tensors that have pieces.
A merged layer of experts is such a chain: the files' experts are fused, merged with their adapter, and split again.

A conversion that only cuts is not run. Each output is then a range of an input, such as one expert's matrix.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from dist_tiedsave.core.placement import Sharded
from dist_tiedsave.core.sharding import Range, Striped
from dist_tiedsave.core.tensors import Conversion, Piece, TensorSpec, Values
from dist_tiedsave.core.views import blocks

Step = Conversion[TensorSpec]


def join_chains(tensors: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Gives one conversion to all tensors whose chains have a step in common, so that the step runs once."""
    chain_of: dict[Step, list[Step]] = {}
    for tensor in tensors:
        if tensor.conversion and tensor.conversion not in chain_of:
            own = list(_steps(tensor.conversion))
            earlier = [step for shared in own for step in chain_of.get(shared, ())]
            chain = list(dict.fromkeys([*earlier, *own]))
            chain_of |= dict.fromkeys(chain, chain)
    outputs: dict[Step, list[TensorSpec]] = {}
    for tensor in tensors:
        if tensor.conversion and len(chain_of[tensor.conversion]) > 1:
            outputs.setdefault(chain_of[tensor.conversion][0], []).append(tensor)
    joined: dict[TensorSpec, TensorSpec] = {}
    for first, made in outputs.items():
        conversion = _as_one(chain_of[first], made)
        joined |= {tensor: replace(tensor, conversion=conversion, output=None) for tensor in made}
    return [joined.get(tensor, tensor) for tensor in tensors]


def _steps(last: Step) -> Iterator[Step]:
    """Each step comes after those that feed it."""
    for tensor in last.inputs.values():
        if tensor.conversion:
            yield from _steps(tensor.conversion)
    yield last


def _as_one(steps: Sequence[Step], outputs: Sequence[TensorSpec]) -> Step:
    # A step may change its inputs in place, so each has its own, even where two read one tensor.
    inputs: dict[str, TensorSpec] = {}
    labels: dict[tuple[Step, str], str] = {}
    for number, step in enumerate(steps):
        for name, tensor in step.inputs.items():
            if tensor.conversion is None:
                label = labels[step, name] = f"{name} (step {number})" if name in inputs else name
                inputs[label] = replace(tensor, name=label)
    wanted = [*(tensor for step in steps for tensor in step.inputs.values() if tensor.conversion), *outputs]

    def run(values: Values) -> Values:
        uses = Counter((tensor.conversion, tensor.name_in_conversion) for tensor in wanted)
        made: dict[Step | None, Values] = {}

        def take(tensors: dict[str, TensorSpec]) -> Values:
            """Forgets each value at its last use, or a chain would hold its layer once for each step."""
            taken = {}
            for name, tensor in tensors.items():
                step, output = tensor.conversion, tensor.name_in_conversion
                uses[step, output] -= 1
                value = made[step][output].clone() if uses[step, output] else made[step].pop(output)
                taken[name] = value.to(tensor.dtype)
            return taken

        for step in steps:
            given = {name: values.pop(labels[step, name]) for name in step.inputs if (step, name) in labels}
            given |= take({name: tensor for name, tensor in step.inputs.items() if tensor.conversion})
            made[step] = step.run(given)
        return take({tensor.name: tensor for tensor in outputs})

    return Conversion(inputs, run)


def without_conversion(tensor: TensorSpec) -> TensorSpec:
    """An output that is only a range of an input is read from there, so that no rank needs that input whole."""
    conversion = tensor.conversion
    if conversion is None or not conversion.ranges:
        return tensor
    inputs = conversion.inputs.values()
    if any(source.problem or (source.pieces and callable(source.pieces[0].source)) for source in inputs):
        return tensor  # what is offloaded would be fetched again for each range
    name, first = conversion.ranges[tensor.name_in_conversion]
    return range_of(conversion.inputs[name], first, tensor)


def range_of(tensor: TensorSpec, first: int, like: TensorSpec) -> TensorSpec:
    """The elements from `first` on, with the name, the shape and the dtype of `like`."""
    pieces = tuple(
        Piece(span._replace(start=span.start - first), _elements(piece, before, span.size))
        for piece in tensor.pieces
        for span, before in piece.span.clip(first, first + like.numel)
    )
    placement = tensor.placement
    if isinstance(placement, Sharded):
        whole = placement.sharding
        if isinstance(whole, Striped):
            placement = Sharded(Striped(like.numel, whole.parts, whole.size, whole.offset + first), placement.index)
        else:
            placement = Sharded(Range(whole, first, like.numel), placement.index)
    return TensorSpec(like.name, like.dtype, like.shape, pieces, placement, like.key, like.kind)


def _elements(piece: Piece, low: int, count: int) -> torch.Tensor | functools.partial[torch.Tensor]:
    """Returns a view if the elements have one, and otherwise a function that copies them."""
    views = list(blocks(piece.data, low, low + count))
    return views[0] if len(views) == 1 else functools.partial(_concatenated, views)


def _concatenated(views: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([view.reshape(-1) for view in views])
