"""The wrappers that DeepSpeed puts around an optimizer: their master weights and their loss scales."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.compat.base import Mark, at_least, check_class, check_mentions, loaded, need

_need = functools.partial(need, library="deepspeed")
_STAGE3 = ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
_MICS = ("deepspeed.runtime.zero.mics", "MiCS_Optimizer")  # only older releases have it
_STAGE2 = ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer")
_BF16 = ("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer")
_FUSED = ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer")
_UNFUSED = ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer")
_MUON = ("deepspeed.runtime.zero.muon.muon_optimizer", "MuonWithAuxAdam")
# The base of DeepSpeedCPUAdam, DeepSpeedCPULion and DeepSpeedCPUAdagrad. Older releases have none.
_CPU_OPTIMIZER = ("deepspeed.ops.cpu_optimizer", "DeepSpeedCPUOptimizer")

# The attributes with each group's parameters, their flat buffer, and this rank's master weights.
_FLAT_GROUPS = {
    _STAGE2: ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    _BF16: ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    _FUSED: ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
_STAGE3_GROUPS = ("fp16_groups", "fp32_partitioned_groups_flat", "sub_group_to_group_id")
_SCALE_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter")

_SWAPS = Mark("swap_optimizer", _STAGE3[0])
_BACKUP = Mark("backup_optimizer", _STAGE3[0])
_REFRESH = Mark("refresh_fp32_params", _STAGE3[0])
_ZENFLOW = Mark("zenflow", _STAGE2[0])
_AUTOCAST_SCALER = Mark("torch_autocast_gradscaler", _STAGE2[0])
_LINK_STATE = Mark("_lazy_init_hp_params_optimizer_state", _STAGE2[0])
_SCALE_CONFIG = Mark("loss_scale_config", _FUSED[0], since="0.19.6")
_IS_DYNAMIC = Mark("dynamic_loss_scale", _FUSED[0])


@dataclass(frozen=True)
class Masters:
    """One tensor of master weights, and the parameters that it stands for, in order."""

    values: torch.Tensor
    # The index of its parameter group.
    group: int
    params: list[Any]
    # The buffer of which the parameters are views, if they have one.
    flat: torch.Tensor | None = None
    # The process group over which the masters of `flat` are cut, if they are.
    ranks: Any = None


def check() -> None:
    wraps_optimizer(None)
    check_class(*_STAGE3, "checkpoint_event_prologue", "checkpoint_event_epilogue")
    check_mentions(_STAGE3[0], *_STAGE3_GROUPS, "loss_scaler")
    check_mentions(_UNFUSED[0], _UNFUSED[1], "fp16_groups", "fp32_groups")
    for (module, name), attributes in _FLAT_GROUPS.items():
        check_mentions(module, name, *attributes)
    check_mentions("deepspeed.runtime.engine", "use_muon")
    for mark in (_SWAPS, _BACKUP, _REFRESH, _ZENFLOW, _AUTOCAST_SCALER, _LINK_STATE, _SCALE_CONFIG, _IS_DYNAMIC):
        mark.check()


def wraps_optimizer(optimizer: object) -> bool:
    """Whether this is one of the wrappers, or anyone's subclass of one."""
    return isinstance(optimizer, loaded("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"))


def inner(optimizer: Any) -> Any:
    return _need(optimizer, "optimizer")


def is_fused_adam(optimizer: object) -> bool:
    return isinstance(optimizer, loaded("deepspeed.ops.adam", "FusedAdam"))


def loads_as_cpu_optimizer(optimizer: Any) -> bool:
    """Whether its `load_state_dict` is that of DeepSpeed's CPU optimizers: torch's, and then `keeps_fp32_state`."""
    return any(type(optimizer).load_state_dict is base.load_state_dict for base in _cpu_optimizer_base())


def keeps_fp32_state(optimizer: Any) -> bool:
    """Whether its state is in fp32 whatever the dtype of its parameters."""
    return isinstance(optimizer, _cpu_optimizer_base()) and bool(_need(optimizer, "fp32_optimizer_states"))


def _cpu_optimizer_base() -> tuple[type[Any], ...]:
    """If DeepSpeed renames the module, its optimizers count as having load code that we do not know, which is safe."""
    return loaded(*_CPU_OPTIMIZER) if _CPU_OPTIMIZER[0] in sys.modules else ()


def is_on_nvme(optimizer: Any) -> bool:
    return bool(_SWAPS.on(optimizer))


def is_partly_offloaded(optimizer: Any) -> bool:
    return _BACKUP.on(optimizer) is not None


def uses_zenflow(optimizer: Any) -> bool:
    return bool(_ZENFLOW.on(optimizer))


def uses_muon(optimizer: Any) -> bool:
    check_mentions("deepspeed.runtime.engine", "use_muon")
    return any(group.get("use_muon") for group in inner(optimizer).param_groups)


def why_muon_is_not_portable(optimizer: Any) -> str | None:
    if not at_least("deepspeed", "0.20.3"):
        return "before DeepSpeed 0.20.3, two ranks may differ in Muon's momentum of a matrix that they share"
    if is_stage3(optimizer) and _need(optimizer, "save_muon_momentum_buffer_in_memory"):
        return "DeepSpeed keeps Muon's momentum outside the optimizer"
    return None


def keeps_whole_matrices(optimizer: Any, group: int) -> bool:
    """Whether Muon's momentum of this group is of whole matrices, and not of this rank's stripe."""
    is_muons = isinstance(optimizer, loaded(*_STAGE2)) and inner(optimizer).param_groups[group].get("use_muon")
    return bool(is_muons) and not _need(optimizer, "cpu_offload")


def is_muon(optimizer: object) -> bool:
    """Its `load_state_dict` is torch's, and then makes its Adam half share the new state and groups."""
    return (type(optimizer).__module__, type(optimizer).__name__) == _MUON


def adam_half(optimizer: Any) -> Any:
    """The optimizer that steps Muon's other parameters, and whose state Muon holds. Otherwise `optimizer` itself."""
    return (vars(optimizer).get("aux_optimizer") if is_muon(optimizer) else None) or optimizer


def is_stage3(optimizer: object) -> bool:
    return isinstance(optimizer, loaded(*_STAGE3))


def masters(optimizer: Any) -> list[Masters] | None:
    """The master weights. None for any class but DeepSpeed's five, since a subclass may keep them in another way."""
    cls = type(optimizer)
    if cls in loaded(*_STAGE3) or (cls.__module__, cls.__name__) == _MICS:
        params, flats, groups = (_need(optimizer, name) for name in _STAGE3_GROUPS)
        return [Masters(values, groups[index], params[index]) for index, values in enumerate(flats)]
    if cls in loaded(*_UNFUSED):
        groups = zip(_need(optimizer, "fp16_groups"), _need(optimizer, "fp32_groups"), strict=True)
        return [
            Masters(values, group, [param])
            for group, (params, copies) in enumerate(groups)
            for param, values in zip(params, copies, strict=True)
        ]
    for kind, attributes in _FLAT_GROUPS.items():
        if cls in loaded(*kind):
            groups = zip(*(_need(optimizer, name) for name in attributes), strict=True)
            return [
                Masters(values, group, params, flat, None if kind == _FUSED else _ranks(optimizer, group))
                for group, (params, flat, values) in enumerate(groups)
            ]
    return None


def _ranks(optimizer: Any, group: int) -> Any:
    return _need(optimizer, "real_dp_process_group")[group] or dist.group.WORLD


def can_refresh_masters(optimizer: Any) -> bool:
    return _REFRESH.on(optimizer) is not None


def refresh_masters(optimizer: Any) -> None:
    """Copies the weights into their masters."""
    _need(optimizer, _REFRESH.name)()


def release_parameters(optimizer: Any) -> None:
    """Has ZeRO-3 drop every gathered copy. An engine with no optimizer has a stand-in with another method for it."""
    _need(optimizer, "checkpoint_event_prologue" if wraps_optimizer(optimizer) else "partition_all_parameters")()


def gather_persistent_parameters(optimizer: Any) -> None:
    """Undoes `release_parameters` for the small parameters that ZeRO-3 keeps whole. Collective."""
    _need(optimizer, "checkpoint_event_epilogue")()


def keeps_views_of_state(optimizer: Any) -> bool:
    """Whether it keeps views for `safe_get_full_optimizer_state`, as stages 1 and 2 and the bf16 optimizer do."""
    return _LINK_STATE.on(optimizer) is not None


def renew_views_of_state(optimizer: Any, *, now: bool) -> None:
    """Unless `now`, they are renewed at the next step, by when every parameter has its state."""
    _need(optimizer, "_hp_optimizer_states_linked")
    optimizer._hp_optimizer_states_linked = False
    if now:
        _need(optimizer, _LINK_STATE.name)()


def dynamic_loss_scale(optimizer: Any) -> tuple[Any, dict[str, Any]]:
    """The object that adapts fp16's loss scale, and its counters by attribute. (None, {}) if nothing adapts it."""
    names: tuple[str, ...] = (*_SCALE_COUNTERS, "cur_hysteresis")
    if isinstance(optimizer, (*loaded(*_STAGE3), *loaded(*_STAGE2))):
        scaler = _need(optimizer, "loss_scaler")
        is_dynamic = _need(scaler, "dynamic")
    elif isinstance(optimizer, (*loaded(*_FUSED), *loaded(*_UNFUSED))):
        scaler = _SCALE_CONFIG.on(optimizer)
        if scaler is None:
            scaler = optimizer  # in 0.18.4 these two count for themselves
        # They gained hysteresis later than the other counters.
        if "cur_hysteresis" not in vars(scaler) and not at_least("deepspeed", "0.20.3"):
            names = _SCALE_COUNTERS
        is_dynamic = _IS_DYNAMIC.on(scaler)
    else:
        return None, {}
    return (scaler, {name: _need(scaler, name) for name in names}) if is_dynamic else (None, {})


def autocast_scaler(optimizer: Any) -> Any:
    """torch's GradScaler where DeepSpeed runs torch.autocast in fp16, and otherwise None."""
    return _AUTOCAST_SCALER.on(optimizer)
