"""DeepSpeed's AutoEP, which replaces each layer of experts by one with other names and only this rank's experts.

The new layer has `router.gate` for the router, and `experts.w1`, `w3` and `w2` for the gate, up and down projections.
It does not remember the old names. So the model is built again on the meta device, and AutoEP is asked about that.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from dist_tiedsave.compat import deepspeed_parallel as upstream
from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.compat.initializers import build_again, is_inside_zero_init
from dist_tiedsave.compat.modules import children_of
from dist_tiedsave.compat.transformers import model_classes
from dist_tiedsave.core.deepspeed_shares import stacked
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.base import DEEPSPEED_EXPERTS, MARKED_EXPERTS, CannotLocateError
from dist_tiedsave.engines.zero import find_engines

_CORRECTION = "e_score_correction_bias"


class _Original(NamedTuple):
    """A layer as the model's class builds it."""

    names: upstream.ReplacedLayer
    shapes: dict[str, tuple[int, ...]]


_originals: weakref.WeakKeyDictionary[nn.Module, _Original] = weakref.WeakKeyDictionary()


class AutoEP:
    explains = (DEEPSPEED_EXPERTS, MARKED_EXPERTS)

    def shards(self, model: nn.Module) -> bool:
        classes = upstream.autoep_classes()
        return any(isinstance(module, classes) for module in model.modules())

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        classes = upstream.autoep_classes()
        layers = {name: module for name, module in modules.items() if isinstance(module, classes)}
        locations: dict[str, Location] = {}
        for name, layer in layers.items():
            locations |= _locate_layer(f"{name}." if name else "", layer, tensors)
        return locations if layers else None


def _locate_layer(prefix: str, layer: Any, tensors: Mapping[str, TensorSpec]) -> dict[str, Location]:
    if layer not in _originals:
        _find_originals(layer)
    (router, correction, shared, shared_gate, gate, down, up), shapes = _originals[layer]
    if gate is None or down is None:
        _refuse("experts that were a list of modules")
    experts = upstream.autoep_experts(layer)
    found = {}
    for matrix, name, half in (
        ("w1", gate, None if up else 0),
        ("w3", up or gate, None if up else 1),
        ("w2", down, None),
    ):
        _, rows, columns = shapes[name]
        if tensors[f"{prefix}experts.{matrix}"].shape != (len(experts), rows if half is None else rows // 2, columns):
            _refuse("experts that it has transposed")
        found[f"{prefix}experts.{matrix}"] = stacked(prefix + name, shapes[name], experts.start, len(experts), half)

    routers = {"gate.weight": f"{router}.weight", "gate.bias": f"{router}.bias"}
    routers[_CORRECTION] = f"{correction}.{_CORRECTION}" if correction else _CORRECTION
    # It may have the router under its old name too.
    for alias in (alias for alias, child in children_of(layer).items() if child is layer.router):
        for new, old in routers.items():
            if f"{prefix}{alias}.{new}" in tensors:
                found[f"{prefix}{alias}.{new}"] = Location(prefix + old)
    for new, old in (("shared_experts", shared), ("shared_experts_gate", shared_gate)):
        for name in (name for name in shapes if old and name.startswith(f"{old}.")):
            if (live := prefix + new + name.removeprefix(old)) in tensors and new != old:
                found[live] = Location(prefix + name)
    named = {location.name for location in found.values()}
    if lost := [name for name in shapes if prefix + name not in named and prefix + name not in tensors]:
        _refuse(f"layers that have lost their {lost[0]}")
    return found


def _find_originals(layer: nn.Module) -> None:
    """Fills in `_originals` for all layers of the model that `layer` belongs to."""
    engine = next(iter(find_engines(layer)), None)
    if engine is None or not isinstance(engine.module, model_classes()) or is_inside_zero_init():
        _refuse("a model that is not transformers', so that its own names for the experts are not known")
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            built = build_again(engine.module)
        replaced = upstream.replaced_layers(engine, built)
    except VersionError:
        raise
    except Exception as error:
        _refuse(f"a model that cannot be built again from its config ({error!r})")
    for name, names in replaced.items():
        shapes = {key: tuple(value.shape) for key, value in built.get_submodule(name).state_dict().items()}
        _originals[engine.module.get_submodule(name)] = _Original(names, shapes)
    if layer not in _originals:
        _refuse("layers that the model's config does not have")


def _refuse(what: str) -> NoReturn:
    raise CannotLocateError(f"{DEEPSPEED_EXPERTS} with {what}")
