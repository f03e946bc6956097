"""Initializes what a load does not fill: non-persistent buffers, and the weights that the files lack.

A model that was built with its values keeps them. This is for one that was built on the meta device, where such
tensors are uninitialized: in memory that the script gave with `to_empty()`, or that the load gives (`unfilled.py`).
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.core import views
from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.ties import identity
from dist_tiedsave.engines.initial import InitialValues, draw_seed, placeholder_for
from dist_tiedsave.engines.memory import NewMemory, home_device
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.stand_ins import Held
from dist_tiedsave.layouts import has_adapters, is_transformers, layout_for
from dist_tiedsave.pipeline.load import uninitialized
from dist_tiedsave.pipeline.load.adapted_base import plain_lora_matrices
from dist_tiedsave.pipeline.load.load_plan import LoadPlan, ModelLoad
from dist_tiedsave.pipeline.load.unfilled import UNSET, Unfilled, initial_values
from dist_tiedsave.pipeline.load.uninitialized import Emptied, Evidence, Verdict, can_be_read, own_values
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.transfer.team import Team


class Note(enum.Enum):
    """A warning about tensors that the files do not fill, with a place for their names."""

    INITIALIZED = "The checkpoint lacks %s, which the model's own code has initialized. Train before you rely on them."
    UNSET = UNSET
    DOUBTFUL = (
        "The checkpoint has no values for %s, and the model looks as it does after to_empty(), so they may be "
        "uninitialized. They are left as they are. Unless your script has set them, set them after the load."
    )
    ON_META = "The checkpoint has no values for %s, which stay on the meta device. Load or set them before you go on."
    UNTIED = (
        "The config ties %s, but they are separate parameters here, and training will part them. to_empty() and "
        "init_empty_weights() undo ties: call tie_weights() after them, and before the model is sharded."
    )


class Notes:
    def __init__(self) -> None:
        self._names: list[tuple[Note, str]] = []

    def add(self, note: Note, name: str) -> None:
        self._names.append((note, name))

    def warn(self, team: Team) -> None:
        """Rank 0 gives one warning of each kind, for all ranks. Collective."""
        noted = dict.fromkeys(pair for pairs in team.gather(self._names) for pair in pairs)
        for note in Note:
            if names := [name for kind, name in noted if kind is note]:
                logger.warning(note.value, abbreviate(names))


def initialize_missing(team: Team, load_plan: LoadPlan) -> None:
    """Has `load_plan` initialize, or warn of, what it would leave uninitialized in its models. Local.

    Call it on every rank, once the models are matched and before the plan is run. It changes nothing by itself.
    """
    for load in load_plan.models:
        evidence = Evidence(load.model, NewMemory())
        load_plan.after.append(functools.partial(_complete, team, load_plan, load, evidence, None))


def run_in_new_memory(team: Team, load_plan: LoadPlan, opened: CheckpointReader, memory: NewMemory) -> None:
    """Runs the plan for one model, and initializes what it leaves. A refusal lets `memory` go. Collective."""
    (load,) = load_plan.models
    evidence = Evidence(load.model, memory)
    unfilled = Unfilled(team, load, memory) if team.decide(memory.has_any(), any) else None
    with ExitStack() as once_filled:
        load_plan.after.append(lambda: once_filled.callback(memory.keep))
        load_plan.after.append(functools.partial(_complete, team, load_plan, load, evidence, unfilled))
        load_plan.run(team, opened)
        if unfilled:
            unfilled.check(take_memory_back=once_filled.pop_all)


def _complete(team: Team, load_plan: LoadPlan, load: ModelLoad, evidence: Evidence, unfilled: Unfilled | None) -> None:
    """Runs between the filling of a model and its post-hooks. Collective."""
    model, notes = load.model, Notes()
    evidence.agree(team)
    initial = InitialValues(model, team.lead(draw_seed))
    with team.ticking_while(lambda: 0, silent=True):
        _complete_buffers(model, evidence, initial, notes)
        if evidence.emptied is Emptied.SURELY or evidence.memory.has_parameters():
            _complete_attributes(model, initial, notes)
            _note_broken_ties(load, notes)
    unset = _uninitialized_weights(team, load, load_plan.grown, evidence, notes)
    unset += unfilled.to_initialize() if unfilled else []
    if team.decide(bool(unset), any):
        with model.filling():
            with team.ticking_while(lambda: 0, silent=True):
                unknown = _initialize(load, unset, initial, notes)
            team.barrier()  # the engine ends with collectives, which no rank may enter unless all will
        for place in unknown:
            if unfilled:
                unfilled.leave_to_load_code(place)
            else:
                notes.add(Note.UNSET, place.tensor.name)
    notes.warn(team)
    evidence.close()


def _note_broken_ties(load: ModelLoad, notes: Notes) -> None:
    if not is_transformers(load.model.bare):
        return
    tensors, sources = load.model.tensors, load.offer.entries
    for alias, kept in layout_for(load.model.skeleton()).declared_ties().items():
        is_stored_once = alias in tensors and alias in sources and sources[alias] is sources.get(kept)
        if is_stored_once and identity(tensors[alias]) != identity(tensors[kept]):
            notes.add(Note.UNTIED, f"{alias} to {kept}")


def _complete_buffers(model: DescribedModel, evidence: Evidence, initial: InitialValues, notes: Notes) -> None:
    """Rebuilds the non-persistent buffers, such as rotary frequencies, which no checkpoint holds. Local.

    | a buffer that is               | where its module's code gives values     | where it gives none          |
    |--------------------------------|------------------------------------------|------------------------------|
    | in a model that has its values | kept                                     | kept                         |
    | in a model that was emptied    | rebuilt if invalid or zeros, else warned | a warning, unless it was set |

    An unclear buffer is rebuilt only if the model was surely emptied and the script has set none of the others, since
    that model cannot have worked as it was.
    """
    judged: list[tuple[Verdict, TensorSpec, torch.Tensor]] = []
    for owner, buffers in _buffers_to_check(model, evidence).items():
        values = initial.of(owner, buffers)
        for attribute, live in buffers.items():
            tensor, value = replace(describe_value(live), name=_joined(owner, attribute)), values.get(attribute)
            if can_be_read(tensor):
                ours, is_written = torch.cat(list(own_values(tensor))), evidence.is_written(live)
                if value is not None:
                    theirs = torch.cat([own for _, own in views.for_pieces(tensor, value)])
                    verdict = uninitialized.judge(ours, theirs, is_written=is_written)
                    judged.append((verdict, tensor, value))
                elif not is_written or uninitialized.looks_uninitialized(ours):
                    notes.add(Note.DOUBTFUL, tensor.name)

    # Zeros that match may be so by chance.
    script_sets_buffers = any(
        verdict is Verdict.INTENDED or (verdict is Verdict.SAME and not uninitialized.is_all_zero(value))
        for verdict, _, value in judged
    )
    to_rebuild = {Verdict.INVALID, Verdict.ZEROS}
    if evidence.emptied is Emptied.SURELY and not script_sets_buffers:
        to_rebuild.add(Verdict.UNCLEAR)
    for verdict, tensor, value in judged:
        if verdict in to_rebuild:
            views.write(tensor, value)
        elif verdict is not Verdict.SAME:
            notes.add(Note.DOUBTFUL, tensor.name)


def _complete_attributes(model: DescribedModel, initial: InitialValues, notes: Notes) -> None:
    """A tensor that is a plain attribute of its module stays on the meta device, even through `to_empty()`. Local."""
    for owner, module in model.modules.items():
        # One that needs a gradient is computed from parameters at each forward pass, as under weight_norm.
        attributes = [
            attribute
            for attribute, value in vars(module).items()
            if isinstance(value, torch.Tensor) and value.is_meta and not value.requires_grad
        ]
        if not attributes:
            continue
        values = initial.of(owner, attributes)
        for attribute in attributes:
            if attribute in values:
                vars(module)[attribute] = values[attribute].to(home_device(model), copy=True)
            else:
                notes.add(Note.ON_META, _joined(owner, attribute))


def _buffers_to_check(model: DescribedModel, evidence: Evidence) -> dict[str, dict[str, torch.Tensor]]:
    """Each buffer once, by module and attribute. They are looked up now, since load code may replace one."""
    found: dict[str, dict[str, torch.Tensor]] = {}
    seen = set()
    for owner, module in model.modules.items():
        for attribute, live in non_persistent_buffers_of(module).items():
            if evidence.emptied and not evidence.memory.gave(live) and live.numel() and id(live) not in seen:
                seen.add(id(live))
                found.setdefault(owner, {})[attribute] = live
    return found


def _joined(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute


@dataclass
class _Contents:
    """What the tensors hold, by name. A rank sees only its own shards, so the ranks put theirs together."""

    invalid: set[str] = field(default_factory=set)
    nonzero: set[str] = field(default_factory=set)


def _uninitialized_weights(
    team: Team, load: ModelLoad, grown: Collection[Hashable], evidence: Evidence, notes: Notes
) -> list[Held]:
    """The parameters and persistent buffers to initialize, of those that the files lack. Collective.

    | a tensor that is                                            | is          |
    |-------------------------------------------------------------|-------------|
    | in a model that has its values                              | kept        |
    | invalid or all zeros, in a model that was surely emptied    | initialized |
    | anything else in an emptied model, unless the script set it | warned of   |

    Ordinary values are never replaced, since the script may have loaded them from another checkpoint. `grown` has the
    keys of the tensors whose first rows alone were filled.
    """
    lacking = [place for place in _lacking(load, grown, evidence.held) if not evidence.memory.gave(place.live)]
    contents: _Contents = team.decide(_examine(team, lacking, evidence), _combine)
    pretrained = stored_elsewhere(load)
    unset = []
    for place in lacking:
        tensor, name = place.tensor, place.tensor.name
        is_invalid = name in contents.invalid
        is_zeros = name not in contents.nonzero and not evidence.was_loaded(place.module)
        may_initialize = evidence.emptied is Emptied.SURELY and tensor.key not in grown
        if tensor.problem:
            if getattr(place.live, "is_meta", False):
                notes.add(Note.ON_META, name)
        elif not evidence.emptied or tensor.kind == "packed":
            continue
        elif name in pretrained:
            if is_invalid or (is_zeros and len(tensor.shape) > 1):
                notes.add(Note.DOUBTFUL, name)
        elif (is_invalid or is_zeros) and may_initialize:
            unset.append(place)
        elif is_invalid or not evidence.is_written(place.live):
            notes.add(Note.DOUBTFUL, name)
    return unset


def _lacking(load: ModelLoad, grown: Collection[Hashable], held: Sequence[Held]) -> list[Held]:
    """The tensors that the load does not fill, each once and under its first name."""
    filled = {identity(tie[0]) for _, tie in load.offer.found if tie[0].key not in grown}
    filled |= {identity(tensor) for _, tensor in load.offer.unnamed}
    # A module with load code of its own may find its tensors under other names, and lists those that it does not find.
    absent = {*load.keys.missing, *load.offer.optional}
    filled |= {identity(t) for name, t in load.model.tensors.items() if load.code.takes(name) and name not in absent}
    lacking: dict[Hashable, Held] = {}
    for place in held:
        is_persistent = place.attribute not in non_persistent_buffers_of(place.module)
        if is_persistent and place.tensor.numel and identity(place.tensor) not in filled:
            lacking.setdefault(identity(place.tensor), place)
    return list(lacking.values())


def stored_elsewhere(load: ModelLoad) -> set[str]:
    """The names of an adapter's base, and of what trainable_only left out. Random values cannot stand in for those."""
    model, optional = load.model.bare, load.offer.optional
    if has_adapters(model):
        return optional
    optional = optional - plain_lora_matrices(model, optional)
    if not is_transformers(model):
        return optional
    from dist_tiedsave.layouts.transformers import TransformersLayout

    return optional - TransformersLayout(model).optional(optional)


def _examine(team: Team, lacking: Sequence[Held], evidence: Evidence) -> _Contents:
    contents = _Contents()
    if not evidence.emptied:
        return contents
    for place in lacking:
        name = place.tensor.name
        if not place.tensor.pieces:
            continue
        if evidence.is_written(place.live) or not can_be_read(place.tensor):
            contents.nonzero.add(name)
        if can_be_read(place.tensor):
            for values in own_values(place.tensor):
                if uninitialized.has_invalid_values(values):
                    contents.invalid.add(name)
                if not uninitialized.is_all_zero(values):
                    contents.nonzero.add(name)
                team.tick()
    return contents


def _combine(ranks: Sequence[_Contents]) -> _Contents:
    return _Contents(set().union(*(rank.invalid for rank in ranks)), set().union(*(rank.nonzero for rank in ranks)))


def _initialize(load: ModelLoad, unset: Sequence[Held], initial: InitialValues, notes: Notes) -> list[Held]:
    """Each rank keeps its own pieces. Returns the tensors that no initializer sets."""
    masters, unknown = load.plain_masters or {}, []
    for place, value in initial_values(initial, unset):
        tensor = place.tensor
        if value is None:
            unknown.append(place)
        elif tensor.name not in load.offer.optional:
            notes.add(Note.INITIALIZED, tensor.name)
        value = placeholder_for(tensor) if value is None else value.to(tensor.dtype)
        views.write(tensor, value)
        if tensor.key in masters:
            views.write(masters[tensor.key], value)
    return unknown
