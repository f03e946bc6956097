"""PEFT's models. It imports no PEFT."""

from __future__ import annotations

from typing import Any

from torch import nn

from dist_tiedsave.compat.base import Mark, check_class, loaded

_TUNERS = "peft.tuners.tuners_utils"
_SPLIT = Mark("_tp_info", "peft.tuners.lora.model", since="0.22")


def check() -> None:
    check_class("peft", "PeftModel", "save_pretrained", "get_base_model", "create_or_update_model_card")
    loaded("peft", "get_peft_model_state_dict")
    check_class(_TUNERS, "BaseTunerLayer", "merge", "get_base_layer")
    _SPLIT.check()


def model_classes() -> tuple[type[Any], ...]:
    return loaded("peft", "PeftModel")


def is_adapted_layer(module: object) -> bool:
    """Whether PEFT has put it in the place of one of a model's layers."""
    return isinstance(module, loaded(_TUNERS, "BaseTunerLayer"))


def is_split(module: nn.Module) -> bool:
    """Whether it is an adapter's layer that PEFT has split by tensor parallelism."""
    return _SPLIT.own(module) is not None
