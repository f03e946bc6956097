"""The collective in which ranks that hold different tensors learn the whole model's."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import nn

from dist_tiedsave.core import views
from dist_tiedsave.core.catalog import Facts, Listed, Member, Row, merge
from dist_tiedsave.core.placement import Sharded, Share
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.shares import by_name
from dist_tiedsave.core.slices import Nested
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.transfer.team import Team

T = TypeVar("T")

_ALL_RANKS = "all ranks"


def decide_by_kind(team: Team, value: T, rule: Callable[[list[T], list[int]], Any]) -> Any:
    """As `team.decide`, but of the ranks whose values print alike only the first sends its own. Collective.

    `rule` gets those values, and for each rank the number of its value.
    """

    def sort(digests: list[bytes]) -> tuple[list[int], list[int]]:
        firsts: dict[bytes, int] = {}
        for rank, digest in enumerate(digests):
            firsts.setdefault(digest, rank)
        numbers = {digest: number for number, digest in enumerate(firsts)}
        return list(firsts.values()), [numbers[digest] for digest in digests]

    senders, kinds = sort(team.gather(hashlib.sha256(repr(value).encode()).digest()))
    senders = team.broadcast(senders)
    values = team.gather(value if team.rank in senders else None)
    return team.lead(lambda: rule([cast(T, values[rank]) for rank in senders], kinds))


def to_write(team: Team, tensors: Iterable[TensorSpec], embeddings: Collection[str] = ()) -> list[TensorSpec]:
    """The tensors of all ranks, for a save. Each element is in a piece of just one rank. Collective."""

    def place(tensor: TensorSpec, listed: Listed) -> TensorSpec:
        nested = Nested(tensor.numel, team.size, tuple(listed.slices))
        own = {piece.span: piece for piece in tensor.pieces}
        pieces = tuple(own[span] for span in nested.spans(team.rank))
        return replace(tensor, pieces=pieces, placement=Sharded(nested, ShardIndex(_ALL_RANKS, team.rank)))

    return _joined(team, tensors, embeddings, place, compare=True)


def to_fill(team: Team, model: DescribedModel) -> DescribedModel:
    """`model` with the tensors of other ranks too, which have no pieces here. Collective."""
    if model.split is None:
        return model
    tensors = _joined(team, model.tensors.values(), embeddings_of(model), lambda tensor, _: tensor, compare=False)
    return replace(model, tensors={tensor.name: tensor for tensor in tensors})


def embeddings_of(model: DescribedModel) -> set[str]:
    return {f"{name}.weight" for name, module in model.modules.items() if isinstance(module, nn.Embedding)}


def _joined(
    team: Team,
    tensors: Iterable[TensorSpec],
    embeddings: Collection[str],
    place: Callable[[TensorSpec, Listed], TensorSpec],
    *,
    compare: bool,
) -> list[TensorSpec]:
    """The tensors of all ranks. Those that every rank describes alike come first, and `place` sees the others."""
    own = by_name(tensors)
    shares = [tensor for tensor in own.values() if tensor.share or tensor.problem]
    catalog = _catalog(team, shares, embeddings, compare=compare)
    of_tie = {catalog[tensor.name].tie: tensor for tensor in reversed(shares)}
    joined = [tensor for name, tensor in own.items() if name not in catalog]
    for name, listed in catalog.items():
        dtype, shape, kind, trainable = listed.facts
        elsewhere = TensorSpec(name, dtype, shape, (), Share(), ("elsewhere", listed.tie), kind, trainable)
        tensor = own.get(name) or replace(of_tie.get(listed.tie, elsewhere), name=name)
        joined.append(replace(tensor, placement=listed.problem) if listed.problem else place(tensor, listed))
    return joined


def _catalog(
    team: Team, shares: Sequence[TensorSpec], embeddings: Collection[str], *, compare: bool
) -> dict[str, Listed]:
    parts = dict(index for tensor in shares if tensor.share for _, index in tensor.share.slices if index)
    number_of = {group: number for number, group in enumerate(parts)}
    first_names: dict[Hashable, str] = {}
    rows = []
    for tensor in shares:
        share = tensor.share or Share()
        rows.append(
            Row(
                tensor.name,
                Facts(tensor.dtype, tensor.shape, tensor.kind, tensor.trainable),
                first_names.setdefault(tensor.key, tensor.name),
                tuple((held, number_of[index.group] if index else None) for held, index in share.slices),
                replace(tensor.problem, within=None) if tensor.problem else None,
                _checksum(team, tensor) if compare and share.may_differ else None,
                tensor.name in embeddings,
            )
        )
    by_rank = team.gather(tuple(parts.values()))
    catalog: dict[str, Listed] = decide_by_kind(
        team, rows, lambda lists, kinds: merge(lists, list(map(Member, kinds, by_rank)))
    )
    return catalog


def _checksum(team: Team, tensor: TensorSpec) -> tuple[int | None, int]:
    """The part that this rank has, and the checksum of its bytes."""
    assert tensor.share
    ((_, index),), crc = tensor.share.slices, 0
    for low, high in views.chunks(tensor):
        crc = zlib.crc32(views.memory(views.read(tensor, low, high).view(torch.uint8)), crc)
        team.tick()
    return index.part if index else 0, crc
