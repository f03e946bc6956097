"""The one load path: match names, refuse what does not fit, and only then fill the live pieces."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.opened import Opened
from dist_tiedsave.checkpoint.weights import UNLISTED
from dist_tiedsave.core.errors import MismatchError, TiedSaveError, UnsupportedError, some
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.stored import Stored, dtype_name
from dist_tiedsave.core.tensors import Source, Tensor, torch_dtype, whole
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.core.views import same_bytes
from dist_tiedsave.engines.model import Model, describe
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.transfer.host import wait_for_devices
from dist_tiedsave.transfer.scatter import fill
from dist_tiedsave.transfer.team import Team, meet


@dataclass
class Filling:
    """A load that has been checked and not yet done."""

    pairs: list[tuple[Source, Tensor]] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    # Run once the pieces are filled.
    after: list[Callable[[], None]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def run(self, team: Team, opened: Opened) -> None:
        """Collective."""
        for _, tensor in self.pairs:
            check(tensor)
        team.barrier()
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.filling())
            wait_for_devices(tensor for _, tensor in self.pairs)
            with opened.fetcher(team) as fetcher:
                fill(fetcher, self.pairs)
            opened.confirm_unchanged(team)
            # Engines end with collectives of their own, which no rank may enter unless all will.
            team.barrier()
        for step in self.after:
            step()


@contextmanager
def loading(call: str, path: Path, timeout: float) -> Iterator[Team]:
    """All ranks, once no save is in flight."""
    failure = None
    try:
        background.wait()
    except TiedSaveError as error:
        failure = error  # it may be rank 0's alone, so it is raised where all ranks hear of it
    with meet(call, path.name, timeout, alone=False) as team:
        if failure:
            raise failure
        yield team


def stems_in(folder: str, layout: Layout) -> list[str]:
    return [posixpath.join(folder, stem) for stem in layout.stems()]


def match_model(
    team: Team,
    opened: Opened,
    filling: Filling,
    model: Model,
    layout: Layout,
    *,
    folder: str = "",
    strict: bool = True,
    saved_masters: Mapping[Hashable, Stored] | None = None,
) -> None:
    """Adds a model to `filling`, or refuses it. Collective."""
    where = opened.source.path / folder
    if absent := [stem for stem in stems_in(folder, layout) if stem not in opened.listings]:
        raise MismatchError(f"{opened.source.path} has no {absent[0]}.safetensors. Is it a checkpoint of this model?")
    listings = {stem: opened.listings[posixpath.join(folder, stem)] for stem in layout.stems()}
    matched = layout.match(listings, model.tensors)
    sources, unexpected = dict(matched.sources), list(matched.unexpected)
    if unlisted := opened.listings.get(posixpath.join(folder, UNLISTED)):
        sources |= {name: source for name, source in unlisted.by_any_name().items() if name in model.tensors}
        unexpected += [name for name in unlisted.tensors if name not in model.tensors]
    partial = any(listing.partial for listing in listings.values())

    found: list[tuple[Source, list[Tensor]]] = []
    missing, misshapen, rivals = [], [], []
    for tie in find_ties(model.tensors.values()):
        offered = list(dict.fromkeys(sources[tensor.name] for tensor in tie if tensor.name in sources))
        if not offered:
            if not any(t.name in matched.optional or (partial and not t.trainable) for t in tie):
                missing.append(tie[0].name)
        elif wrong := [s for s in offered if s.shape != tie[0].shape and not tie[0].is_extra_state]:
            misshapen.append(f"{tie[0].name} is {wrong[0].shape} there and {tie[0].shape} here")
        else:
            found.append((offered[0], tie))
            rivals += [(offered[0], other) for other in offered[1:]]
    if misshapen or (strict and (missing or unexpected)):
        lists = {"Missing": missing, "Unexpected": unexpected, "Misshapen": misshapen}
        details = " ".join(f"{title}: {some(names)}." for title, names in lists.items() if names)
        raise MismatchError(
            f"{where} does not fit this model. {details} Nothing was loaded. Build the model as it was saved."
        )
    _refuse_different_values(team, opened, rivals, where)
    if team.rank == 0 and (missing or unexpected):
        logger.warning("%s: missing [%s], unexpected [%s].", where, some(missing), some(unexpected))

    masters = model.masters_to_fill()
    derived: dict[str, torch.Tensor] = {}
    for source, tie in found:
        filling.pairs += _pairs(source, tie, masters or {}, saved_masters or {}, derived)
    filling.models.append(model)
    filling.missing += missing
    filling.unexpected += unexpected
    if derived:
        filling.after.append(lambda: _hand_over(model, derived))
    if masters is None:
        filling.after.append(model.refresh_masters)


def _pairs(
    source: Source,
    tie: list[Tensor],
    masters: Mapping[Hashable, Tensor],
    saved_masters: Mapping[Hashable, Stored],
    derived: dict[str, torch.Tensor],
) -> Iterator[tuple[Source, Tensor]]:
    tensor = tie[0]
    if tensor.kind == "derived" and not tensor.sharding and not tensor.problem:
        value = torch.empty(source.shape, dtype=torch_dtype(source.dtype), device="cpu")
        derived.update((other.name, value) for other in tie)
        yield source, whole(tensor.name, value)
        return
    saved_master = saved_masters.get(tensor.key)
    # A model that trains in fp32 with no masters goes on from the masters of one that had them.
    best = saved_master if saved_master and dtype_name(tensor.dtype) != source.dtype else source
    # Offloaded names have a copy each, even when tied.
    is_fetched = any(not isinstance(piece.source, torch.Tensor) for piece in tensor.pieces)
    yield from ((best, target) for target in (tie if is_fetched else tie[:1]))
    # Stale masters would undo the load at the next step.
    for key in dict.fromkeys(other.key for other in tie):
        if master := masters.get(key):
            yield saved_master or source, replace(master, name=tensor.name)


def _refuse_different_values(team: Team, opened: Opened, rivals: Sequence[tuple[Source, Source]], where: Path) -> None:
    """Two names of one live tensor may both be in the files, but only with the same bytes."""
    stored = [(a, b) for a, b in rivals if isinstance(a, Stored) and isinstance(b, Stored)]
    team.agree({"the ties of the model": str([(a.name, b.name) for a, b in stored])})
    if not stored:
        return
    sums = opened.checksums(team, [Extent(s.file, s.offset, s.nbytes) for pair in stored for s in pair])
    for (a, b), crc_a, crc_b in zip(stored, sums[::2], sums[1::2], strict=True):
        if (a.dtype, crc_a) != (b.dtype, crc_b):
            raise MismatchError(
                f"{a.name} and {b.name} differ in {where}, but are one tied tensor in this model. "
                "Nothing was loaded. Build the model untied, or load it with from_pretrained."
            )


def _hand_over(model: Model, values: dict[str, torch.Tensor]) -> None:
    """Gives a module the entries that its state_dict() makes up, and checks that it took them."""
    for name, value in values.items():
        if model.tensors[name].is_extra_state:
            model.modules[name.rpartition(".")[0]].set_extra_state(value)
    others = {name: value for name, value in values.items() if not model.tensors[name].is_extra_state}
    if not others:
        return
    for name, value in others.items():
        for piece in model.tensors[name].pieces:
            piece.data.copy_(value)
    model.modules[""].load_state_dict(others, strict=False)
    now = describe(model.modules[""]).tensors
    for name, value in others.items():
        if not same_bytes(now[name], whole(name, value.to(now[name].dtype))):
            raise UnsupportedError(
                f"{name} is made by the model's state_dict(), and its load_state_dict() does not take it back. "
                "The model is now partly loaded: build it again from the files, as from_pretrained does."
            )
