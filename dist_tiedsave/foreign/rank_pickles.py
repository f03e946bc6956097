"""Puts together the DTensors and ShardedTensors of which each rank has pickled its own part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dist_tiedsave.core.sharding import Cut, Grid, in_order_made, part_at
from dist_tiedsave.core.spans import box_spans
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.foreign.archives import UnbuiltTensor
from dist_tiedsave.foreign.pickles import describe_pickled


def is_sharded(value: object) -> bool:
    return isinstance(value, UnbuiltTensor) and type(value).__name__ in ("DTensor", "ShardedTensor")


def joined(name: str, by_rank: Sequence[Any]) -> TensorSpec:
    """Of a value that is not sharded, it takes rank 0's. Raises ValueError if the ranks' parts do not fit."""
    first = by_rank[0]
    if not is_sharded(first):
        return describe_pickled(name, first)
    _, dtype, shape, *_ = first.args
    tensor, parts = TensorSpec(name, dtype, tuple(shape)), _local_tensors(by_rank)
    if not all(isinstance(part, torch.Tensor) for part in parts):
        return tensor.refused("has parts that are not plain tensors", remedy=None)
    if type(first).__name__ == "ShardedTensor":
        pieces = list(_of_shards(tensor, by_rank))
    elif any(type(placement).__name__.endswith("Partial") for placement in first._spec.placements):
        return tensor.refused("is a DTensor that waits for a reduction", remedy=None)
    else:
        pieces = list(_of_dtensors(tensor, by_rank))
    pieces.sort(key=lambda piece: piece.span.start)
    # The names of a tied weight were pickled with one storage.
    views = tuple((piece.span, piece.data.data_ptr()) for piece in pieces)
    return tensor.but(pieces=tuple(pieces), dtype=parts[0].dtype if parts else dtype, key=views or object())


def ranks_of_one_copy(by_rank: Sequence[Any]) -> list[int]:
    """The ranks that hold a sharded value once, in the order of their parts. Under HSDP they are the first replica."""
    if type(by_rank[0]).__name__ == "ShardedTensor":
        return list(range(by_rank[0].state[2].local_world_size))
    return [rank for _, rank in sorted(_first_holders(by_rank)[1].items())]


def _local_tensors(by_rank: Sequence[Any]) -> list[Any]:
    if type(by_rank[0]).__name__ == "ShardedTensor":
        return [shard.tensor for value in by_rank for shard in value.state[0]]
    return [value._local_tensor for value in by_rank]


def _of_shards(tensor: TensorSpec, by_rank: Sequence[Any]) -> Iterator[Piece]:
    boxes = {tuple(shard.metadata.shard_offsets): shard.tensor for value in by_rank[::-1] for shard in value.state[0]}
    for offsets, data in boxes.items():
        for span, index in box_spans(tensor.shape, offsets, data.shape):
            yield Piece(span, data[index])


def _of_dtensors(tensor: TensorSpec, by_rank: Sequence[Any]) -> Iterator[Piece]:
    cuts, holders = _first_holders(by_rank)
    grid = Grid(tensor.shape, cuts)
    for part, rank in holders.items():
        data, expected = by_rank[rank]._local_tensor, tuple(sum(map(len, held)) for held in grid.ranges(part))
        if tuple(data.shape) != expected and (data.numel() or math.prod(expected)):
            raise ValueError(f"rank {rank} has {tuple(data.shape)} of {tensor.name}, and not {expected}")
        for span, box, index in grid.blocks(part):
            yield Piece(span, data[box][index])


def _first_holders(by_rank: Sequence[Any]) -> tuple[tuple[Cut, ...], dict[int, int]]:
    """How a DTensor is cut, and the first rank that has each part."""
    coordinates = [value._spec.mesh._coordinate_on_dim for value in by_rank]
    # Each release of torch keeps a mesh's shape in another way, but the ranks' places in it tell that too.
    mesh_shape = [1 + max(places) for places in zip(*coordinates, strict=True)]
    ndim = len(by_rank[0].args[2])
    cuts = in_order_made({
        mesh_dim: Cut(placement.dim % ndim, ways, int(getattr(placement, "split_factor", 1)))
        for mesh_dim, (placement, ways) in enumerate(zip(by_rank[0]._spec.placements, mesh_shape, strict=True))
        if type(placement).__name__.endswith("Shard") and ways > 1
    })  # fmt: skip
    holders: dict[int, int] = {}
    for rank, coordinate in enumerate(coordinates):
        holders.setdefault(part_at(cuts, coordinate), rank)
    return tuple(cuts.values()), holders
