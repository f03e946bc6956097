"""Saves a quantized moment as three tensors for each parameter: `<key>`, `<key>.scales` and `<key>.levels`."""

from __future__ import annotations

from collections.abc import Iterator

from dist_tiedsave.core.placement import Replicated
from dist_tiedsave.core.quantized import Quantized, Rows, row_of_scales
from dist_tiedsave.core.sharding import Striped
from dist_tiedsave.core.tensors import Piece, TensorSpec, in_stripe, whole
from dist_tiedsave.engines.slots import NotPortableError, Slot
from dist_tiedsave.format.optimizer_record import LEVELS, SCALES, BlocksRecord


def dtypes_of(key: str) -> dict[str, str]:
    return {key: "uint8", key + SCALES: "float32", key + LEVELS: "float32"}


def require_stripes(slot: Slot) -> None:
    """Blocks follow one another in memory, so each of this rank's pieces has to be one stretch of its buffer."""
    for member in slot.members:
        is_striped = isinstance(member.placement, Replicated) or isinstance(member.sharding, Striped)
        if slot.is_patchy or not (is_striped and member.numel and slot.local.is_contiguous()):
            raise NotPortableError("8-bit optimizer state is sharded in a way that does not follow its blocks")


def blocks_of(member: TensorSpec, state: Quantized) -> BlocksRecord:
    sharding = member.sharding
    if isinstance(sharding, Striped):
        return BlocksRecord(state.block, sharding.size, sharding.offset % sharding.size)
    return BlocksRecord(state.block, member.numel, 0)


def rows_of(blocks: BlocksRecord, numel: int) -> Rows:
    return Rows(numel, blocks.block, blocks.size, blocks.offset)


def describe_quantized(slot: Slot, key: str, state: Quantized) -> Iterator[tuple[str, TensorSpec]]:
    """Each tensor with its key. The codes are live memory, and the scales a copy."""
    for member in slot.members:
        start, count = (slot.start_of(member), member.pieces[0].span.size) if member.pieces else (0, 0)
        codes = tuple(Piece(piece.span, state.codes[start : start + count]) for piece in member.pieces)
        yield key, member.but(dtype=state.codes.dtype, pieces=codes)

        shape, sharding = rows_of(blocks_of(member, state), member.numel).shape, member.sharding
        row = row_of_scales(state, start, count, shape[1])
        if isinstance(sharding, Striped) and member.shard_index:
            first_part = sharding.offset // sharding.size
            table = in_stripe(shape, row, first_part * len(row), sharding.parts, member.shard_index)
        else:
            table = whole("", row.view(shape))
        yield key + SCALES, table.but(key=member.key)
        yield key + LEVELS, whole("", state.levels).but(key=member.key)
