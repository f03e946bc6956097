"""DTensors: FSDP2, HSDP and tensor parallelism."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.dtensor import (
    drop_stray_copy,
    fsdp2_classes,
    fsdp2_records_of,
    is_cut,
    is_dtensor,
    local_tensor,
    split_factor,
    stray_copy,
)
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.placement import REPLICATED, Sharded
from dist_tiedsave.core.sharding import Cut, Grid, ShardIndex, Sharding, Striped, in_order_made, part_at
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec, whole
from dist_tiedsave.core.views import select
from dist_tiedsave.engines import plain
from dist_tiedsave.engines.base import HoldingEngine, Purpose


class DTensors(HoldingEngine):
    """A DTensor says for itself how it is sharded. All there is to find in the model are FSDP2's stray copies.

    A forward pass that assigns to `weight.data`, as CPT's does, takes FSDP2's gathered copy off the memory that later
    gathers fill. From then on the model computes with that copy, whatever the optimizer does to the shards. So a save
    takes the values from the copy, and a load drops it.
    """

    def __init__(self, purpose: Purpose) -> None:
        self._purpose, self._fsdp2_classes = purpose, fsdp2_classes()
        # FSDP2's record of each parameter that has a stray copy, by the id of the sharded parameter.
        self._strays: dict[int, Any] = {}

    @staticmethod
    def holds(value: object) -> bool:
        return is_dtensor(value)

    @staticmethod
    def describe(value: Any) -> TensorSpec:
        return _describe(value)

    @staticmethod
    def shards(model: nn.Module) -> bool:
        if any(map(is_dtensor, model.parameters())):
            return True
        # After a forward pass with no backward, FSDP2's root holds gathered copies in place of its DTensors.
        classes = fsdp2_classes()
        return any(isinstance(module, classes) for module in model.modules())

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> Mapping[int, TensorSpec]:
        if isinstance(module, self._fsdp2_classes):
            records = fsdp2_records_of(module)
            self._strays |= {id(record.sharded_param): record for record in records if stray_copy(record) is not None}
        return {}

    def amend(self, value: torch.Tensor, tensor: TensorSpec) -> TensorSpec:
        record = self._strays.get(id(value))
        copy = stray_copy(record) if record and self._purpose is Purpose.SAVE else None
        if copy is None or tensor.problem or tuple(copy.shape) != tensor.shape:
            return tensor
        if tensor.trainable:
            warn_once(
                "A forward pass has assigned to the .data of a parameter that FSDP2 shards, as CPT's does. FSDP2 then "
                "stops updating it, so the optimizer has no effect on it. It is saved as the model computes with it. "
                "To train it, use another engine, or give it to fully_shard as one of the ignored_params."
            )
        elif copy.dtype != tensor.dtype:
            return tensor  # the shards have what the copy was rounded from
        flat = copy.contiguous().view(-1)
        return replace(tensor, pieces=tuple(Piece(piece.span, select(flat, piece.span, 0)) for piece in tensor.pieces))

    @contextmanager
    def filling(self, bare: nn.Module) -> Iterator[None]:
        yield
        for record in self._strays.values():
            if stray_copy(record) is not None:
                drop_stray_copy(record)
        for param in filter(is_dtensor, bare.parameters()):
            plain.forget_cached_scale(local_tensor(param))


def _describe(value: Any) -> TensorSpec:
    shape, mesh, placements = tuple(value.shape), value.device_mesh, value.placements
    held = plain.unwrapped(local_tensor(value))
    if problem := plain.why_out_of_reach(held):
        return plain.refused(value, problem.cause, problem.remedy)
    if any(placement.is_partial() for placement in placements):
        return plain.refused(value, "is a DTensor that waits for a reduction", "Call redistribute() on it first.")
    if not all(placement.is_replicate() or is_cut(placement) for placement in placements):
        return plain.refused(value, f"has placements of an unknown kind, {placements}", "Pass it gathered.")
    data = held.data
    cuts = _cuts(value)
    if not math.prod(shape):
        return TensorSpec("", value.dtype, shape, placement=REPLICATED)
    if not cuts:
        return whole("", data)

    grid, coordinate = Grid(shape, tuple(cuts.values())), mesh.get_coordinate()
    part, pieces = None, []
    if coordinate is not None:  # a rank outside the mesh holds no part
        part = part_at(cuts, coordinate)
        local = _local_part(grid, part)
        if tuple(data.shape) != local.shape and (data.numel() or math.prod(local.shape)):
            return plain.refused(
                value,
                f"has a local shape of {tuple(data.shape)}, but its placements {placements} give {local.shape}",
                "Shard it as torch.chunk does, or pass a gathered state_dict=.",
            )
        is_one_piece = len(local.blocks) == 1
        pieces = [Piece(span, data if is_one_piece else data[box][index]) for span, box, index in local.blocks]
    placement = Sharded(_cheapest(grid), ShardIndex((mesh, tuple(cuts)), part))
    return TensorSpec("", value.dtype, shape, tuple(pieces), placement)


@dataclass(frozen=True)
class _LocalPart:
    """The shape of one rank's local tensor, and each of its blocks: its span in the whole, and how to index it."""

    shape: tuple[int, ...]
    blocks: tuple[tuple[Span, tuple[slice, ...], tuple[int, ...]], ...]


@functools.lru_cache(maxsize=256)
def _local_part(grid: Grid, part: int) -> _LocalPart:
    """This is cached because a model has few shapes, and each comes again in every layer and every moment."""
    return _LocalPart(tuple(sum(map(len, ranges)) for ranges in grid.ranges(part)), tuple(grid.blocks(part)))


@functools.lru_cache(maxsize=256)
def _cheapest(grid: Grid) -> Sharding:
    """Blocks of whole rows lie one after another in memory, and stripes are the cheaper formula."""
    if grid.cuts != (Cut(0, grid.parts),):
        return grid
    rows = math.ceil(grid.shape[0] / grid.parts)
    return Striped(math.prod(grid.shape), grid.parts, rows * math.prod(grid.shape[1:]))


def _cuts(value: Any) -> dict[int, Cut]:
    """The cut that each mesh dimension makes, in the order in which they are made."""
    cuts = {
        mesh_dim: Cut(placement.dim % value.ndim, ways, split_factor(placement))
        for mesh_dim, placement in enumerate(value.placements)
        if is_cut(placement) and (ways := value.device_mesh.size(mesh_dim)) > 1
    }
    return in_order_made(cuts)
