"""Initializes what a load does not fill: non-persistent buffers, and the weights that the files lack.

A model that was built with its values keeps them. This is for one that was built on the meta device, where such
tensors are uninitialized: in memory that the load has given, or that the script gave with `to_empty()`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.core import views
from dist_tiedsave.core.errors import MismatchError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.ties import identity
from dist_tiedsave.engines.initial import InitialValues, placeholder_for
from dist_tiedsave.engines.memory import NewMemory, home_device
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.stand_ins import Held
from dist_tiedsave.layouts import has_adapters, is_transformers, layout_for
from dist_tiedsave.pipeline.load import uninitialized
from dist_tiedsave.pipeline.load.adapted_base import plain_lora_matrices
from dist_tiedsave.pipeline.load.load_plan import LoadPlan, ModelLoad
from dist_tiedsave.pipeline.load.uninitialized import Emptied, Evidence, Verdict, can_be_read, own_values
from dist_tiedsave.transfer.team import Team


class Note(enum.Enum):
    """A warning about tensors that the files do not fill, with a place for their names."""

    INITIALIZED = "The checkpoint lacks %s, which the model's own code has initialized. Train before you rely on them."
    UNSET = (
        "Neither the checkpoint nor the model's own code has values for %s. They are now NaN, or 0 if they are not "
        "floats. Set them after the load, or give their module a reset_parameters() that does."
    )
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


def initialize_missing(team: Team, load_plan: LoadPlan, memory: NewMemory | None = None) -> None:
    """Has `load_plan` initialize, or warn of, what it would leave uninitialized in its models. Local.

    Call it on every rank, once the models are matched and before the plan is run. It changes nothing by itself.
    """
    for load in load_plan.models:
        if memory and load.strict:
            _refuse_buffers_without_values(load, memory)
        evidence = Evidence(load.model, memory or NewMemory())
        load_plan.after.append(functools.partial(_complete, team, load_plan, load, evidence))


def _refuse_buffers_without_values(load: ModelLoad, memory: NewMemory) -> None:
    """A non-persistent buffer from the meta device has lost its values, unless some code of the model sets it again."""
    initial, unset, seen = InitialValues(load.model, seed=0), [], set[int]()
    for owner, module in load.model.modules.items():
        buffers = non_persistent_buffers_of(module)
        new = [name for name, live in buffers.items() if live.numel() and memory.is_untouched(live)]
        new = [name for name in new if id(buffers[name]) not in seen]
        seen.update(map(id, buffers.values()))
        if new and not load.code.may_set(owner):
            values = initial.of(owner, new)
            unset += [_joined(owner, name) for name in new if name not in values]
    if unset:
        raise MismatchError(
            f"Neither {load.where} nor the model's own code has values for {abbreviate(unset)}, on the meta device. "
            "Nothing was loaded. Set them before the load, or give their module a reset_parameters() that does. "
            "To set them afterwards, give strict=False."
        )


def _complete(team: Team, load_plan: LoadPlan, load: ModelLoad, evidence: Evidence) -> None:
    """Runs between the filling of a model and its post-hooks. Collective."""
    model, notes = load.model, Notes()
    evidence.agree(team)
    initial = InitialValues(model, team.lead(_draw_seed))
    with team.ticking_while(lambda: 0, silent=True):
        _complete_buffers(model, evidence, initial, notes)
        if evidence.emptied is Emptied.SURELY or evidence.memory.has_parameters():
            _complete_attributes(model, initial, notes)
            _note_broken_ties(load, notes)
    _complete_weights(team, load, load_plan.grown, evidence, initial, notes)
    notes.warn(team)
    evidence.close()


def _draw_seed() -> int:
    """The seed follows from the script's own. Drawing it leaves the script's random numbers as they would have been."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**62, (), device="cpu"))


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
    | in memory that this load gave  | rebuilt                                  | NaN, with a warning          |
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
            if evidence.memory.is_untouched(live):
                if value is None:
                    notes.add(Note.UNSET, tensor.name)
                views.write(tensor, placeholder_for(tensor) if value is None else value)
            elif can_be_read(tensor):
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
            may_be_unset = evidence.emptied or evidence.memory.is_untouched(live)
            if may_be_unset and live.numel() and id(live) not in seen:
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


def _complete_weights(
    team: Team, load: ModelLoad, grown: Collection[Hashable], evidence: Evidence, initial: InitialValues, notes: Notes
) -> None:
    """Initializes the parameters and persistent buffers that the files lack, such as a new head. Collective.

    | a tensor that is                                            | is          |
    |-------------------------------------------------------------|-------------|
    | in memory that this load gave                               | initialized |
    | in a model that has its values                              | kept        |
    | invalid or all zeros, in a model that was surely emptied    | initialized |
    | anything else in an emptied model, unless the script set it | warned of   |

    Ordinary values are never replaced, since the script may have loaded them from another checkpoint. `grown` has the
    keys of the tensors whose first rows alone were filled.
    """
    lacking = _lacking(load, grown, evidence.held)
    contents: _Contents = team.decide(_examine(team, lacking, evidence), _combine)
    pretrained = stored_elsewhere(load)
    unset = []
    for place in lacking:
        tensor, name = place.tensor, place.tensor.name
        is_invalid = name in contents.invalid
        is_zeros = name not in contents.nonzero and not evidence.was_loaded(place.module)
        may_initialize = evidence.emptied is Emptied.SURELY and tensor.key not in grown
        if evidence.memory.is_untouched(place.live):
            unset.append(place)
        elif tensor.problem:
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

    if team.decide(bool(unset), any):
        with load.model.filling():
            with team.ticking_while(lambda: 0, silent=True):
                _initialize(load, unset, initial, notes)
            team.barrier()  # the engine ends with collectives, which no rank may enter unless all will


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
        if evidence.memory.is_untouched(place.live) or not place.tensor.pieces:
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


def _initialize(load: ModelLoad, unset: Sequence[Held], initial: InitialValues, notes: Notes) -> None:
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
            elif tensor.name not in load.offer.optional:
                notes.add(Note.INITIALIZED, tensor.name)
            value = placeholder_for(tensor) if value is None else value.to(tensor.dtype)
            views.write(tensor, value)
            if tensor.key in masters:
                views.write(masters[tensor.key], value)
