"""The steps, in order, between the filling of a model and its post-hooks."""

from __future__ import annotations

import functools

import torch

from dist_tiedsave.core.ties import identity
from dist_tiedsave.engines.initial import InitialValues
from dist_tiedsave.engines.memory import NewMemory
from dist_tiedsave.layouts import is_transformers, layout_for
from dist_tiedsave.pipeline.load.load_plan import LoadPlan, _ModelLoad
from dist_tiedsave.pipeline.load.warm_start import buffers, weights
from dist_tiedsave.pipeline.load.warm_start.evidence import Emptied, Evidence
from dist_tiedsave.pipeline.load.warm_start.notes import Note, Notes
from dist_tiedsave.transfer.team import Team


def initialize_missing(team: Team, load_plan: LoadPlan, memory: NewMemory | None = None) -> None:
    """Has `load_plan` rebuild or name the garbage that it would leave in its models. Local.

    Call it on every rank, once the models are matched and before the plan is run. It changes nothing by itself.
    """
    for load in load_plan.models:
        evidence = Evidence(load.model, memory or NewMemory())
        load_plan.after.append(functools.partial(_complete, team, load_plan, load, evidence))


def _complete(team: Team, load_plan: LoadPlan, load: _ModelLoad, evidence: Evidence) -> None:
    """Collective."""
    model, notes = load.model, Notes()
    evidence.agree(team)
    initial = InitialValues(model, team.lead(_draw_seed))
    with team.ticking_while(lambda: 0, silent=True):
        buffers.complete(model, evidence, initial, notes)
        if evidence.emptied is Emptied.SURELY or evidence.memory.has_parameters():
            buffers.complete_attributes(model, initial, notes)
            _note_broken_ties(load, notes)
    weights.complete(team, load, load_plan.grown, evidence, initial, notes)
    notes.warn(team)
    evidence.close()


def _draw_seed() -> int:
    """It follows from the script's own seed, and leaves the script's random numbers as they would have been."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**62, (), device="cpu"))


def _note_broken_ties(load: _ModelLoad, notes: Notes) -> None:
    if not is_transformers(load.model.bare):
        return
    tensors, sources = load.model.tensors, load.offer.entries
    for alias, kept in layout_for(load.model.skeleton()).declared_ties().items():
        is_stored_once = alias in tensors and alias in sources and sources[alias] is sources.get(kept)
        if is_stored_once and identity(tensors[alias]) != identity(tensors[kept]):
            notes.add(Note.APART, f"{alias} to {kept}")
