"""Initializes the parameters and persistent buffers that the files lack, such as a new head."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.core import views
from dist_tiedsave.core.ties import identity
from dist_tiedsave.engines import uninitialized
from dist_tiedsave.engines.initial import InitialValues, placeholder_for
from dist_tiedsave.engines.stand_ins import Held
from dist_tiedsave.layouts import has_adapters, is_transformers
from dist_tiedsave.pipeline.load.adapted_base import plain_lora_matrices
from dist_tiedsave.pipeline.load.load_plan import _ModelLoad
from dist_tiedsave.pipeline.load.warm_start.evidence import Emptied, Evidence, can_be_read, own_values
from dist_tiedsave.pipeline.load.warm_start.notes import Note, Notes
from dist_tiedsave.transfer.team import Team


@dataclass
class _Contents:
    """What the tensors hold, by name. A rank sees only its own shards, so the ranks put theirs together."""

    wild: set[str] = field(default_factory=set)
    not_blank: set[str] = field(default_factory=set)


def complete(
    team: Team, load: _ModelLoad, grown: Collection[Hashable], evidence: Evidence, initial: InitialValues, notes: Notes
) -> None:
    """`grown` has the keys of the tensors whose first rows alone were filled. Collective.

    | a tensor that is                                            | is          |
    |-------------------------------------------------------------|-------------|
    | in memory that this load gave                               | initialized |
    | in a model that has its values                              | kept        |
    | wild or all zeros, in a model that was surely emptied       | initialized |
    | anything else in an emptied model, unless the script set it | named       |

    Ordinary values are never replaced, since the script may have loaded them from another checkpoint.
    """
    lacking = _lacking(load, grown, evidence.held)
    contents: _Contents = team.decide(_examine(team, lacking, evidence), _combine)
    pretrained = stored_elsewhere(load)
    unset = []
    for place in lacking:
        tensor, name = place.tensor, place.tensor.name
        is_blank = name not in contents.not_blank and not evidence.was_loaded(place.module)
        if evidence.memory.is_untouched(place.live):
            unset.append(place)
        elif tensor.problem:
            if getattr(place.live, "is_meta", False):
                notes.add(Note.ON_META, name)
        elif not evidence.emptied or tensor.kind == "packed":
            continue
        elif name in pretrained:
            if name in contents.wild or (is_blank and len(tensor.shape) > 1):
                notes.add(Note.DOUBTFUL, name)
        elif evidence.emptied is Emptied.SURELY and (name in contents.wild or is_blank) and tensor.key not in grown:
            unset.append(place)
        elif name in contents.wild or not evidence.is_written(place.live):
            notes.add(Note.DOUBTFUL, name)

    if team.decide(bool(unset), any):
        with load.model.filling():
            with team.ticking_while(lambda: 0, silent=True):
                _initialize(load, unset, initial, notes)
            team.barrier()  # the engine ends with collectives, which no rank may enter unless all will


def _lacking(load: _ModelLoad, grown: Collection[Hashable], held: Sequence[Held]) -> list[Held]:
    """Each tensor once, under its first name."""
    filled = {identity(tie[0]) for _, tie in load.offer.found if tie[0].key not in grown}
    filled |= {identity(tensor) for _, tensor in load.offer.unnamed}
    # A module with load code of its own may find its tensors under other names, and lists those that it does not find.
    absent = {*load.keys.missing, *load.offer.excused}
    filled |= {identity(t) for name, t in load.model.tensors.items() if load.code.takes(name) and name not in absent}
    lacking: dict[Hashable, Held] = {}
    for place in held:
        is_persistent = place.attribute not in non_persistent_buffers_of(place.module)
        if is_persistent and place.tensor.numel and identity(place.tensor) not in filled:
            lacking.setdefault(identity(place.tensor), place)
    return list(lacking.values())


def stored_elsewhere(load: _ModelLoad) -> set[str]:
    """The names of an adapter's base, and of what trainable_only left out. Noise is no value for those."""
    model, excused = load.model.bare, load.offer.excused
    if has_adapters(model):
        return excused
    excused = excused - plain_lora_matrices(model, excused)
    if not is_transformers(model):
        return excused
    from dist_tiedsave.layouts.transformers import TransformersLayout

    return excused - TransformersLayout(model).optional(excused)


def _examine(team: Team, lacking: Sequence[Held], evidence: Evidence) -> _Contents:
    contents = _Contents()
    if not evidence.emptied:
        return contents
    for place in lacking:
        name = place.tensor.name
        if evidence.memory.is_untouched(place.live) or not place.tensor.pieces:
            continue
        if evidence.is_written(place.live) or not can_be_read(place.tensor):
            contents.not_blank.add(name)
        if can_be_read(place.tensor):
            for values in own_values(place.tensor):
                if uninitialized.is_wild(values):
                    contents.wild.add(name)
                if not uninitialized.is_blank(values):
                    contents.not_blank.add(name)
                team.tick()
    return contents


def _combine(ranks: Sequence[_Contents]) -> _Contents:
    return _Contents(set().union(*(rank.wild for rank in ranks)), set().union(*(rank.not_blank for rank in ranks)))


def _initialize(load: _ModelLoad, unset: Sequence[Held], initial: InitialValues, notes: Notes) -> None:
    """Every rank makes the same whole tensors, a module at a time, and keeps its own pieces."""
    masters = load.plain_masters or {}
    by_module: dict[str, list[Held]] = {}
    for place in unset:
        by_module.setdefault(place.tensor.name.rpartition(".")[0], []).append(place)
    for owner, places in by_module.items():
        values = initial.of(owner, [place.attribute for place in places])
        for place in places:
            tensor, value = place.tensor, values.get(place.attribute)
            if value is None:
                notes.add(Note.UNSET, tensor.name)
            elif tensor.name not in load.offer.excused:
                notes.add(Note.INITIALIZED, tensor.name)
            value = placeholder_for(tensor) if value is None else value.to(tensor.dtype)
            views.write(tensor, value)
            if tensor.key in masters:
                views.write(masters[tensor.key], value)
