"""Takes out of a save what can stay where it is, so that those bytes never pass between ranks.

Stripes are joined into whole tensors all the same if a rank that has some cannot see the folder, or may not write:
their bytes have to travel then in any case.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dist_tiedsave.core.names import natural
from dist_tiedsave.core.options import parse_size
from dist_tiedsave.core.placement import REPLICATED, Sharded
from dist_tiedsave.core.plan import File, check, lay_out
from dist_tiedsave.core.sharding import Striped
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.stripes import Bundle, StripedTensor, bundled, stripes_file
from dist_tiedsave.core.tensors import Piece, TensorSet, TensorSpec
from dist_tiedsave.pipeline.save.replicas import digest_of
from dist_tiedsave.pipeline.save.staged_save import StagedSave

# A file takes one write at a time, so a rank's share is cut into this many for its threads, unless they would be small.
_FILES_PER_RANK, _LEAST_FILE_BYTES = 8, 256 << 20

# The ranks that hold each part, for each replica that is to write.
_Replicas = list[tuple[int, ...]]


@dataclass(frozen=True)
class OwnStripes:
    # By the stem of their set. These are the same on all ranks.
    bundles: dict[str, list[Bundle]] = field(default_factory=dict)
    nbytes: int = 0
    # This rank's, whose tensors are its flat stripes.
    files: tuple[File, ...] = ()


class _Holding(NamedTuple):
    """What a rank tells of one group of ranks that share tensors."""

    parts: int
    part: int | None
    # Of the formulas, and, where there are replicas, of this rank's values.
    formulas: int
    values: int | None


def take_out_stripes(staged: StagedSave, sets: Sequence[TensorSet]) -> tuple[list[TensorSet], OwnStripes]:
    """Returns the sets without the tensors that stay in stripes. Collective."""
    team, options = staged.team, staged.save.options
    may_all_write = options.writers == "auto" or int(options.writers) >= team.size
    if team.size == 1 or not may_all_write or not any(tensor_set.may_stay_in_stripes for tensor_set in sets):
        return list(sets), OwnStripes()
    groups = _groups(sets)
    rows = {key: [_row(tensor) for tensor in tensors] for key, tensors in groups.items()}
    holdings = [_holding(tensors, rows[key], team.size) for key, tensors in groups.items()]
    writing: list[_Replicas] | None = team.decide((staged.sees, holdings), _who_writes)
    if not writing:
        return list(sets), OwnStripes()

    nbytes = sum(tensor.nbytes for tensors in groups.values() for tensor in tensors)
    most_bytes = min(parse_size(options.max_shard_size), max(_LEAST_FILE_BYTES, nbytes // team.size // _FILES_PER_RANK))
    bundles: dict[str, list[Bundle]] = {}
    for key, replicas in zip(groups, writing, strict=True):
        bundles.setdefault(key[0], []).extend(bundled(rows[key], replicas, most_bytes))
    rest, files = [], []
    for tensor_set in sets:
        if tensor_set.stem not in bundles:
            rest.append(tensor_set)
            continue
        files += _own_files(tensor_set, bundles[tensor_set.stem], team.rank)
        if whole := tuple(tensor for tensor in tensor_set.tensors if not _is_striped(tensor)):
            rest.append(replace(tensor_set, tensors=whole))
    return rest, OwnStripes(bundles, nbytes, tuple(files))


def _is_striped(tensor: TensorSpec) -> bool:
    return isinstance(tensor.placement, Sharded) and isinstance(tensor.placement.sharding, Striped) and tensor.numel > 0


def _groups(sets: Sequence[TensorSet]) -> dict[tuple[str, Hashable], list[TensorSpec]]:
    """By their set's stem and their group of ranks, in an order that is the same on all ranks."""
    groups: dict[tuple[str, Hashable], list[TensorSpec]] = {}
    for tensor_set in (tensor_set for tensor_set in sets if tensor_set.may_stay_in_stripes):
        for tensor in sorted(filter(_is_striped, tensor_set.tensors), key=lambda tensor: natural(tensor.name)):
            check(tensor)
            assert tensor.shard_index
            groups.setdefault((tensor_set.stem, tensor.shard_index.group), []).append(tensor)
    return groups


def _row(tensor: TensorSpec) -> StripedTensor:
    sharding = tensor.sharding
    assert isinstance(sharding, Striped)
    return StripedTensor(tensor.name, dtype_name(tensor.dtype), tensor.shape, sharding.size, sharding.offset)


def _holding(tensors: Sequence[TensorSpec], rows: Sequence[StripedTensor], ranks: int) -> _Holding:
    sharded = tensors[0].sharded
    assert sharded
    parts, values = sharded.sharding.parts, None
    if parts < ranks:
        digests = [digest_of(tensor) for tensor in tensors if tensor.pieces]
        values = None if None in digests else zlib.crc32(repr(digests).encode())
    return _Holding(parts, sharded.index.part, zlib.crc32(repr(rows).encode()), values)


def _who_writes(ranks: list[tuple[bool, list[_Holding]]]) -> list[_Replicas] | None:
    """None if the stripes cannot stay. If that is because the ranks disagree, the plan will say about what."""
    if len({tuple((holding.parts, holding.formulas) for holding in holdings) for _, holdings in ranks}) > 1:
        return None
    writing = []
    for number, first in enumerate(ranks[0][1]):
        holders: list[list[int]] = [[] for _ in range(first.parts)]
        for rank, (_, holdings) in enumerate(ranks):
            if (part := holdings[number].part) is not None:
                holders[part].append(rank)
        replicas = list(zip(*holders, strict=False))
        if not replicas or not all(ranks[rank][0] for rank in replicas[0]):
            return None
        # Replicas can differ, as under local SGD. The checkpoint is then the first one's, and never a mixture.
        values = [[ranks[rank][1][number].values for rank in replica] for replica in replicas]
        alike = [
            replica
            for replica, own in zip(replicas[1:], values[1:], strict=True)
            if own == values[0] and None not in own and all(ranks[rank][0] for rank in replica)
        ]
        writing.append([replicas[0], *alike])
    return writing


def _own_files(tensor_set: TensorSet, bundles: Sequence[Bundle], rank: int) -> list[File]:
    by_name, files = {tensor.name: tensor for tensor in tensor_set.tensors}, []
    for number, bundle in enumerate(bundles):
        if rank in bundle.ranks:
            tensors = (by_name[row.name] for row in bundle.tensors)
            if stripes := [_flat_stripe(tensor) for tensor in tensors if tensor.pieces]:
                files.append(File(stripes_file(tensor_set.stem, rank, number), lay_out(stripes), tensor_set))
    return files


def _flat_stripe(tensor: TensorSpec) -> TensorSpec:
    [piece] = tensor.pieces
    count = piece.span.size
    return tensor.but(shape=(count,), pieces=(Piece(Span(0, count), piece.source),), placement=REPLICATED)
