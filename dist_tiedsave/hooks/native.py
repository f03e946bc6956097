"""What the Accelerate and Trainer hooks share on the lower rungs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.pretrained import SaveMethod


def engine_name(accelerator: Any) -> str:
    """The engine whose own files a native checkpoint holds."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return f"DeepSpeed ZeRO-{accelerator.state.deepspeed_plugin.zero_stage}"
    if kind == "FSDP":
        return "FSDP2" if accelerator.is_fsdp2 else "FSDP1"
    return PLAIN


@contextmanager
def stock_save_pretrained(model: torch.nn.Module) -> Iterator[None]:
    """Gives the models inside `model` their own save_pretrained back, for the length of one call."""
    with ExitStack() as stack:
        for module in model.modules():
            ours = vars(module).get("save_pretrained")
            if isinstance(ours, SaveMethod):
                stock = ours.replaced or functools.partial(type(module).save_pretrained, module)  # type: ignore[attr-defined]
                stack.enter_context(patched(module, save_pretrained=stock))
        yield
