"""How torch, transformers, diffusers and PEFT give a module its first values."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import diffusers
from dist_tiedsave.compat.base import Mark, imported, need
from dist_tiedsave.compat.transformers import is_version_5, model_classes

_MODELING = "transformers.modeling_utils"
_INITIALIZED = Mark("_is_hf_initialized", _MODELING)
_TIED_KEYS = Mark("all_tied_weights_keys", _MODELING, since="5")
_PARTITIONS = "deepspeed.runtime.zero.partition_parameters"


def torch_initializer(module: nn.Module) -> Callable[[], object] | None:
    """`reset_parameters`, which torch's attention and transformer modules keep private."""
    name = "reset_parameters" if hasattr(type(module), "reset_parameters") else "_reset_parameters"
    return getattr(module, name) if hasattr(type(module), name) else None


def transformers_initializer(model: Any) -> Callable[[nn.Module], object]:
    """What from_pretrained calls on each module of `model`, for the tensors that the files lack."""
    initializer: Callable[[nn.Module], object] = need(model, "_init_weights", library="transformers")
    return initializer


def spare_from_transformers(tensor: torch.Tensor) -> None:
    """Marks a tensor so that transformers 5's initializers skip it."""
    setattr(tensor, _INITIALIZED.name, True)


def was_built_on_meta(model: nn.Module) -> bool:
    """Whether a transformers model shows that it was built under `torch.device("meta")`, even after `to_empty`.

    There, version 5 skips the initialization that marks each module. Version 4 marks them all the same, but its rotary
    embedding keeps a tensor that is no buffer, and so stays on the meta device.
    """
    if is_version_5():
        has_run_post_init = _TIED_KEYS.own(model) is not None  # a class that does not call it is never marked
        return has_run_post_init and not any(_INITIALIZED.own(module) for module in model.modules())
    attributes = (value for module in model.modules() for value in vars(module).values())
    return any(isinstance(value, torch.Tensor) and value.is_meta for value in attributes)


def configured_classes() -> tuple[type[Any], ...]:
    """The models that `build_again` takes."""
    return (*model_classes(), *diffusers.model_classes())


def build_again(model: Any) -> Any:
    """Another model of the same class and config."""
    config = copy.deepcopy(model.config)
    if not isinstance(model, model_classes()):
        return type(model).from_config(config)
    # Or the `from_config` of a submodel would enter zero.Init, whose work is collective.
    with imported(_MODELING, "set_zero3_state")():
        return type(model)(config)


def is_inside_zero_init() -> bool:
    partitions = sys.modules.get(_PARTITIONS)
    return partitions is not None and need(partitions, "top_level_context", library="deepspeed") is not None


def is_adapter_layer(module: nn.Module) -> bool:
    """A PEFT layer sets its matrices by the adapter's config, and not as their own `reset_parameters` would."""
    home = type(module).__module__
    return home.startswith("peft.tuners.") and not home.endswith(".model")
