"""Settles which names are one tensor. This is the only place that looks at an address."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

import torch

from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import same_bytes

# The names of one tensor, in the order in which they were given.
Tie = list[TensorSpec]


def identity(tensor: TensorSpec) -> Hashable:
    """A key that is equal for one live object, and for exactly the same view of real memory."""
    is_plain = len(tensor.pieces) == 1 and tensor.sharding is None and tensor.share is None
    data = tensor.pieces[0].source if is_plain else None
    if not isinstance(data, torch.Tensor):
        return tensor.key, tensor.dtype
    view = (data.device, data.data_ptr(), data.dtype, data.shape, data.stride(), data.is_conj(), data.is_neg())
    return view, tensor.shape, tensor.dtype


def find_ties(tensors: Iterable[TensorSpec]) -> list[Tie]:
    ties: dict[Hashable, Tie] = {}
    for tensor in tensors:
        ties.setdefault(identity(tensor), []).append(tensor)
    return list(ties.values())


def confirm_ties(
    tensors: Iterable[TensorSpec],
    claimed: Mapping[str, Hashable],
    everywhere: Callable[[bool], bool] = bool,
) -> list[Tie]:
    """Finds ties among copies. Names with an equal claim are one tensor only if their bytes are equal too.

    `everywhere` tells whether something that is true of this rank's pieces is true on all ranks.
    """
    ties: list[Tie] = []
    by_claim: dict[Hashable, list[Tie]] = {}
    for tie in find_ties(tensors):
        claim = next((claimed[tensor.name] for tensor in tie if tensor.name in claimed), object())
        rivals = by_claim.setdefault(claim, [])
        twin = next((rival for rival in rivals if everywhere(same_bytes(rival[0], tie[0]))), None)
        if twin is None:
            rivals.append(tie)
            ties.append(tie)
        else:
            twin.extend(tie)
    return ties
