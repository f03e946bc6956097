"""PEFT's models, and the layers that it puts into a base model in place of the model's own. It imports no PEFT."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from dist_tiedsave.compat.base import Mark, at_least, check_class, imported, loaded
from dist_tiedsave.compat.modules import children_of
from dist_tiedsave.compat.transformers import forget_adapters, is_version_5

_TUNERS = "peft.tuners.tuners_utils"
_SPLIT = Mark("_tp_info", "peft.tuners.lora.model", since="0.22")
# The children under which PEFT keeps the module that it has replaced.
_INNER = ("base_layer", "original_module", "token_adapter")
# A child with a trainable copy of that module for each adapter.
COPIES = "modules_to_save"
INSIDE_PEFT_MODEL = "base_model.model."
_LORA_MATRICES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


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


def inner_name(module: nn.Module) -> str | None:
    """The child that PEFT's layer has taken the place of. None for any other module."""
    if not any(cls.__module__.startswith("peft.") for cls in type(module).__mro__):
        return None
    return next((name for name in _INNER if children_of(module).get(name) is not None), None)


def without_layers(skeleton: nn.Module) -> nn.Module:
    """Puts back the modules that PEFT has replaced. It changes the skeleton."""
    forget_adapters(skeleton)
    children = children_of(skeleton)
    for name, child in children.items():
        if child is not None:
            while inner := inner_name(child):
                child = children_of(child)[inner]
            children[name] = without_layers(child)
    return skeleton


def is_in_a_layer(name: str) -> bool:
    """Whether it names a tensor of a module that PEFT has replaced."""
    return any(word in _INNER for word in name.split("."))


def in_both_forms(names: Collection[str]) -> set[str]:
    """The names in those layers that are there both merged and as PEFT holds them.

    Given `q.weight`, `q.base_layer.weight`, `q.lora_A.default.weight` and `k.weight`, these are the first three.
    """
    layers = set()
    for name in filter(is_in_a_layer, names):
        words = name.split(".")
        layer = ".".join(itertools.takewhile(lambda word: word not in _INNER, words)) + "."
        merged = layer.replace(INSIDE_PEFT_MODEL, "")
        if merged + words[-1] in names:
            layers |= {layer, merged}
    prefixes = tuple(layers)
    return {name for name in names if name.startswith(prefixes)}


def configs_of(model: nn.Module) -> Mapping[str, Any]:
    """Each adapter's config, by its name. PEFT leaves them on the model that it has put layers into."""
    return vars(model).get("peft_config") or {}


def is_plain_lora(config: Any) -> bool:
    """Whether the adapter starts the same on any base. PiSSA's and its like are computed from the base's values."""
    return config.peft_type == "LORA" and config.init_lora_weights in (True, "gaussian")


def pinned_revision(config: Any, hub_id: str) -> str | None:
    """The revision of `hub_id` that the adapter was trained on, if it records one. Another model's does not count.

    The owner is not compared: the hub still answers to a model's old id, such as `gpt2`, after it has moved.
    """
    recorded = config.base_model_name_or_path or hub_id
    is_same = recorded.rpartition("/")[2].lower() == hub_id.rpartition("/")[2].lower()
    return (config.revision or None) if is_same else None


def adapter_of_matrix(name: str) -> str | None:
    """Gives "default" for "q_proj.lora_A.default.weight", and None for a tensor that is not one of LoRA's matrices."""
    words = name.split(".")
    return next((after for word, after in itertools.pairwise(words) if word in _LORA_MATRICES), None)


def in_todays_names(model: nn.Module, config: Any, adapter: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """What PEFT makes of an adapter's tensors from transformers 4, such as one pair for each expert."""
    if not at_least("peft", "0.19") or not is_version_5():
        return dict(values)
    convert = imported("peft.utils.transformers_weight_conversion", "convert_peft_adapter_state_dict_for_transformers")
    converted: dict[str, Any] = convert(model, config, dict(values), adapter)
    return converted


def reset_lora(layer: Any, adapter: str, config: Any) -> None:
    layer.reset_lora_parameters(adapter, config.init_lora_weights)


def rank_allocator(module: nn.Module) -> Any:
    """What prunes the ranks of an AdaLoRA model that is being trained. None for any other module."""
    return vars(module).get("rankallocator") if isinstance(module, loaded("peft", "AdaLoraModel")) else None
