"""DeepSpeed's engine, how that writes its own checkpoints, and the parameters that ZeRO-3 has partitioned."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.base import Mark, check_class, check_mentions, imported, loaded, need
from dist_tiedsave.compat.modules import Wrapper

_need = functools.partial(need, library="deepspeed")
_ENGINE = "deepspeed.runtime.engine"
_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"
_MICS = "deepspeed.runtime.zero.mics_utils"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")

_OPTIMIZER = Mark("optimizer", _ENGINE)
_SHAPE = Mark("ds_shape", _PARTITIONS)
_LOCATION = Mark("final_location", _PARTITIONS)
_QUANT_SCALE = Mark("ds_quant_scale", _PARTITIONS)
_SECONDARY = Mark("ds_secondary_tensor", _PARTITIONS)
_ALLREDUCE = Mark("allreduce", "deepspeed.moe.experts")
_EXPERT_RANKS = Mark("ep_size", "deepspeed.moe.layer")
_BASE_SHARDS = Mark("zero_shards", "deepspeed.linear.optimized_linear")


def check() -> None:
    check_class(_ENGINE, "DeepSpeedEngine", "autotp_size", "zero_optimization_partition_weights")
    check_mentions(_ENGINE, "has_moe_layers", "pipeline_parallelism", "mp_world_size", "sequence_parallel_size")
    check_mentions(_ENGINE, *_COUNTERS)
    check_mentions(_PARTITIONS, "ds_tensor", "ds_numel", "ds_process_group", "ds_status", "partition_numel")
    check_mentions(_PARTITIONS, "AVAILABLE")
    for mark in (_OPTIMIZER, _SHAPE, _LOCATION, _QUANT_SCALE, _SECONDARY, _ALLREDUCE, _EXPERT_RANKS, _BASE_SHARDS):
        mark.check()


def engine_classes() -> tuple[type[Any], ...]:
    return loaded(_ENGINE, "DeepSpeedEngine")


def wrapper() -> Wrapper:
    return Wrapper(engine_classes(), "module", "deepspeed")


def is_started() -> bool:
    """Whether an engine can exist yet."""
    return sys.modules.get(_ENGINE) is not None and bool(imported("deepspeed.comm", "is_initialized")())


def is_built(engine: Any) -> bool:
    """Whether its constructor got far enough. An engine whose constructor failed may still be alive."""
    _OPTIMIZER.check()
    return _OPTIMIZER.name in vars(engine)


def is_stage3(engine: Any) -> bool:
    return bool(_need(engine, "zero_optimization_partition_weights")())


def uses_zenflow(engine: Any) -> bool:
    return bool(_need(engine, "zenflow"))


def has_experts(engine: Any) -> bool:
    """Asks the engine, and also looks for the mark that experts' parameters have."""
    return bool(_need(engine, "has_moe_layers")) or any(map(is_expert, engine.parameters()))


def is_expert(param: nn.Parameter) -> bool:
    return _ALLREDUCE.own(param) is False


def expert_group_sizes(engine: Any) -> list[int]:
    """For each layer of experts, the number of ranks that it is spread over."""
    return [size for size in map(_EXPERT_RANKS.own, engine.modules()) if size is not None]


def pipeline_stages(engine: Any) -> int:
    """The number of stages, or zero if the engine runs no pipeline."""
    return int(_need(engine.module, "num_stages")) if _need(engine, "pipeline_parallelism") else 0


def autotp_size(engine: Any) -> int:
    return int(_need(engine, "autotp_size")())


def model_parallel_size(engine: Any) -> int:
    """The ranks that share a pipeline's stage. Sequence parallelism counts too, though it splits no weights."""
    return int(_need(engine, "mp_world_size")) // max(pipeline_stages(engine), 1)


def sequence_parallel_size(engine: Any) -> int:
    return int(_need(engine, "sequence_parallel_size"))


def shards_base_weight(module: nn.Module) -> bool:
    """Whether it is an OptimizedLinear that holds only this rank's share of its frozen weight."""
    shards = _BASE_SHARDS.own(module)
    return shards is not None and int(shards) > 1


def step_counters(engine: Any) -> dict[str, int]:
    """The engine's counts of steps and samples, by the names of their attributes."""
    return {name: _need(engine, name) for name in _COUNTERS}


def writing_methods(engine: Any) -> list[tuple[Any, str]]:
    """The methods, each with its owner, that touch the disk between the collectives of save_checkpoint."""
    methods = [(engine, "_copy_recovery_script")]
    if (writer := _writer(engine)) is not None:
        methods += [(writer, "makedirs"), (writer, "save")]
    for owner, name in methods:
        _need(owner, name)
    # DeepSpeed 0.18 writes `latest` inside save_checkpoint itself. If this is absent, only that file goes unguarded.
    return [*methods, (engine, "_write_latest_tag")] if hasattr(engine, "_write_latest_tag") else methods


def finish_writing(engine: Any) -> None:
    """The decoupled writer is another process, for which the engine would wait only at its next step. Collective."""
    if (writer := _writer(engine)) is not None and _need(writer, "is_decoupled")():
        _need(engine, "_commit_decoupled_checkpoint")()


def _writer(engine: Any) -> Any:
    """DeepSpeed 0.18 leaves it None under ZeRO-3 with no optimizer."""
    return _need(engine, "checkpoint_engine")


def gathers_its_slices(engine: Any) -> bool:
    """Of DeepSpeed's kinds of model parallelism, stock code can put the whole model together only under AutoTP."""
    return bool(engine.autotp_size() > 1 and not engine.has_moe_layers)


def state_of_its_own(engine: Any) -> str | None:
    """Why only the engine's own files can hold its state, beyond its weights and its optimizer."""
    if engine.curriculum_learning_enabled():
        return "DeepSpeed's curriculum learning keeps a place in the data"
    if engine.random_ltd_enabled():
        return "DeepSpeed's random token dropping keeps a schedule"
    return None


def is_partitioned(value: object) -> bool:
    """Whether ZeRO-3 has partitioned it. The functions below take only such parameters."""
    return _SHAPE.on(value) is not None


def full_shape(param: Any) -> tuple[int, ...]:
    return tuple(_need(param, _SHAPE.name))


def full_numel(param: Any) -> int:
    return int(_need(param, "ds_numel"))


def partition(param: Any) -> torch.Tensor | None:
    """This rank's stripe, or None if that is on NVMe."""
    stripe: torch.Tensor | None = _need(param, "ds_tensor")
    return None if stripe is None or _LOCATION.on(stripe) == "nvme" else stripe


def partition_numel(param: Any) -> int:
    return int(_need(param, "partition_numel")())


def partition_group(param: Any) -> Any:
    """The ranks whose stripes make up the parameter once. Under MiCS, `ds_process_group` has its replicas too."""
    groups = vars(param).get("comm")
    if isinstance(groups, _mics_groups()):
        return _need(groups, "param_shard_group")
    return _need(param, "ds_process_group")


def _mics_groups() -> tuple[type[Any], ...]:
    """Newer releases have no MiCS."""
    return loaded(_MICS, "MiCS_CommGroups") if _MICS in sys.modules else ()


def new_partitioned_like(param: Any) -> nn.Parameter:
    """A parameter of zeros, partitioned as `zero.Init` would have. Collective."""
    new = nn.Parameter(torch.zeros(full_shape(param), dtype=param.dtype, device=param.device), param.requires_grad)
    _need(param, "convert_to_zero_parameters")(param_list=[new])
    return new


def is_quantized(stripe: torch.Tensor) -> bool:
    return _QUANT_SCALE.on(stripe) is not None


def drop_gathered_copy(param: Any) -> None:
    status = _need(param, "ds_status")
    if status is _need(type(status), "AVAILABLE"):
        _need(param, "partition")(has_been_updated=False)


def drop_secondary_copy(param: Any) -> None:
    """ZeRO++ keeps a second partition within each node, and makes it again where there is none."""
    if _SECONDARY.on(param) is not None:
        setattr(param, _SECONDARY.name, None)
