"""Finds the frozen parameters that a checkpoint needs even with `trainable_only`: those that the run changes.

An EMA or a target network needs no gradient, and yet the script cannot build it again. There are three signs:

| a frozen parameter                                                | for example                         |
|-------------------------------------------------------------------|-------------------------------------|
| is in a frozen copy of a network that is trained                  | an EMA, MoCo's key encoder          |
| has changed since the run was first described, at the dry run     | a codebook that a forward pass sets |
| was loaded from a checkpoint                                      | either of those, after a resume     |
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import DescribedModel

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ELEMENTS_AT_ONCE = 1 << 20
_ODD_NUMBER = 0x2545F4914F6CDD1D
_NAMED_EMA = re.compile(r"(^|[._])ema($|[._])", re.IGNORECASE)


class _Fingerprint(NamedTuple):
    # The dtype, and the elements that this rank holds. Digests can be compared only where these are the same.
    form: Hashable
    digests: tuple[int, ...]


@dataclass
class _History:
    """What this rank knows of one model's frozen parameters, by name."""

    first_seen: dict[str, _Fingerprint] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)


# By the id of the live model, for as long as that lives.
_histories: dict[int, _History] = {}


def changing(model: DescribedModel, run: Sequence[DescribedModel]) -> set[str]:
    """The names of `model` that this rank knows of. `run` has all the models that are trained together. Local."""
    history = _history_of(model)
    history.changed |= _in_copies(model, run)
    fingerprints: dict[Hashable, _Fingerprint] = {}
    for name, tensor in model.tensors.items():
        if _is_frozen(tensor) and name not in history.changed:
            if tensor.key not in fingerprints:
                fingerprints[tensor.key] = _fingerprint(tensor)
            now, first = fingerprints[tensor.key], history.first_seen.get(name)
            if first is None or first.form != now.form:
                history.first_seen[name] = now
            elif first.digests != now.digests:
                history.changed.add(name)
    return set(history.changed)


def note_loaded(model: DescribedModel, tensors: Iterable[TensorSpec]) -> None:
    _history_of(model).changed.update(tensor.name for tensor in tensors if _is_frozen(tensor))


def forget(model: DescribedModel) -> None:
    """The values that the model has now are those that it starts from."""
    history = _history_of(model)
    history.first_seen.clear()
    history.changed.clear()


def _history_of(model: DescribedModel) -> _History:
    module = model.modules[""]
    if id(module) not in _histories:
        _histories[id(module)] = _History()
        weakref.finalize(module, _histories.pop, id(module))
    return _histories[id(module)]


def _is_frozen(tensor: TensorSpec) -> bool:
    """Quantized weights do not count, since nothing updates them in place."""
    return tensor.kind == "parameter" and not tensor.trainable and not tensor.problem


def _in_copies(model: DescribedModel, run: Sequence[DescribedModel]) -> set[str]:
    """A copy has the shapes of a trained network's parameters, in their order: of all, or of the trained ones."""
    trained = set()
    for other in run:
        for parameters in _networks(other, with_layers=True):
            if any(tensor.trainable for tensor in parameters):
                trained.add(tuple(tensor.shape for tensor in parameters))
                trained.add(tuple(tensor.shape for tensor in parameters if tensor.trainable))
    keys: set[Hashable] = set()
    for parameters in _networks(model, with_layers=False):
        if all(map(_is_frozen, parameters)) and tuple(tensor.shape for tensor in parameters) in trained:
            keys.update(tensor.key for tensor in parameters)
    return {name for name, tensor in model.tensors.items() if tensor.key in keys}


def _networks(model: DescribedModel, *, with_layers: bool) -> Iterator[list[TensorSpec]]:
    """The parameters of each module. A frozen layer looks like a copy of the next one, so layers can be left out."""
    for name, module in model.bare.named_modules():
        if with_layers or not _is_layer(name, module):
            yield [model.objects[id(param)] for param in module.parameters()]


def _is_layer(name: str, module: nn.Module) -> bool:
    if not name or _NAMED_EMA.search(name):
        return False
    is_in_a_list = any(word.isdigit() for word in name.split("."))
    holds_others = any(True for _ in module.children()) or isinstance(module, nn.ParameterList | nn.ParameterDict)
    return is_in_a_list or not holds_others


def _fingerprint(tensor: TensorSpec) -> _Fingerprint:
    pieces = [piece for piece in tensor.pieces if isinstance(piece.source, torch.Tensor)]
    form = (tensor.dtype, *(piece.span for piece in pieces))
    return _Fingerprint(form, tuple(_digest(piece.data) for piece in pieces))


def _digest(data: torch.Tensor) -> int:
    """A weighted sum of all the bits, made where the tensor is. A checksum would bring a frozen base to the CPU."""
    words = data.reshape(-1).contiguous().view(_INTEGERS.get(data.itemsize, torch.int64))
    places = torch.arange(1, min(len(words), _ELEMENTS_AT_ONCE) + 1, device=data.device)
    factors = (places * places * places * _ODD_NUMBER) | 1
    total = places.new_zeros(())
    for chunk in words.split(_ELEMENTS_AT_ONCE):
        total = total * _ODD_NUMBER + (chunk * factors[: len(chunk)]).sum()
    return int(total)
