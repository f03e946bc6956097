"""DTensors: FSDP2, HSDP and tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dist_tiedsave.compat.dtensor import fsdp2_classes, is_cut, is_dtensor, local_tensor, split_factor
from dist_tiedsave.core.placement import REPLICATED, Sharded
from dist_tiedsave.core.sharding import Cut, Grid, ShardIndex, Sharding, Striped
from dist_tiedsave.core.tensors import Piece, TensorSpec, whole
from dist_tiedsave.engines import plain, wrappers
from dist_tiedsave.engines.base import Engine

__all__ = ["DTensors", "is_dtensor"]


class DTensors(Engine):
    """A DTensor says for itself how it is sharded, so there is nothing to find in the model."""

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

    @staticmethod
    def original_class(cls: type[nn.Module]) -> type[nn.Module]:
        """fully_shard swaps a module's class for a subclass named FSDP<Class>."""
        marker = fsdp2_classes()
        return next(base for base in cls.__mro__ if issubclass(base, nn.Module) and not issubclass(base, marker))

    @contextmanager
    def filling(self, bare: nn.Module) -> Iterator[None]:
        yield
        for param in filter(is_dtensor, bare.parameters()):
            wrappers.forget_cached_scale(local_tensor(param))


def _describe(value: Any) -> TensorSpec:
    shape, mesh = tuple(value.shape), value.device_mesh
    held = wrappers.inner(local_tensor(value))
    if problem := plain.Plain.describe(held).problem:
        return plain.refused(value, problem.cause, problem.remedy)
    if any(placement.is_partial() for placement in value.placements):
        return plain.refused(value, "is a DTensor that waits for a reduction", "Call redistribute() on it first.")
    if not all(placement.is_replicate() or is_cut(placement) for placement in value.placements):
        return plain.refused(value, f"has placements of an unknown kind, {value.placements}", "Pass it gathered.")
    data = held.data
    cuts = _cuts(value)
    if not value.numel():
        return TensorSpec("", value.dtype, shape, placement=REPLICATED)
    if not cuts:
        return whole("", data)

    grid, coordinate = Grid(shape, tuple(cuts.values())), mesh.get_coordinate()
    part, pieces = None, []
    if coordinate is not None:  # a rank outside the mesh holds no part
        part = 0
        for mesh_dim, cut in cuts.items():
            part = part * cut.ways + coordinate[mesh_dim]
        expected = tuple(sum(map(len, ranges)) for ranges in grid.ranges(part))
        if tuple(data.shape) != expected and (data.numel() or math.prod(expected)):
            return plain.refused(
                value,
                f"has a local shape of {tuple(data.shape)}, but its placements {value.placements} give {expected}",
                "Shard it as torch.chunk does, or pass a gathered state_dict=.",
            )
        pieces = [Piece(span, data[box][index]) for span, box, index in grid.blocks(part)]
    sharding: Sharding = grid
    if grid.cuts == (Cut(0, grid.parts),):
        # Blocks of whole rows lie one after another in memory, and stripes are the cheaper formula.
        rows = math.ceil(shape[0] / grid.parts)
        sharding = Striped(value.numel(), grid.parts, rows * math.prod(shape[1:]))
    return TensorSpec("", value.dtype, shape, tuple(pieces), Sharded(sharding, ShardIndex((mesh, tuple(cuts)), part)))


def _cuts(value: Any) -> dict[int, Cut]:
    """The cut that each mesh dimension makes, in the order in which they are made."""
    cuts = {
        mesh_dim: Cut(placement.dim % value.ndim, ways, split_factor(placement))
        for mesh_dim, placement in enumerate(value.placements)
        if is_cut(placement) and (ways := value.device_mesh.size(mesh_dim)) > 1
    }
    for mesh_dim, cut in list(cuts.items()):
        later = math.prod(other.ways for at, other in cuts.items() if at > mesh_dim and other.dim == cut.dim)
        # FSDP2 marks as strided a cut that it made after tensor parallelism had made its own.
        if cut.blocks > 1 and cut.blocks == later:
            del cuts[mesh_dim]
            cuts[mesh_dim] = Cut(cut.dim, cut.ways)
    return cuts
