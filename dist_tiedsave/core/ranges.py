"""A range of a tensor's elements, as a tensor of its own. One expert's matrix is such a range of a fused layer."""

from __future__ import annotations

import functools

import torch

from dist_tiedsave.core.placement import Sharded
from dist_tiedsave.core.sharding import Range, Striped
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.views import blocks


def range_of(tensor: TensorSpec, first: int, like: TensorSpec) -> TensorSpec:
    """The elements from `first` on, with the name, the shape and the dtype of `like`."""
    pieces = tuple(
        Piece(span._replace(start=span.start - first), _elements(piece, before, span.size))
        for piece in tensor.pieces
        for span, before in piece.span.clip(first, first + like.numel)
    )
    placement = tensor.placement
    if isinstance(placement, Sharded):
        whole = placement.sharding
        if isinstance(whole, Striped):
            placement = Sharded(Striped(like.numel, whole.parts, whole.size, whole.offset + first), placement.index)
        else:
            placement = Sharded(Range(whole, first, like.numel), placement.index)
    return TensorSpec(like.name, like.dtype, like.shape, pieces, placement, like.key, like.kind)


def _elements(piece: Piece, low: int, count: int) -> torch.Tensor | functools.partial[torch.Tensor]:
    """A view where there is one, and otherwise what makes a copy."""
    views = list(blocks(piece.data, low, low + count))
    return views[0] if len(views) == 1 else functools.partial(_joined, views)


def _joined(views: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([view.reshape(-1) for view in views])
