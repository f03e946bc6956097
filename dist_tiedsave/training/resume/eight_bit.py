"""Loads the moments of an optimizer that quantizes them, under any sharding.

The optimizer makes its own state, and so decides which moments are quantized now. The saved pieces go to CPU memory,
and from there into that state once all are read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from dist_tiedsave.compat import eight_bit
from dist_tiedsave.compat.dtensor import held_here
from dist_tiedsave.core import quantized
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.placement import Share
from dist_tiedsave.core.quantized import Quantized, SavedPiece, SavedScales
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import Piece, TensorSpec, torch_dtype
from dist_tiedsave.engines.optimizer import DescribedOptimizer
from dist_tiedsave.engines.slots import NotPortableError, Slot
from dist_tiedsave.format.optimizer_record import LEVELS, SCALES, OptimizerRecord, ParameterRecord
from dist_tiedsave.pipeline.load.load_plan import LoadPlan
from dist_tiedsave.training.state.eight_bit import require_stripes, rows_of


def makes_own_state(optimizer: DescribedOptimizer, record: OptimizerRecord) -> bool:
    """torchao's optimizers take plain moments too, and where all were saved so they stay exact."""
    has_blocks = any(state.blocks for state in record.params.values())
    return eight_bit.is_bitsandbytes(optimizer.basic) or (has_blocks and eight_bit.is_torchaos(optimizer.basic))


def match_moments(
    load_plan: LoadPlan,
    optimizer: DescribedOptimizer,
    slot: Slot,
    saved: Mapping[Hashable, tuple[str, ParameterRecord]],
    listing: Listing,
    live: Mapping[str, Any],
) -> dict[str, Any]:
    """A slot's new state but for its scalars. `saved` has the name and record of each member that has state."""
    keys = {key for _, record in saved.values() for key in record.tensors if not key.endswith((SCALES, LEVELS))}
    made = live or eight_bit.new_state(optimizer.basic, slot.holder, slot.group, keys)
    state = {key: value for key, value in made.items() if key != "step"}
    moments = eight_bit.opened(optimizer.basic, state)
    if moments.keys() != keys:
        raise MismatchError(
            f"The checkpoint has the optimizer state {sorted(keys)}, and {type(optimizer.basic).__name__} keeps "
            f'{sorted(moments)}. Nothing was loaded. Use the same optimizer, or give fresh=["optimizer"].'
        )
    for key, moment in moments.items():
        sources = {member: listing.tensors[f"{key}/{name}"] for member, (name, _) in saved.items()}
        if not isinstance(moment, Quantized) and not any(key in record.blocks for _, record in saved.values()):
            load_plan.pairs += [(sources[t.key], t) for t in slot.cut(moment) if t.key in sources]
            continue
        try:
            require_stripes(slot)
        except NotPortableError as error:
            raise MismatchError(f'The state cannot be loaded, because {error}. Give fresh=["optimizer"].') from error
        members = [member for member in slot.members if member.key in saved and member.pieces]
        pieces = [_staged(load_plan, slot, member, key, *saved[member.key], listing) for member in members]
        load_plan.after.append(functools.partial(_fill, moment, [piece for piece in pieces if piece]))
    return state


def _staged(
    load_plan: LoadPlan, slot: Slot, member: TensorSpec, key: str, name: str, record: ParameterRecord, listing: Listing
) -> SavedPiece | None:
    """None for a piece that has only rows which the parameter has gained since."""
    source, span = listing.tensors[f"{key}/{name}"], member.pieces[0].span
    numel, read = math.prod(source.shape), functools.partial(_read_later, load_plan)
    low, high = span.start, min(span.stop, numel)
    if low >= high:
        return None
    scales = _scales(read, key, name, record, listing, low, high) if key in record.blocks else None
    return SavedPiece(slot.start_of(member), low, read(source, low, high), scales)


def _scales(
    read: Callable[[Stored, int, int], torch.Tensor],
    key: str,
    name: str,
    record: ParameterRecord,
    listing: Listing,
    low: int,
    high: int,
) -> SavedScales:
    codes, table, levels = (listing.tensors[f"{key}{ending}/{name}"] for ending in ("", SCALES, LEVELS))
    rows = rows_of(record.blocks[key], math.prod(codes.shape))
    if (table.shape, levels.shape) != (rows.shape, (quantized.LEVELS,)):
        raise MismatchError(f"{table.name} does not fit the blocks of {codes.name}. Use an earlier checkpoint.")
    first, last, length = rows.row_of(low), rows.row_of(high - 1), rows.shape[1]
    own = read(table, first * length, (last + 1) * length).view(-1, length)
    return SavedScales(rows, own, first, read(levels, 0, quantized.LEVELS))


def _read_later(load_plan: LoadPlan, source: Stored, low: int, high: int) -> torch.Tensor:
    """CPU memory that the load will fill with elements [low, high)."""
    data = torch.empty(high - low, dtype=torch_dtype(source.dtype), device="cpu")
    target = TensorSpec(source.name, data.dtype, source.shape, (Piece(Span(low, high - low), data),), Share())
    load_plan.pairs.append((source, target))
    return data


def _fill(moment: Any, pieces: Sequence[SavedPiece]) -> None:
    with torch.inference_mode():
        if isinstance(moment, Quantized):
            quantized.fill_blocks(moment, pieces)
        else:
            quantized.fill_values(held_here(moment).view(-1), pieces)
