"""torch's ZeroRedundancyOptimizer, under which one rank has all the state of a parameter and the others have none."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dist_tiedsave.compat.base import loaded, need
from dist_tiedsave.core.placement import Sharded
from dist_tiedsave.core.sharding import ShardIndex, Striped
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import describe_value
from dist_tiedsave.engines.slots import NotPortableError, Slot

_need = functools.partial(need, library="torch")


def open_optimizer(optimizer: Any) -> tuple[Any, list[Slot]] | None:
    """If it is one, this rank's own optimizer, and a slot for every parameter. Raises NotPortableError."""
    if type(optimizer) not in loaded("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"):
        return None
    if _need(optimizer, "_overlap_with_ddp"):
        raise NotPortableError("ZeroRedundancyOptimizer steps inside DDP's backward pass")
    owners, index = _need(optimizer, "_param_to_rank"), ShardIndex(optimizer.process_group, optimizer.rank)
    slots = []
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            # As stripes, the parameter fills that of its owner.
            size = max(1, param.numel())
            placement = Sharded(Striped(param.numel(), optimizer.world_size, size, owners[param] * size), index)
            like = param.detach() if owners[param] == optimizer.rank else param.detach().new_empty(0)
            slots.append(Slot(param, number, functools.partial(_cut, param, placement), like, is_patchy=True))
    return optimizer.optim, slots


def _cut(param: torch.Tensor, placement: Sharded, value: torch.Tensor) -> list[TensorSpec]:
    tensor = describe_value(value)
    return [tensor.but(shape=tuple(param.shape), key=id(param), placement=tensor.problem or placement)]
