"""The one load path: match names, refuse what does not fit, and only then fill the live pieces."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from dist_tiedsave.compat.peft import in_both_forms
from dist_tiedsave.core.errors import MismatchError, TiedSaveError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.stored import FP4, Stored, dtype_name
from dist_tiedsave.core.tensors import Source, TensorSpec, torch_dtype, whole
from dist_tiedsave.core.ties import Tie, find_ties
from dist_tiedsave.engines import adalora
from dist_tiedsave.engines.load_hooks import Keys
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.pipeline.export import frozen
from dist_tiedsave.pipeline.export.weights import UNLISTED
from dist_tiedsave.pipeline.load.own_code import OwnCode
from dist_tiedsave.pipeline.open.live_names import opened_stems, under_live_names
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.pipeline.reentry import not_reentrant
from dist_tiedsave.pipeline.save.background import wait_for_all
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.transfer.cpu_memory import wait_for_devices
from dist_tiedsave.transfer.scatter import fill
from dist_tiedsave.transfer.team import Team, meet


@dataclass
class Offer:
    """What the files have for one model."""

    # The ties that they have values for.
    found: list[tuple[Source, Tie]] = field(default_factory=list)
    missing: list[Tie] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # What is wrong with each name whose shape or dtype cannot be loaded.
    misshapen: dict[str, str] = field(default_factory=dict)
    misfits: list[tuple[Source, Tie]] = field(default_factory=list)
    # Every stored tensor, as a state dict would have it: by its live name, or else by its own.
    entries: dict[str, Source] = field(default_factory=dict)
    # The names that may be missing or unexpected.
    optional: set[str] = field(default_factory=set)
    # Pairs of stored tensors that are offered for one live tensor.
    duplicates: list[tuple[Source, Source]] = field(default_factory=list)
    # Live tensors that state_dict() does not name, each with what fills it.
    unnamed: list[tuple[Source, TensorSpec]] = field(default_factory=list)
    # What AdaLoRA keeps outside the state dict.
    allocators: dict[str, Stored] = field(default_factory=dict)

    def fits(self, prefix: str) -> bool:
        faults = [*(tensor.name for tie in self.missing for tensor in tie), *self.unexpected, *self.misshapen]
        return not any(name.startswith(prefix) for name in faults)


@dataclass
class ModelLoad:
    """One model's part of a load."""

    model: DescribedModel
    offer: Offer
    code: OwnCode
    where: Path
    strict: bool
    # The masters that no saved master fills, or None if the engine has to refresh its own.
    plain_masters: dict[Hashable, TensorSpec] | None
    keys: Keys = field(default_factory=Keys)
    # Where the entries are read to that the model's state_dict() makes up.
    derived: dict[str, torch.Tensor] = field(default_factory=dict)

    def refuse_misfit(self, load_plan: LoadPlan) -> None:
        """Raises MismatchError for a wrong shape, a module's refusal or, if `strict`, a name that has no match."""
        keys = self.keys
        keys.missing[:] = [name for name in keys.missing if name not in self.offer.optional]
        keys.unexpected[:] = [name for name in keys.unexpected if name not in self.offer.optional]
        misshapen = [fault for name, fault in self.offer.misshapen.items() if not self.code.takes(name)]
        is_fatal = bool(misshapen or keys.errors)

        def is_unmatched(keys: Keys) -> bool:
            return self.strict and (bool(keys.missing) if load_plan.may_drop else keys.has_unmatched)

        if is_unmatched(keys) and not is_fatal:
            keys = self.code.keys_after_post_hooks(keys)
        if is_fatal or is_unmatched(keys):
            lists = {"Missing": keys.missing, "Unexpected": keys.unexpected, "Misshapen": misshapen}
            lists["Refused by its module"] = [error.rstrip(". ") for error in keys.errors]
            details = " ".join(f"{title}: {abbreviate(names)}." for title, names in lists.items() if names)
            option = "" if is_fatal else f", or give {load_plan.not_strict} to load only what matches"
            raise MismatchError(
                f"{self.where} does not fit this model. {details} Nothing was loaded. "
                f"Build the model as it was saved{option}."
            )

    def finish(self, team: Team) -> None:
        """Runs the modules' own code and updates the master weights, once the pieces are filled. Collective."""
        frozen.note_loaded(self.model, (tensor for _, tie in self.offer.found for tensor in tie))
        self.code.hand_over(self.derived)
        self.code.run_post_hooks(self.keys)
        self.code.call_override()
        if self.plain_masters is None:
            self.model.refresh_masters()
        else:
            self.code.pass_changes_to(self.plain_masters)
        if team.rank == 0 and self.keys.has_unmatched:
            missing, unexpected = abbreviate(self.keys.missing), abbreviate(self.keys.unexpected)
            logger.warning("%s: missing [%s], unexpected [%s].", self.where, missing, unexpected)


@dataclass
class LoadPlan:
    """A load that has been checked and not yet done."""

    pairs: list[tuple[Source, TensorSpec]] = field(default_factory=list)
    models: list[ModelLoad] = field(default_factory=list)
    # Run once the pieces are filled.
    after: list[Callable[[], object]] = field(default_factory=list)
    # By their keys: the tensors of which only the first rows are filled, each with its saved shape, and those whose
    # shape has changed in another way, which are not filled.
    grown: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)
    reshaped: set[Hashable] = field(default_factory=set)
    # The caller's option for a load that takes what fits.
    not_strict: str = "strict=False"
    # Whether even a strict load may pass over stored tensors that a model has no place for.
    may_drop: bool = False

    @property
    def missing(self) -> list[str]:
        return [name for load in self.models for name in load.keys.missing]

    @property
    def unexpected(self) -> list[str]:
        return [name for load in self.models for name in load.keys.unexpected]

    def run(self, team: Team, opened: CheckpointReader) -> None:
        """Fills the live tensors. Collective."""
        for source, tensor in self.pairs:
            check(tensor)
            torch_dtype(source.dtype)  # an older torch lacks some, which must show before anything is written
        for load in self.models:
            load.code.make_room(strict=load.strict, not_strict=self.not_strict)
        team.barrier()
        with ExitStack() as stack:
            for load in self.models:
                stack.enter_context(load.model.filling())
            wait_for_devices(tensor for _, tensor in self.pairs)
            self._let_modules_adapt(team, opened)
            with opened.fetcher(team) as fetcher:
                fill(fetcher, self.pairs)
            opened.confirm_unchanged(team)
            # Engines end with collectives of their own, which no rank may enter unless all will.
            team.barrier()
        for step in self.after:
            step()
        for load in self.models:
            load.finish(team)

    def _let_modules_adapt(self, team: Team, opened: CheckpointReader) -> None:
        """The last point at which a load can be refused. If it is, on any rank, the modules are put back."""
        with ExitStack() as undo:
            for load in self.models:
                if load.code.adapting:
                    load.code.adapt(opened, load.offer.entries, load.keys, undo)
                    load.refuse_misfit(self)
            team.barrier()
            undo.pop_all()
        wait_for_devices(tensor for _, tensor in self.pairs)  # the modules' copies may still be queued


@contextmanager
def loading(call: str, path: Path, timeout: float) -> Iterator[Team]:
    """Waits for any save in flight, and then meets all ranks for a load. Collective."""
    failure = None
    try:
        wait_for_all()
    except TiedSaveError as error:
        failure = error  # it may be rank 0's alone, so it is raised where all ranks hear of it
    RETRY_DEADLINE.begin(timeout)
    with not_reentrant(call), meet(call, path.name, timeout, alone=False) as team:
        if failure:
            raise failure
        yield team


def match_model(
    team: Team,
    opened: CheckpointReader,
    load_plan: LoadPlan,
    model: DescribedModel,
    layout: Layout,
    *,
    folder: str = "",
    strict: bool = True,
    may_resize: bool = False,
    saved_masters: Mapping[Hashable, Stored] | None = None,
) -> None:
    """Adds a model to `load_plan`, or refuses it. Collective."""
    where = opened.source.path / folder
    opened, layout = under_live_names(opened, model, layout, folder)
    stems = [posixpath.join(folder, stem) for stem in opened_stems(opened.listings, folder, layout)]
    if absent := [stem for stem in stems if stem not in opened.listings]:
        raise MismatchError(f"{opened.source.path} has no {absent[0]}.safetensors. Is it a checkpoint of this model?")
    offer = _offer(opened, model, layout, folder)
    code = OwnCode(team, model, offer.fits)
    if may_resize:
        _allow_resizing(team, load_plan, model, offer, code)
    masters, saved_masters = model.masters_to_fill(), saved_masters or {}
    plain_masters = None if masters is None else {k: t for k, t in masters.items() if k not in saved_masters}
    load = ModelLoad(model, offer, code, where, strict, plain_masters)
    # A module that adapts lists its own missing and unexpected names as it loads.
    load.keys.missing += [tie[0].name for tie in offer.missing if not any(code.takes(t.name) for t in tie)]
    load.keys.unexpected += [name for name in offer.unexpected if not code.takes(name)]
    if not code.adapting:
        load.refuse_misfit(load_plan)
    _refuse_different_values(team, opened, offer.duplicates, where)

    for source, tie in offer.found:
        best = _most_precise(source, tie[0], saved_masters)
        offer.entries |= {tensor.name: best for tensor in tie}
        if streamed := [tensor for tensor in tie if not code.takes(tensor.name) and not tensor.is_elsewhere]:
            load_plan.pairs += _pairs(best, streamed, load.derived)
        # Stale masters would undo the load at the next step.
        for key in dict.fromkeys(tensor.key for tensor in tie):
            if masters and key in masters:
                load_plan.pairs.append((saved_masters.get(tie[0].key, source), replace(masters[key], name=tie[0].name)))
    load_plan.pairs += offer.unnamed
    if offer.allocators and not offer.misfits:
        _match_allocators(load_plan, model, offer.allocators)
    load_plan.models.append(load)


def _match_allocators(load_plan: LoadPlan, model: DescribedModel, stored: Mapping[str, Stored]) -> None:
    values = {name: torch.empty(s.shape, dtype=torch_dtype(s.dtype), device="cpu") for name, s in stored.items()}
    load_plan.pairs += [(stored[name], whole(name, value)) for name, value in values.items()]
    load_plan.after.append(lambda: adalora.restore_allocators(model, values))


def offer_for(opened: CheckpointReader, model: DescribedModel, layout: Layout) -> Offer | None:
    """What the files at the root have for the model. None if they are of another kind of model. Local."""
    opened, layout = under_live_names(opened, model, layout, "")
    try:
        return _offer(opened, model, layout, "") if opened.listings.keys() >= set(layout.stems()) else None
    except MismatchError:
        return None


def names_not_offered(opened: CheckpointReader, model: DescribedModel, layout: Layout) -> set[str]:
    """The live names that the files lack, or have in another shape. Local."""
    offer = offer_for(opened, model, layout)
    if offer is None:
        return set(model.tensors)
    return {*(tie[0].name for tie in offer.missing), *offer.misshapen}


def _allow_resizing(team: Team, load_plan: LoadPlan, model: DescribedModel, offer: Offer, code: OwnCode) -> None:
    """For a resume that is not strict: a grown embedding gets its saved rows, and other new shapes get nothing."""
    misfits = [(source, tie) for source, tie in offer.misfits if not code.takes(tie[0].name)]
    grown = _grown_with_vocabulary(model, misfits)
    offer.found += grown
    load_plan.grown |= {tensor.key: source.shape for source, tie in grown for tensor in tie}
    kept, lost = [], []
    for _, tie in misfits:
        fault = offer.misshapen.pop(tie[0].name)
        if tie[0].key in load_plan.grown:
            kept.append(fault)
        else:
            lost.append(fault)
            load_plan.reshaped.update(tensor.key for tensor in tie)
    if kept and team.rank == 0:
        logger.warning("The saved rows are loaded, and the new ones stay as they are: %s.", abbreviate(kept))
    if lost and team.rank == 0:
        logger.warning("These stay as the script built them, and get no optimizer state: %s.", abbreviate(lost))


def _grown_with_vocabulary(model: DescribedModel, misfits: Sequence[tuple[Source, Tie]]) -> list[tuple[Source, Tie]]:
    """The embeddings that have gained rows, and what has gained the same rows, such as the head and its bias.

    Only there does a row mean what it meant before. A wider layer or a higher LoRA rank is another parameter.
    """
    longer = [(source, tie) for source, tie in misfits if _has_gained_rows(source, tie)]
    vocabularies = {(source.shape[0], tie[0].shape[0]) for source, tie in longer if _is_embedding(model, tie)}
    return [(source, tie) for source, tie in longer if (source.shape[0], tie[0].shape[0]) in vocabularies]


def _has_gained_rows(source: Source, tie: Tie) -> bool:
    saved, live = source.shape, tie[0].shape
    if not isinstance(source, Stored) or not saved or len(saved) != len(live):
        return False
    return saved[0] < live[0] and saved[1:] == live[1:]


def _is_embedding(model: DescribedModel, tie: Tie) -> bool:
    owners = (model.modules.get(tensor.name.rpartition(".")[0]) for tensor in tie)
    return any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners)


def _offer(opened: CheckpointReader, model: DescribedModel, layout: Layout, folder: str) -> Offer:
    stems = opened_stems(opened.listings, folder, layout)
    listings = {stem: opened.listings[posixpath.join(folder, stem)] for stem in stems}
    matched = layout.match(listings, model.tensors)
    sources, offer = dict(matched.sources), Offer(unexpected=list(matched.unexpected), unnamed=matched.unnamed)
    stored = {name: source for listing in listings.values() for name, source in listing.by_any_name().items()}
    aliases = [alias for listing in listings.values() for alias in listing.ties if alias not in model.tensors]
    if unlisted := opened.listings.get(posixpath.join(folder, UNLISTED)):
        sources |= {name: source for name, source in unlisted.by_any_name().items() if name in model.tensors}
        offer.allocators = {name: s for name, s in unlisted.tensors.items() if adalora.is_allocator_state(name)}
        others = [name for name in unlisted.tensors if name not in offer.allocators]
        offer.unexpected += [name for name in others if name not in model.tensors]
        stored |= unlisted.tensors
    offer.entries = {name: stored[name] for name in (*offer.unexpected, *aliases) if name in stored} | sources
    # An export may have PEFT's layers merged and unmerged. A model takes one form, and has no use for the other.
    spare = in_both_forms(offer.entries) - model.tensors.keys()
    offer.optional = (set(aliases) - set(offer.unexpected)) | spare
    partial = any(listing.partial for listing in listings.values())

    for tie in find_ties(model.tensors.values()):
        offered = list(dict.fromkeys(sources[tensor.name] for tensor in tie if tensor.name in sources))
        if not offered:
            if any(t.name in matched.optional or (partial and not t.trainable) for t in tie):
                offer.optional.update(tensor.name for tensor in tie)
            else:
                offer.missing.append(tie)
        elif fault := next(filter(None, (_misfit(source, tie[0]) for source in offered)), None):
            offer.misshapen[tie[0].name] = fault
            offer.misfits.append((offered[0], tie))
        else:
            offer.found.append((offered[0], tie))
            offer.duplicates += [(offered[0], other) for other in offered[1:]]
    return offer


def _misfit(source: Source, tensor: TensorSpec) -> str | None:
    if tensor.is_extra_state:
        return None
    if source.shape != tensor.shape:
        return f"{tensor.name} is {source.shape} there and {tensor.shape} here"
    if (source.dtype == FP4) != (dtype_name(tensor.dtype) == FP4):
        return f"{tensor.name} is {source.dtype} there and {dtype_name(tensor.dtype)} here, and fp4 cannot be cast"
    return None


def _most_precise(source: Source, tensor: TensorSpec, saved_masters: Mapping[Hashable, Stored]) -> Source:
    """A model that trains in fp32 with no masters goes on from the masters of one that had them."""
    if dtype_name(tensor.dtype) == source.dtype:
        return source
    return saved_masters.get(tensor.key, source)


def _pairs(source: Source, tie: Tie, derived: dict[str, torch.Tensor]) -> list[tuple[Source, TensorSpec]]:
    tensor = tie[0]
    if tensor.kind == "derived" and not tensor.sharding and not tensor.problem:
        value = torch.empty(source.shape, dtype=torch_dtype(source.dtype), device="cpu")
        derived.update((other.name, value) for other in tie)
        return [(source, whole(tensor.name, value))]
    # Offloaded names have a copy each, even when tied.
    is_fetched = any(not isinstance(piece.source, torch.Tensor) for piece in tensor.pieces)
    return [(source, target) for target in tie] if is_fetched else [(source, tensor)]


def _refuse_different_values(
    team: Team, opened: CheckpointReader, duplicates: Sequence[tuple[Source, Source]], where: Path
) -> None:
    """Two names of one live tensor may both be in the files, but only with the same bytes."""
    stored = [(a, b) for a, b in duplicates if isinstance(a, Stored) and isinstance(b, Stored)]
    team.agree({"the ties of the model": str([(a.name, b.name) for a, b in stored])})
    if not stored:
        return
    sums = opened.checksums(team, [Extent(s.file, s.offset, s.nbytes) for pair in stored for s in pair])
    for (a, b), crc_a, crc_b in zip(stored, sums[::2], sums[1::2], strict=True):
        if (a.dtype, crc_a) != (b.dtype, crc_b):
            raise MismatchError(
                f"{a.name} and {b.name} differ in {where}, but are one tied tensor in this model. "
                "Nothing was loaded. Build the model untied, or on the meta device and load it before you make the "
                "optimizer, or load it with from_pretrained."
            )
