"""Describes each host's own load, so that a stock checkpoint is left to it where it fits."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.foreign.stock_folder import Setup, degrees_of, precision_of
from dist_tiedsave.format.run_state import FrontEnd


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
