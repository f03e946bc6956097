"""Lets a module's own code work on whole tensors where the engine holds them in pieces, and takes its work back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import dtensor
from dist_tiedsave.compat.modules import BUFFERS, CHILDREN, PARAMETERS, buffers_of, children_of, parameters_of
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import copy_in, write
from dist_tiedsave.engines.load_hooks import Site
from dist_tiedsave.engines.model import DescribedModel, engine_of
from dist_tiedsave.engines.plain import Plain

_REGISTRIES = (PARAMETERS, BUFFERS, CHILDREN)


@dataclass(frozen=True)
class Held:
    """A parameter or buffer, at one of the places where a live module has it."""

    module: nn.Module
    attribute: str
    tensor: TensorSpec
    # What the module has there: it may be a shard, a placeholder or a stale view.
    live: Any
    # Whether `live` is not simply the tensor's values.
    is_in_pieces: bool

    @property
    def is_dtensor(self) -> bool:
        return dtensor.is_dtensor(self.live)


def held_by(model: DescribedModel, site: Site) -> list[Held]:
    """The tensors of a module and of those below it."""
    found = []
    for name, module in model.modules.items():
        prefix = f"{name}." if name else ""
        if not prefix.startswith(site.prefix):
            continue
        bare = _below(model.bare, name)
        own = dict((*parameters_of(module).items(), *buffers_of(module).items()))
        for attribute, value in (*parameters_of(bare).items(), *buffers_of(bare).items()):
            if value is None:
                continue
            tensor = replace(model.objects[id(value)], name=prefix + attribute)
            if value.is_meta and tensor.problem:
                tensor = model.tensors.get(tensor.name, tensor)  # only this knows where offloaded values are
            is_in_pieces = value.is_meta or engine_of(value) is not Plain or tensor.is_in_parts
            live = own.get(attribute, vars(module).get(attribute))
            found.append(Held(module, attribute, tensor, live, is_in_pieces and not tensor.problem))
    return found


def gathered_by_stock(model: DescribedModel, site: Site) -> set[int]:
    """The ids of the modules whose parameters are whole while stock runs this one's post-hooks."""
    found = {id(site.module)}
    for child in site.children():
        if model.engines.fsdp1.gathers_with_parent(child.wrapped):
            found |= gathered_by_stock(model, child)
    return found


@contextmanager
def standing_in(held: Sequence[Held], values: Mapping[Hashable, torch.Tensor]) -> Iterator[None]:
    """Inside, the modules have `values`, by key, in place of `held`. What these then hold is written to the pieces."""
    stand_ins: dict[Hashable, torch.Tensor] = {}
    restores = []
    try:
        for place in held:
            key = place.tensor.key
            if key not in stand_ins:
                stand_ins[key] = _like(place, values[key])
            restores.append(_swap(place, stand_ins[key]))
        yield
        results = [(place.tensor, getattr(place.module, place.attribute, None)) for place in held]
    finally:
        for restore in reversed(restores):
            restore()
    for tensor, result in results:
        if not isinstance(result, torch.Tensor) or tuple(result.shape) != tensor.shape:
            raise UnsupportedError(
                f"{tensor.name} is sharded or offloaded, so its module cannot change its shape while loading. "
                "Load the weights before you wrap the model."
            )
        write(tensor, result.detach())


def snapshot(site: Site, held: Sequence[Held]) -> Callable[[], None]:
    """Returns a function that puts back the attributes and the values that the modules of `site` have now."""
    modules = [inner.module for inner in site.walk()]
    registries = [vars(module)[name] for module in modules for name in _REGISTRIES]
    dicts = [(kept, dict(kept.items())) for kept in (*map(vars, modules), *registries)]
    # Code may resize a tensor in place, and a lazy parameter even changes its class.
    plain = [place.live for place in held if not place.is_in_pieces and isinstance(place.live, torch.Tensor)]
    views = [(live, type(live), live.data) for live in plain if _may_be_resized(live)]
    tensors = {place.tensor.key: place.tensor for place in held}.values()
    values = [(piece, piece.data.to("cpu", copy=True)) for tensor in tensors for piece in tensor.pieces]

    def restore() -> None:
        for kept, items in dicts:
            kept.clear()
            kept.update(items)
        for live, cls, data in views:
            live.data = data
            live.__class__ = cls
        for piece, value in values:
            copy_in(piece.data, 0, value.reshape(-1))

    return restore


def _may_be_resized(live: torch.Tensor) -> bool:
    return type(live) in (torch.Tensor, nn.Parameter) or nn.parameter.is_lazy(live)


def _below(root: nn.Module, name: str) -> nn.Module:
    """Not `get_submodule`, which goes through a class's own `__getattr__`."""
    module: Any = root
    for attribute in filter(None, name.split(".")):
        module = children_of(module)[attribute]
    assert isinstance(module, nn.Module)
    return module


def _like(place: Held, value: torch.Tensor) -> torch.Tensor:
    if isinstance(place.live, torch.Tensor) and not place.live.is_meta:
        value = value.to(place.live.device)
    return nn.Parameter(value, place.tensor.trainable) if place.tensor.is_parameter else value


def _swap(place: Held, stand_in: torch.Tensor) -> Callable[[], None]:
    """FSDP1 keeps a view among the module's plain attributes, where it would hide the stand-in."""
    attributes, name = vars(place.module), place.attribute
    registry = attributes[PARAMETERS if place.tensor.is_parameter else BUFFERS]
    before = [(kept, dict(kept.items())) for kept in (attributes, registry)]
    attributes.pop(name, None)
    registry[name] = stand_in

    def restore() -> None:
        for kept, items in before:
            if name in items:
                kept[name] = items[name]
            else:
                kept.pop(name, None)

    return restore
