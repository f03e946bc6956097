"""diffusers' models: what they say of their own files. It imports no diffusers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from dist_tiedsave.compat.base import check_class, imported, loaded, need

Value = TypeVar("Value")

_need = functools.partial(need, library="diffusers")
_MODELING = "diffusers.models.modeling_utils"
_CONFIG = "_internal_dict"
_UNEXPECTED = "_keys_to_ignore_on_load_unexpected"
_RENAME, _EARLIER_RENAME = "_fix_state_dict_keys_on_load", "_convert_deprecated_attention_blocks"
_QUANTIZED_STATE = "get_state_dict_and_metadata"


def check() -> None:
    check_class(_MODELING, "ModelMixin", "save_pretrained", _UNEXPECTED)


def model_classes() -> tuple[type[Any], ...]:
    return loaded(_MODELING, "ModelMixin")


def has_config(model: object) -> bool:
    """A container such as MultiControlNetModel has no config, and nor has a class whose constructor records none."""
    return isinstance(model, loaded("diffusers.configuration_utils", "ConfigMixin")) and hasattr(model, "config")


def detach_config(skeleton: Any) -> None:
    """Gives a copy of a model a config of its own, since diffusers adds entries to the one that it writes."""
    vars(skeleton)[_CONFIG] = copy.deepcopy(_need(skeleton, _CONFIG))


def may_be_unexpected(model: Any) -> Collection[str]:
    """Patterns of the names that its files may have, and that it ignores."""
    return tuple(_need(model, _UNEXPECTED) or ())


def under_current_names(model: Any, stored: Mapping[str, Value]) -> dict[str, Value]:
    """Old files, such as those of Stable Diffusion's autoencoder, have other names for their attention layers."""
    renamed = dict(stored)
    rename = _RENAME if hasattr(model, _RENAME) else _EARLIER_RENAME
    _need(model, rename)(renamed)
    return renamed


def quantizer(model: object) -> Any:
    """The quantizer, if from_pretrained has quantized the model."""
    return vars(model).get("hf_quantizer")


def writes_its_own_weights(quantizer: object) -> bool:
    """Whether the quantizer puts other tensors into the files than the state dict has. None does in old releases."""
    stock = getattr(imported("diffusers.quantizers.base", "DiffusersQuantizer"), _QUANTIZED_STATE, None)
    return getattr(type(quantizer), _QUANTIZED_STATE, None) is not stock
