"""What the Accelerate and Trainer hooks share on the lower rungs."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.format.run_state import PLAIN, EngineName


def engine_name(accelerator: Any) -> EngineName:
    """The engine whose own files a native checkpoint holds."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return EngineName.of_zero(accelerator.state.deepspeed_plugin.zero_stage)
    if kind == "FSDP":
        return EngineName.FSDP2 if accelerator.is_fsdp2 else EngineName.FSDP1
    return PLAIN
