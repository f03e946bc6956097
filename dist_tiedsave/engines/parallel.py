"""Recognises the ways in which ranks come to hold different plain tensors, with no sharding to describe them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat import deepspeed, transformers
from dist_tiedsave.compat.base import instances
from dist_tiedsave.compat.deepspeed_parallel import pipeline_classes
from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.compat.parallel import ignored_by_ddp, is_split, stage_classes, stage_module, stage_ranks
from dist_tiedsave.engines import base

# The user may keep these parameters equal by other means, and can say so by passing a state dict.
OUTSIDE_DDP = "DDP with trained parameters that it is told to ignore"


def unreported(modules: Sequence[nn.Module], *, trusts_marks: bool) -> Iterator[str]:
    """The kinds of parallelism that these modules run under and that no engine reports."""
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return
    params = [param for module in modules for param in parameters_of(module).values() if param is not None]
    if any(map(transformers.is_pipeline_stage, modules)):
        yield base.TRANSFORMERS_PIPELINE
    if any(map(_has_plain_tensor_parallelism, modules)):
        yield "transformers' tensor parallelism with local tensors"
    if _is_torch_stage(modules, params):
        yield "torch's pipeline parallelism"
    if any(map(deepspeed.shards_base_weight, modules)):
        yield "DeepSpeed's base weight sharding"
    if any(map(_trains_outside_ddp, modules)):
        yield OUTSIDE_DDP
    if not trusts_marks:
        return  # the marks below are also set where the parallel group has one rank, and the engine knows better
    if any(isinstance(module, pipeline_classes()) for module in modules):
        yield base.DEEPSPEED_PIPELINE
    yield from filter(None, (_marked(param) for param in params if not is_dtensor(param)))


def _has_plain_tensor_parallelism(module: nn.Module) -> bool:
    """transformers 4 splits plain tensors in its "local" styles, and some 5.x releases in all styles."""
    styles = transformers.tensor_parallel_styles(module)
    if not styles or transformers.tensor_parallel_size(module) == 1:
        return False
    # "local_params" is about the forward pass. Between passes its parameters are DTensors.
    if any(style.startswith("local") and style != "local_params" for style in styles):
        return True
    return not any(map(_is_on_a_model_parallel_mesh, module.parameters()))


def _is_on_a_model_parallel_mesh(param: Any) -> bool:
    """FSDP2 makes DTensors of plain shards too, on a mesh that has only its own dimensions."""
    if not is_dtensor(param):
        return False
    names = param.device_mesh.mesh_dim_names
    return names is None or not all(name.startswith(("dp", "fsdp")) for name in names)


def _is_torch_stage(modules: Sequence[nn.Module], params: Sequence[nn.Parameter]) -> bool:
    """A stage points to its module, and nothing points back."""
    classes = stage_classes()
    if not classes:
        return False
    ours = {id(held) for held in (*modules, *params)}

    def runs_ours(stage: Any) -> bool:
        if stage_ranks(stage) <= 1:
            return False
        module = stage_module(stage)
        return any(id(held) in ours for held in (module, *module.parameters()))

    return bool(instances(classes, runs_ours))


def _trains_outside_ddp(module: nn.Module) -> bool:
    """DDP does not average these parameters' gradients, so each rank trains its own."""
    ignored = ignored_by_ddp(module)
    if not ignored:
        return False
    trained = (name for name, p in module.named_parameters() if p.requires_grad and not is_dtensor(p))
    return not set(ignored).isdisjoint(trained)


def _marked(param: nn.Parameter) -> str | None:
    if is_split(param):
        return base.MARKED_TENSOR
    if deepspeed.is_expert(param):
        return base.MARKED_EXPERTS
    return None
