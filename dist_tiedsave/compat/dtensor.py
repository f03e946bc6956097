"""torch's DTensor and FSDP2."""

from __future__ import annotations

from typing import Any

import torch

from dist_tiedsave.compat.base import check_mentions, loaded, need

_TENSOR = "torch.distributed.tensor"
_PLACEMENTS = "torch.distributed.tensor.placement_types"


def check() -> None:
    loaded(_TENSOR, "DTensor")
    loaded(_PLACEMENTS, "_StridedShard")
    check_mentions("torch.distributed.tensor._api", "_local_tensor")
    check_mentions(_PLACEMENTS, "split_factor")
    fsdp2_classes()


def is_dtensor(value: object) -> bool:
    return isinstance(value, loaded(_TENSOR, "DTensor"))


def local_tensor(value: Any) -> torch.Tensor:
    """The very tensor that this rank holds. `to_local()` would give a view that autograd tracks."""
    local: torch.Tensor = need(value, "_local_tensor", library="torch")
    return local


def is_cut(placement: Any) -> bool:
    """Whether it splits the dimension `placement.dim`. In newer releases a strided shard denies being a shard."""
    return bool(placement.is_shard()) or _is_strided(placement)


def split_factor(placement: Any) -> int:
    """The number of blocks that a cut splits separately."""
    return int(need(placement, "split_factor", library="torch")) if _is_strided(placement) else 1


def _is_strided(placement: Any) -> bool:
    return isinstance(placement, loaded(_PLACEMENTS, "_StridedShard"))


def fsdp2_classes() -> tuple[type[Any], ...]:
    """What `fully_shard` mixes into a module's class."""
    return loaded("torch.distributed.fsdp", "FSDPModule")
