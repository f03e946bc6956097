"""The traces that torch, Megatron and fairscale leave where ranks hold different plain tensors."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from dist_tiedsave.compat.base import Mark, loaded, need

_STAGE = "torch.distributed.pipelining.stage"
_GROUP_SIZE = Mark("group_size", _STAGE)
_DDP_IGNORES = Mark("_ddp_params_and_buffers_to_ignore", "torch.nn.parallel.distributed")
_WAS_DTENSOR = Mark("_st_info", "torch.distributed.tensor.parallel.ddp")
# A convention of Megatron, fairscale, DeepSpeed and their forks. No one library owns it, so none can be checked.
_SPLIT_BY_CONVENTION = ("tensor_model_parallel", "model_parallel")


def check() -> None:
    stage_classes()
    for mark in (_GROUP_SIZE, _DDP_IGNORES, _WAS_DTENSOR):
        mark.check()


def stage_classes() -> tuple[type[Any], ...]:
    """The classes of the stages of torch's pipelines."""
    return loaded(_STAGE, "_PipelineStageBase")


def stage_ranks(stage: Any) -> int:
    """How many ranks its pipeline has. A stage that failed to build has none."""
    return int(_GROUP_SIZE.own(stage) or 0)


def stage_module(stage: Any) -> nn.Module:
    module: nn.Module = need(stage, "submod", library="torch")
    return module


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    names: Collection[str] = _DDP_IGNORES.own(module) or ()
    return names


def is_split(param: nn.Parameter) -> bool:
    """Whether it is marked as a tensor-parallel share. torch marks them where it puts DDP around DTensors."""
    return any(vars(param).get(name) for name in _SPLIT_BY_CONVENTION) or _WAS_DTENSOR.own(param) is not None
