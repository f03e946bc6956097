"""How a framework is set up in this run: its engine, and what its own load takes."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.foreign.stock_folder import Setup, degrees_of, precision_of
from dist_tiedsave.format.run_state import PLAIN, EngineName
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.training.resume.parts import Parts


def setup_of(accelerator: Any, front_end: FrontEnd) -> Setup:
    state, engine = accelerator.state, accelerator.distributed_type.value
    if engine == "DEEPSPEED":
        return deepspeed_setup(state.deepspeed_plugin.deepspeed_config, front_end, accelerator.num_processes)
    if engine == "FSDP":
        kind = state.fsdp_plugin.state_dict_type.name
        return Setup(front_end, kind if kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT") else "per rank")
    return Setup(front_end, "plain")


def deepspeed_setup(config: Any, front_end: FrontEnd, ranks: int) -> Setup:
    stage = int(config.get("zero_optimization", {}).get("stage", 0))
    is_universal = bool(config.get("checkpoint", {}).get("load_universal"))
    return Setup(front_end, "deepspeed", stage, ranks, precision_of(config), is_universal, degrees_of(config))


def deepspeed_parts(
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    **_: object,
) -> Parts:
    """What the arguments of DeepSpeed's load_checkpoint ask for. Accelerate's load_state passes them on."""
    return Parts(
        optimizers=load_optimizer_states and not load_module_only,
        schedulers=load_lr_scheduler_states and not load_module_only,
        masters=not load_module_only,  # stock takes them also where it leaves out the rest of the optimizer's state
        strict=load_module_strict,
    )


def engine_name(accelerator: Any) -> EngineName:
    """The engine whose own files a native checkpoint holds."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return EngineName.of_zero(accelerator.state.deepspeed_plugin.zero_stage)
    if kind == "FSDP":
        return EngineName.FSDP2 if accelerator.is_fsdp2 else EngineName.FSDP1
    return PLAIN
