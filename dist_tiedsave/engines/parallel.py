"""Recognises the ways in which ranks come to hold different plain tensors, with no sharding to describe them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat.base import instances, loaded
from dist_tiedsave.engines import dtensor

# The user may keep these parameters equal by other means, and can say so by passing a state dict.
OUTSIDE_DDP = "DDP with trained parameters that it is told to ignore"


def without_deepspeed(modules: Sequence[nn.Module], has_deepspeed_engine: bool) -> str | None:
    """The kind of parallelism, if any, that these modules run under and that no DeepSpeed engine reports."""
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    params = [param for module in modules for param in module._parameters.values() if param is not None]
    if any(map(_is_transformers_stage, modules)):
        return "transformers' pipeline parallelism"
    if any(map(_has_plain_tensor_parallelism, modules)):
        return "transformers' tensor parallelism with local tensors"
    if _is_torch_stage(modules, params):
        return "torch's pipeline parallelism"
    if any(vars(module).get("zero_shards", 1) > 1 for module in modules):
        return "DeepSpeed's base weight sharding"
    if any(map(_trains_outside_ddp, modules)):
        return OUTSIDE_DDP
    if has_deepspeed_engine:
        return None  # the marks below are also set where the parallel group has one rank, and the engine knows better
    if any(isinstance(module, loaded("deepspeed.runtime.pipe.module", "PipelineModule")) for module in modules):
        return "DeepSpeed pipeline parallelism"
    return next(filter(None, (_marked(param) for param in params if not dtensor.is_dtensor(param))), None)


def _is_transformers_stage(module: nn.Module) -> bool:
    """Only the whole model has `_pp_stage`. Its parts have stand-ins for the layers of other ranks."""
    return vars(module).get("_pp_stage") is not None or type(module).__name__ == "PipelineIdentityLayer"


def _has_plain_tensor_parallelism(module: nn.Module) -> bool:
    """transformers 4 splits plain tensors in its "local" styles, and some 5.x releases in all styles."""
    plan = vars(module).get("_tp_plan")
    if not plan or (vars(module).get("_tp_size") or 1) == 1:
        return False
    # "local_params" is about the forward pass. Between passes its parameters are DTensors.
    if any(str(style).startswith("local") and style != "local_params" for style in plan.values()):
        return True
    return not any(map(_is_on_a_model_parallel_mesh, module.parameters()))


def _is_on_a_model_parallel_mesh(param: Any) -> bool:
    """FSDP2 makes DTensors of plain shards too, on a mesh that has only its own dimensions."""
    if not dtensor.is_dtensor(param):
        return False
    names = param.device_mesh.mesh_dim_names
    return names is None or not all(name.startswith(("dp", "fsdp")) for name in names)


def _is_torch_stage(modules: Sequence[nn.Module], params: Sequence[nn.Parameter]) -> bool:
    """A stage points to its module, and nothing points back."""
    classes = loaded("torch.distributed.pipelining.stage", "_PipelineStageBase")
    if not classes:
        return False
    ours = {id(held) for held in (*modules, *params)}

    def runs_ours(stage: Any) -> bool:
        if "group_size" not in vars(stage) or stage.group_size == 1:  # a stage that failed to build has no size
            return False
        return any(id(held) in ours for held in (stage.submod, *stage.submod.parameters()))

    return bool(instances(classes, runs_ours))


def _trains_outside_ddp(module: nn.Module) -> bool:
    """DDP does not average these parameters' gradients, so each rank trains its own."""
    ignored = vars(module).get("_ddp_params_and_buffers_to_ignore")
    if not ignored:
        return False
    trained = (name for name, p in module.named_parameters() if p.requires_grad and not dtensor.is_dtensor(p))
    return not set(ignored).isdisjoint(trained)


def _marked(param: nn.Parameter) -> str | None:
    """Megatron, fairscale and DeepSpeed mark what they split. So does torch, where it puts DDP around DTensors."""
    marks = vars(param)
    if marks.get("tensor_model_parallel") or marks.get("model_parallel") or marks.get("_st_info") is not None:
        return "tensor parallelism with plain tensors"
    if marks.get("allreduce") is False:
        return "expert parallelism"
    return None
