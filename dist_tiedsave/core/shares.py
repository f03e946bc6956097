"""Turns the tensors that one rank has under model parallelism into its shares of the whole model's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dist_tiedsave.core.placement import Share
from dist_tiedsave.core.slices import Block, Slice, all_of
from dist_tiedsave.core.tensors import Piece, TensorSpec


@dataclass(frozen=True)
class Location:
    """Where a rank's tensor lies in the whole model. It is `blocks` of the tensor `name`, or with None all of it."""

    name: str
    shape: tuple[int, ...] | None = None
    blocks: tuple[Block, ...] | None = None
    # Other ranks have a copy that nothing keeps equal to this one, so a save has to compare them.
    may_differ: bool = False


def as_share(tensor: TensorSpec, location: Location) -> TensorSpec:
    """Places a parameter, or any tensor that is laid out like one, in the whole model. It keeps its name."""
    moved = tensor if location.shape is None else replace(tensor, shape=location.shape)
    if tensor.problem:
        return moved
    held = Slice(all_of(tensor.numel) if location.blocks is None else location.blocks, tensor.sharding)
    placement = Share(((held, tensor.shard_index),), location.may_differ)
    if location.blocks is None:
        return replace(moved, placement=placement)
    is_one_block = len(location.blocks) == 1 and tensor.sharding is None
    if tensor.strided or not (is_one_block or all(piece.data.is_contiguous() for piece in tensor.pieces)):
        return moved.refused("is a slice whose memory is not in order", "Make the parameter contiguous.")
    return replace(moved, pieces=tuple(placed(tensor.pieces, location.blocks)), placement=placement)


def placed(pieces: Iterable[Piece], blocks: Sequence[Block]) -> Iterator[Piece]:
    """The pieces of a slice, as pieces of the whole tensor."""
    for piece in pieces:
        for block in blocks:
            for cut in block.within(piece.span.start, piece.span.stop):
                if cut.span.size == piece.span.size:
                    yield Piece(cut.span, piece.source)
                    continue
                flat = piece.data.reshape(-1)[cut.start - piece.span.start :]
                yield Piece(cut.span, flat.as_strided((cut.span.runs, cut.span.length), (cut.stride, 1)))


def combined(tensors: Iterable[TensorSpec]) -> TensorSpec:
    """Joins one rank's shares of one tensor. An engine may keep a fused matrix as two parameters."""
    total, *rest = tensors
    for tensor in rest:
        if total.share is None or tensor.share is None:
            total = tensor if tensor.problem else total
        elif tensor.share.slices != total.share.slices:
            share = replace(total.share, slices=total.share.slices + tensor.share.slices)
            total = replace(total, pieces=total.pieces + tensor.pieces, placement=share)
    return total


def by_name(tensors: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    shares: dict[str, list[TensorSpec]] = {}
    for tensor in tensors:
        shares.setdefault(tensor.name, []).append(tensor)
    return {name: combined(same) for name, same in shares.items()}
