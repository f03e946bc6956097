"""Fills one model with weights alone: what load_model does."""

from __future__ import annotations

import os
from pathlib import Path

from torch import nn

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.engines.memory import MetaTensor, NewMemory, meta_tensors
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.engines.untying import can_untie, untie
from dist_tiedsave.layouts import has_adapters
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.pipeline import joining
from dist_tiedsave.pipeline.export import frozen
from dist_tiedsave.pipeline.load.adapted_base import base_revision, layout_to_load
from dist_tiedsave.pipeline.load.load_plan import LoadPlan, loading, match_model, names_not_offered
from dist_tiedsave.pipeline.load.warm_start import run_in_new_memory, stored_elsewhere
from dist_tiedsave.pipeline.open.hub import locate
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.pipeline.open.weights import open_engines_copy, open_weights
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.transfer.team import Team


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, strict: bool, timeout: float) -> LoadPlan:
    """`path` may be a hub id. Returns the plan that was carried out. Collective."""
    with loading("load_model", disk.as_path(path), timeout) as team, NewMemory() as memory:
        described = joining.to_fill(team, describe(model, to_fill=True))
        layout = layout_to_load(described)
        source = locate(team, path, layout.stems(), base_revision(described.bare, str(path)))
        opened = _open_fullest_copy(team, source, described, layout)
        if _untie_what_differs(team, opened, described, layout, memory):
            described = joining.to_fill(team, describe(model, to_fill=True))
        if in_need := _in_need_of_memory(team, opened, described, layout):
            memory.give(described, in_need, layout.declared_ties())
            described = joining.to_fill(team, describe(model, to_fill=True))
        load_plan = LoadPlan()
        match_model(team, opened, load_plan, described, layout, strict=strict)
        run_in_new_memory(team, load_plan, opened, memory)
        if not any(listing.partial for listing in opened.listings.values()):
            frozen.forget(described)  # the script loads this base again when it resumes
        return load_plan


def _open_fullest_copy(team: Team, source: Path, model: DescribedModel, layout: Layout) -> CheckpointReader:
    """Opens the weight files, or the engine's own files beside them if those have more. Collective.

    Stock code often saves placeholders, or drops names, while the engine's files are whole. This does not wait for a
    refusal: `strict=False` refuses no missing name, and a refusal may be one rank's alone.
    """
    opened = open_weights(team, source, layout)
    if opened.manifest:
        return opened

    def lacking_in(copy: CheckpointReader) -> set[str]:
        names: set[str] = team.decide(names_not_offered(copy, model, layout), lambda ranks: set().union(*ranks))
        return names

    lacking = lacking_in(opened)
    engines_copy = open_engines_copy(team, source, opened, layout) if lacking else None
    if engines_copy is None:
        return opened
    still_lacking = lacking_in(engines_copy)
    if not still_lacking < lacking:
        return opened
    if team.rank == 0:
        logger.warning(
            "The weight files in %s have no values for %s, so the engine's own files there are loaded in their place.",
            source,
            abbreviate(sorted(lacking - still_lacking)),
        )
    return engines_copy


def _untie_what_differs(
    team: Team, opened: CheckpointReader, model: DescribedModel, layout: Layout, memory: NewMemory
) -> bool:
    """As from_pretrained does where the config ties two weights and the files have other values for each. Collective.

    T5's config always ties the head, and flan-t5 has one of its own. Returns whether the model has changed.
    """
    declared = {} if model.any_parallelism else layout.declared_ties()
    stored = opened.listings["model"].tensors if declared and "model" in opened.listings else {}
    both = [alias for alias, kept in declared.items() if alias in stored and kept in stored and alias in model.tensors]
    aliases: list[str] = team.decide(
        [alias for alias in both if can_untie(model, alias)], lambda ranks: sorted(set(ranks[0]).intersection(*ranks))
    )
    if not aliases:
        return False
    pairs = [stored[name] for alias in aliases for name in (alias, declared[alias])]
    sums = opened.checksums(team, [Extent(tensor.file, tensor.offset, tensor.nbytes) for tensor in pairs])
    differing = [alias for alias, own, kept in zip(aliases, sums[::2], sums[1::2], strict=True) if own != kept]
    memory.untied.update(differing)
    for alias in differing:
        if model.tensors[alias].key == model.tensors[declared[alias]].key:
            untie(model, alias, memory.at_exit)
    if differing and team.rank == 0:
        logger.warning(
            "The config ties %s, which the files have apart. It is now a parameter of its own.", abbreviate(differing)
        )
    return bool(differing)


def _in_need_of_memory(team: Team, opened: CheckpointReader, model: DescribedModel, layout: Layout) -> list[MetaTensor]:
    """All that is on the meta device, but for an adapter's base and what trainable_only left out. Collective."""
    places = meta_tensors(model)
    is_partial = has_adapters(model.bare) or any(listing.partial for listing in opened.listings.values())
    if not team.decide(is_partial and bool(places), any):
        return places
    trial = LoadPlan()
    match_model(team, opened, trial, model, layout, strict=False)
    left_out = stored_elsewhere(trial.models[0])
    return [place for place in places if place.name not in left_out]
