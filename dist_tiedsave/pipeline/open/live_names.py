"""Picks a model's sets among the opened ones, also where they hold its state dict and not its own layout."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace

from dist_tiedsave.core.names import WRAPPER_ATTRIBUTES, model_names_for
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.layouts import has_adapters
from dist_tiedsave.layouts.plain import Layout, Matched
from dist_tiedsave.pipeline.open.reader import CheckpointReader


class _StateDictLayout(Layout):
    """Engines leave out the frozen base of a PEFT model, and do not always say so."""

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        matched = super().match(listings, live)
        if not has_adapters(self.model):
            return matched
        return replace(matched, optional={name for name, tensor in live.items() if not tensor.trainable})


def opened_stems(opened: Iterable[str], folder: str, layout: Layout) -> list[str]:
    """The stems of the sets that `layout` loads for the model in `folder`, relative to that folder."""
    prefix = posixpath.join(folder, "")
    return layout.stems_among([stem.removeprefix(prefix) for stem in opened if stem.startswith(prefix)])


def under_live_names(
    opened: CheckpointReader, model: DescribedModel, layout: Layout, folder: str
) -> tuple[CheckpointReader, Layout]:
    """Takes wrappers' prefixes off the set `model`, and picks that set if all its names are the model's own."""
    stem = posixpath.join(folder, "model")
    if stem not in opened.listings:
        return opened, layout
    listing = _without_wrappers(opened.listings[stem], model)
    if "model" not in layout.stems() and listing.tensors.keys() <= model.tensors.keys():
        layout = _StateDictLayout(layout.model)
    return replace(opened, listings={**opened.listings, stem: listing}), layout


def _without_wrappers(listing: Listing, model: DescribedModel) -> Listing:
    """Stock Accelerate saves the names of the prepared model, such as DDP's `module.`."""
    stored = [*listing.tensors, *listing.ties]
    if not any(f"{word}." in name for name in stored if name not in model.tensors for word in WRAPPER_ATTRIBUTES):
        return listing
    name_of = model_names_for(stored, model.tensors)
    tensors = {name_of[name]: replace(tensor, name=name_of[name]) for name, tensor in listing.tensors.items()}
    return replace(listing, tensors=tensors, ties={name_of[a]: name_of[kept] for a, kept in listing.ties.items()})
