"""DeepSpeed's model parallelism: AutoTP, AutoEP, `deepspeed.moe` and pipelines."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat.base import check_mentions, imported, loaded, need

_need = functools.partial(need, library="deepspeed")
_LAYERS = "deepspeed.module_inject.layers"
_AUTOEP = "deepspeed.module_inject.auto_ep_layer"
_MOE = "deepspeed.moe.sharded_moe"
_PIPELINE = "deepspeed.runtime.pipe.module"
# Older releases leave no map under this name. Their AutoTP is then refused, as it would be if the name changed.
_TP_RECORD = "ds_autotp_universal_checkpoint_meta"


def check() -> None:
    autotp_classes()
    check_mentions(_LAYERS, "tp_index", "tp_world_size")
    check_mentions(_MOE, "MOELayer", "ep_group", "ep_size", "num_local_experts")
    check_mentions(_PIPELINE, "PipelineModule", "tied_weight_attrs", "tied_comms")


def autotp_classes() -> tuple[type[Any], ...]:
    """The layers that AutoTP puts in. The second kind keeps no record of how it was split."""
    return loaded(_LAYERS, "TensorParallel_Layer", "TensorParallelConv2d")


def tensor_parallel_place(layer: nn.Module) -> tuple[int, int]:
    """This rank's number in the layer's group, and the size of the group."""
    if not isinstance(layer, autotp_classes()[0]):
        return _need(layer, "rank"), _need(layer, "world_size")
    return _need(layer, "tp_index"), _need(layer, "tp_world_size")


def split_record(param: nn.Parameter) -> tuple[tuple[int, ...], dict[str, Any]] | None:
    """The shape that a parameter had before AutoTP split it, and its affine map."""
    record = vars(param).get(_TP_RECORD, {}).get("conversion", {})
    return (tuple(record["original_shape"]), record["affine_map"]) if record.get("affine_map") else None


def autoep_classes() -> tuple[type[Any], ...]:
    """Empty in a release that has no AutoEP. Its experts are marked, so a renamed class would not pass unseen."""
    return loaded(_AUTOEP, "AutoEPMoELayer") if sys.modules.get(_AUTOEP) else ()


def autoep_experts(layer: nn.Module) -> range:
    """The numbers of this rank's experts."""
    count = _need(layer, "num_local_experts")
    return range(_need(layer, "ep_rank") * count, (_need(layer, "ep_rank") + 1) * count)


class ReplacedLayer(NamedTuple):
    """The names that a layer had for its tensors, before AutoEP replaced it."""

    router: str
    # The module that had `e_score_correction_bias`.
    correction: str
    # The experts that every token goes through, and their gate. Empty where there are none.
    shared: str
    shared_gate: str
    # With no `up`, `gate` has both. They are None where each expert was a module of its own.
    gate: str | None
    down: str | None
    up: str | None


def replaced_layers(engine: Any, model: nn.Module) -> dict[str, ReplacedLayer]:
    """What the engine's AutoEP finds in `model`, which it has not seen, by the names of the layers."""
    config = copy.copy(_need(_need(engine, "_config"), "expert_parallel_config"))
    layers = {}
    for spec in _need(imported("deepspeed.module_inject.auto_ep", "AutoEP")(model, config), "ep_parser")():
        is_stacked = _need(spec, "expert_storage") == "fused_3d"
        matrices = (_need(spec, f"expert_w{number}_name") for number in (1, 2, 3))
        names = [f"{_need(spec, 'experts_name')}.{name}" if name and is_stacked else None for name in matrices]
        router, correction = _need(spec, "router_name"), _need(spec, "e_score_correction_bias_path")
        shared = _need(spec, "shared_experts_name"), _need(spec, "shared_experts_gate_name")
        correction = router if correction is None else correction
        layers[_need(spec, "moe_module_name")] = ReplacedLayer(router, correction, *shared, *names)
    return layers


def moe_classes() -> tuple[type[Any], ...]:
    return loaded(_MOE, "MOELayer")


def first_expert(layer: nn.Module) -> int | None:
    """The number of this rank's first expert, or None until an engine has given the layer its group of ranks."""
    if _need(layer, "ep_size") == 1:
        return 0
    group = _need(layer, "ep_group")
    return None if group is None else dist.get_rank(group) * int(_need(layer, "num_local_experts"))


def pipeline_classes() -> tuple[type[Any], ...]:
    return loaded(_PIPELINE, "PipelineModule")


def kept_equal(pipeline: nn.Module) -> dict[str, list[str]]:
    """For each tied layer, by its name, the weights that DeepSpeed keeps equal between its stages."""
    return {
        f"tied_modules.{key}": list(_need(pipeline, "tied_weight_attrs")[key])
        for key in _need(pipeline, "tied_comms")
        if len(_need(pipeline, "tied_comms")[key]["ranks"]) > 1
    }
