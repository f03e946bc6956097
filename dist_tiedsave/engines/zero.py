"""DeepSpeed: ZeRO-3's partitioned parameters, and the master weights and counters of every stage."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat.base import instances, loaded
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.sharding import Seat
from dist_tiedsave.core.tensors import Tensor, in_stripe
from dist_tiedsave.engines.slots import NotPortableError, Slot

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALE_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_ALONE = Seat(None, 0)


def engine_classes() -> tuple[type[Any], ...]:
    return loaded("deepspeed.runtime.engine", "DeepSpeedEngine")


def find_engines(model: nn.Module) -> list[Any]:
    """The engines that train any of the model's parameters."""
    if isinstance(model, engine_classes()):
        return [model]
    if not engine_classes() or not sys.modules["deepspeed"].comm.is_initialized():
        return []
    ids = {id(param) for param in model.parameters()}
    return instances(engine_classes(), lambda e: "optimizer" in vars(e) and any(id(p) in ids for p in e.parameters()))


def parallelism(engine: Any) -> str | None:
    """The kind of parallelism, if any, under which ranks hold different tensors by the same name."""
    # has_moe_layers is the engine's word, and `allreduce` the experts' own.
    if engine.has_moe_layers or any(vars(param).get("allreduce") is False for param in engine.parameters()):
        return "DeepSpeed expert parallelism"
    if engine.pipeline_parallelism:
        return "DeepSpeed pipeline parallelism"
    if engine.autotp_size() > 1 or (engine.mp_world_size > 1 and engine.sequence_parallel_size == 1):
        return "DeepSpeed tensor parallelism"
    return None


def splits_nothing(engine: Any) -> bool:
    """Whether an engine that is set up for parallelism has only one rank in each group that would split the model."""
    if engine.autotp_size() > 1 or engine.mp_world_size > 1:
        return False
    if engine.pipeline_parallelism and engine.module.num_stages > 1:
        return False
    sizes = [module.ep_size for module in engine.modules() if "ep_size" in vars(module)]
    return all(size == 1 for size in sizes) and (bool(sizes) or engine.pipeline_parallelism)


def holds_transposed(engine: Any) -> bool:
    """ZenFlow transposes every matrix before ZeRO-3 partitions it, and turns it back only for a forward pass."""
    return bool(engine.zero_optimization_partition_weights() and wraps_optimizer(engine.optimizer) and engine.zenflow)


def describe_transposed(param: Any) -> Tensor:
    problem = (
        "is held transposed by ZenFlow under ZeRO-3. Use ZenFlow with ZeRO-2, or pass a gathered state_dict= "
        "in which you have transposed every matrix back."
    )
    return Tensor("", param.dtype, tuple(reversed(param.ds_shape)), problem=problem)


def is_partitioned(value: object) -> bool:
    return hasattr(value, "ds_shape")


def describe(param: Any) -> Tensor:
    """The partition is always current, even while the parameter is gathered, so saving needs no collective."""
    shape, stripe = tuple(param.ds_shape), param.ds_tensor
    problem = None
    if stripe is None or getattr(stripe, "final_location", None) == "nvme":
        problem = "is offloaded to NVMe. Pass state_dict=accelerator.get_state_dict(model)."
    elif hasattr(stripe, "ds_quant_scale") or stripe.dtype != param.dtype:
        problem = "is held quantized by DeepSpeed. Use trainable_only=True, or pass a gathered state_dict=."
    if problem or not param.ds_numel:
        return Tensor("", param.dtype, shape, problem=problem)
    return _partition(param, stripe.data)


def _partition(param: Any, stripe: torch.Tensor) -> Tensor:
    group = param.ds_process_group
    return in_stripe(tuple(param.ds_shape), stripe, 0, dist.get_world_size(group), Seat(group, dist.get_rank(group)))


@contextmanager
def filling(engines: Sequence[Any], params: Sequence[Any]) -> Iterator[None]:
    """Drops ZeRO-3's gathered copies, which new values would leave stale. Collective."""
    stage3 = [engine.optimizer for engine in engines if engine.zero_optimization_partition_weights()]
    for optimizer in stage3:
        if wraps_optimizer(optimizer):
            optimizer.checkpoint_event_prologue()
        else:
            optimizer.partition_all_parameters()  # the stand-in of an engine with no optimizer
    for param in params:
        if param.ds_status.name == "AVAILABLE":
            param.partition(has_been_updated=False)
    yield
    for param in params:
        if getattr(param, "ds_secondary_tensor", None) is not None:
            param.ds_secondary_tensor = None
    for optimizer in filter(wraps_optimizer, stage3):
        optimizer.checkpoint_event_epilogue()


def wraps_optimizer(optimizer: object) -> bool:
    """Whether this is one of DeepSpeed's optimizer wrappers, or anyone's subclass of one."""
    is_deepspeeds = any(cls.__module__.startswith("deepspeed.runtime.") for cls in type(optimizer).__mro__)
    return is_deepspeeds and hasattr(optimizer, "optimizer")


def check_refreshable(optimizer: Any) -> None:
    if not hasattr(optimizer, "refresh_fp32_params"):
        raise UnsupportedError(
            f"The master weights of DeepSpeed's {type(optimizer).__name__} cannot be reached, and its next step would "
            "undo the load. Nothing was loaded. Load the weights before you make the engine."
        )


def slots(optimizer: Any) -> list[Slot]:
    """The master weights of one of DeepSpeed's optimizer wrappers."""
    kind = type(optimizer).__name__
    if getattr(optimizer, "swap_optimizer", False):
        raise NotPortableError("DeepSpeed offloads the optimizer to NVMe (its own resume from there is not exact)")
    if getattr(optimizer, "zenflow", False):
        raise NotPortableError("DeepSpeed's ZenFlow holds matrices transposed, and has a second optimizer")
    if not type(optimizer).__module__.startswith("deepspeed.runtime."):
        raise NotPortableError(f"{kind} is a subclass of DeepSpeed's optimizer, and may keep its state in another way")
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        return [
            _slot(master, optimizer.sub_group_to_group_id[i], functools.partial(_cut_stage3, optimizer.fp16_groups[i]))
            for i, master in enumerate(optimizer.fp32_partitioned_groups_flat)
        ]
    if kind == "FP16_UnfusedOptimizer":
        return [
            _slot(master, group, functools.partial(_cut_flat, [(param, 0)], None))
            for group, (params, masters) in enumerate(zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True))
            for param, master in zip(params, masters, strict=True)
        ]
    names = {
        "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
        "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
        "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
    }.get(kind)
    if names is None:
        raise NotPortableError(f"DeepSpeed's {kind} keeps its state in a way that is not known here")
    found = []
    for group, (params, flat, master) in enumerate(zip(*(getattr(optimizer, name) for name in names), strict=True)):
        if any(param.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr() for param in params):
            raise NotPortableError("the parameters have left DeepSpeed's flat buffer")
        # DeepSpeed's own _hp_mapping is wrong under round_robin_gradients; the views are not.
        members = [(param, param.storage_offset() - flat.storage_offset()) for param in params]
        ranks = None if kind == "FP16_Optimizer" else optimizer.real_dp_process_group[group] or dist.group.WORLD
        found.append(_slot(master, group, functools.partial(_cut_flat, members, ranks)))
    return found


def check_portable(optimizer: Any) -> None:
    if getattr(optimizer, "backup_optimizer", None) is not None:
        raise NotPortableError("DeepSpeed offloads only part of the optimizer")
    if any(group.get("use_muon") for group in optimizer.optimizer.param_groups):
        raise NotPortableError("DeepSpeed's Muon state is not element-wise")


def state_was_made(optimizer: Any) -> None:
    """Stages 1 and 2 keep views of the state, for `safe_get_full_optimizer_state`."""
    if hasattr(optimizer, "_lazy_init_hp_params_optimizer_state"):
        optimizer._hp_optimizer_states_linked = False
        if all(optimizer.optimizer.state.get(slot.holder) for slot in slots(optimizer)):
            optimizer._lazy_init_hp_params_optimizer_state()


def _slot(master: torch.Tensor, group: int, cut: Any) -> Slot:
    return Slot(master, group, cut, master.data, is_master=True)


def _cut_flat(members: Sequence[tuple[Any, int]], ranks: Any, stripe: torch.Tensor) -> list[Tensor]:
    parts, seat = (1, _ALONE) if ranks is None else (dist.get_world_size(ranks), Seat(ranks, dist.get_rank(ranks)))
    return [replace(in_stripe(tuple(p.shape), stripe, offset, parts, seat), key=id(p)) for p, offset in members]


def _cut_stage3(params: Sequence[Any], flat: torch.Tensor) -> list[Tensor]:
    stripes = flat.detach().split([param.partition_numel() for param in params])
    return [replace(_partition(p, stripe), key=id(p)) for p, stripe in zip(params, stripes, strict=True)]


def _scaler(engine: Any) -> Any:
    scaler = getattr(engine.optimizer, "loss_scaler", None) or getattr(engine.optimizer, "loss_scale_config", None)
    return scaler if getattr(scaler, "dynamic", getattr(scaler, "dynamic_loss_scale", False)) else None


def counters(engine: Any) -> dict[str, Any]:
    found: dict[str, Any] = {name: getattr(engine, name) for name in _ENGINE_COUNTERS}
    if scaler := _scaler(engine):
        found |= {name: getattr(scaler, name) for name in _SCALE_COUNTERS}
    if autocast := getattr(engine.optimizer, "torch_autocast_gradscaler", None):
        found["autocast_scaler"] = autocast.state_dict()
    return found


def restore_counters(engine: Any, saved: dict[str, Any]) -> None:
    for holder, names in ((engine, _ENGINE_COUNTERS), (_scaler(engine), _SCALE_COUNTERS)):
        for name in (name for name in names if holder is not None and name in saved):
            setattr(holder, name, saved[name])
    if (autocast := getattr(engine.optimizer, "torch_autocast_gradscaler", None)) and saved.get("autocast_scaler"):
        autocast.load_state_dict(saved["autocast_scaler"])
