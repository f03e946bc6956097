"""Loads a plain model's files into that model after PEFT has put its layers in: `peft_model.get_base_model()`.

Adapters are added before a model is sharded, and so before a warm start can load their base.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import nn

from dist_tiedsave.compat import peft
from dist_tiedsave.compat.modules import children_of
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Source, TensorSpec
from dist_tiedsave.engines.memory import meta_tensors
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.layouts import has_adapters, layout_for
from dist_tiedsave.layouts.plain import Layout, Matched


def layout_to_load(model: DescribedModel) -> Layout:
    is_adapted_base = peft.configs_of(model.bare) and not has_adapters(model.bare)
    return _AdaptedBaseLayout(model) if is_adapted_base else layout_for(model.skeleton())


def base_revision(model: nn.Module, hub_id: str) -> str | None:
    """The revision of `hub_id` that the adapters in a base model pin, if they do."""
    configs = {} if has_adapters(model) else peft.configs_of(model)
    pinned = (peft.pinned_revision(config, hub_id) for config in configs.values())
    return next(filter(None, pinned), None)


def plain_lora_matrices(model: nn.Module, names: Collection[str]) -> set[str]:
    """Those of `names` that need nothing from the base's files, whether or not they have values yet."""
    plain = {name for name, config in peft.configs_of(model).items() if peft.is_plain_lora(config)}
    return {name for name in names if peft.adapter_of_matrix(name) in plain}


class _AdaptedBaseLayout(Layout):
    """Asks the layout of a skeleton that has PEFT's layers taken out again.

    | a live name such as                      | gets                                                                |
    |------------------------------------------|---------------------------------------------------------------------|
    | `q_proj.base_layer.weight`               | the files' `q_proj.weight`                                          |
    | `lm_head.modules_to_save.default.weight` | `lm_head.weight` if it is on the meta device. Values may be trained |
    | `q_proj.lora_A.default.weight`           | nothing, and is not missed                                          |
    | any other of PEFT's                      | nothing, and is missing, since it may derive from the base          |
    """

    def __init__(self, model: DescribedModel) -> None:
        super().__init__(model.skeleton())
        self._as_it_stands = layout_for(self.model)
        self._on_meta = {place.name for place in meta_tensors(model)}
        # By its name in the plain model, each tensor's live name, and those of its copies.
        self._live_name: dict[str, str] = {}
        self._copies: dict[str, list[str]] = {}
        plain = model.skeleton()
        self._take_layers_out(plain, "", "")
        self._plain = layout_for(plain)

    def declared_ties(self) -> dict[str, str]:
        names, ties = self._live_name, self._plain.declared_ties()
        return {names[alias]: names[kept] for alias, kept in ties.items() if alias in names and kept in names}

    def stems(self) -> list[str]:
        return self._as_it_stands.stems()

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        pefts_names = live.keys() - self._live_name.keys()
        stored = [name for listing in listings.values() for name in listing.tensors]
        if any(name in pefts_names or peft.is_in_a_layer(name) for name in stored):
            return self._as_it_stands.match(listings, live)  # it was saved with PEFT's layers in it
        names = {plain: name for plain, name in self._live_name.items() if name in live}
        matched = self._plain.match(listings, {plain: replace(live[name], name=plain) for plain, name in names.items()})
        sources: dict[str, Source] = {}
        for plain, source in matched.sources.items():
            copies = self._on_meta.intersection(self._copies.get(plain, ()))
            sources |= dict.fromkeys((names[plain], *sorted(copies)), source)
        optional = {names[plain] for plain in matched.optional} | plain_lora_matrices(self.model, live)
        return replace(matched, sources=sources, optional=optional)

    def _take_layers_out(self, module: nn.Module, plain_prefix: str, live_prefix: str) -> None:
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            self._live_name[plain_prefix + name] = live_prefix + name
        children = children_of(module)
        for name, child in children.items():
            if child is None:
                continue
            plain, live = f"{plain_prefix}{name}.", f"{live_prefix}{name}."
            while inner := peft.inner_name(child):
                self._note_copies(child, plain, live)
                child, live = children_of(child)[inner], f"{live}{inner}."
            children[name] = child
            self._take_layers_out(child, plain, live)

    def _note_copies(self, layer: nn.Module, plain_prefix: str, live_prefix: str) -> None:
        for adapter, copy in children_of(layer).get(peft.COPIES, {}).items():
            for name in copy.state_dict():
                live = f"{live_prefix}{peft.COPIES}.{adapter}.{name}"
                self._copies.setdefault(plain_prefix + name, []).append(live)
