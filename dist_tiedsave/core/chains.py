"""Joins conversions that feed one another, so that the transfer only meets conversions of tensors that have pieces.

A merged layer of experts is such a chain: the files' experts are fused, merged with their adapter, and split again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dist_tiedsave.core.tensors import Conversion, TensorSpec, Values

Step = Conversion[TensorSpec]


def join_chains(tensors: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The same tensors. Those whose chains have a step in common get one conversion, so that the step runs once."""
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
        conversion = _joined(chain_of[first], made)
        joined |= {tensor: replace(tensor, conversion=conversion, output=None) for tensor in made}
    return [joined.get(tensor, tensor) for tensor in tensors]


def _steps(last: Step) -> Iterator[Step]:
    """Each step comes after those that feed it."""
    for tensor in last.inputs.values():
        if tensor.conversion:
            yield from _steps(tensor.conversion)
    yield last


def _joined(steps: Sequence[Step], outputs: Sequence[TensorSpec]) -> Step:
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
