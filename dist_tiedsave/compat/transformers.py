"""transformers' models: what they say of their own files, and how they were distributed. It imports no transformers."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from dist_tiedsave.compat.base import Mark, at_least, check_class, imported, loaded, need

_need = functools.partial(need, library="transformers")
_MODELING = "transformers.modeling_utils"
_PIPELINE = "transformers.distributed.pipeline_parallel"
_IGNORED_KEYS = ("_keys_to_ignore_on_save", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected")
_QUANTIZED_STATE = "get_state_dict_and_metadata"

_QUANTIZER = Mark("hf_quantizer", _MODELING)
_DISTRIBUTED_CONFIG = Mark("distributed_config", _MODELING)
_STAGE = Mark("_pp_stage", _PIPELINE, since="5.17")
_ABSENT_LAYER = Mark("PipelineIdentityLayer", _PIPELINE, since="5.17")


def check() -> None:
    check_class(
        _MODELING, "PreTrainedModel", *_IGNORED_KEYS, "_tied_weights_keys", "_auto_class", "_hf_peft_config_loaded"
    )
    check_class(_MODELING, "PreTrainedModel", "_tp_plan", "_tp_size")
    check_class("transformers.quantizers.base", "HfQuantizer", _QUANTIZED_STATE)
    if model_classes() and is_version_5():
        check_class(_MODELING, "PreTrainedModel", "get_expanded_tied_weights_keys")
    for mark in (_QUANTIZER, _DISTRIBUTED_CONFIG, _STAGE, _ABSENT_LAYER):
        mark.check()


def is_version_5() -> bool:
    return at_least("transformers", "5")


def model_classes() -> tuple[type[Any], ...]:
    return loaded(_MODELING, "PreTrainedModel")


def _set_on(module: object, name: str) -> Any:
    """The instance's own value of an attribute for which PreTrainedModel has a default."""
    check_class(_MODELING, "PreTrainedModel", name)
    return vars(module).get(name)


def has_added_adapter(module: object) -> bool:
    return bool(_set_on(module, "_hf_peft_config_loaded"))


def forget_adapters(module: object) -> None:
    """Makes a skeleton whose adapters are being merged look like a whole model."""
    for name in ("_hf_peft_config_loaded", "peft_config"):
        vars(module).pop(name, None)


def not_saved(model: Any) -> Collection[str]:
    """The names that the model leaves out of its files."""
    return tuple(_need(model, "_keys_to_ignore_on_save") or ())


def may_be_missing(model: Any) -> Collection[str]:
    """Patterns of the names that its files need not have."""
    return tuple(_need(model, "_keys_to_ignore_on_load_missing") or ())


def may_be_unexpected(model: Any) -> Collection[str]:
    """Patterns of the names that its files may have, and that it ignores."""
    return tuple(_need(model, "_keys_to_ignore_on_load_unexpected") or ())


def tie_patterns(model: Any) -> object:
    """What the model itself says of its ties, in the form of this release."""
    return _need(model, "_tied_weights_keys")


def listed_ties(model: Any) -> dict[str, str] | None:
    """Each alias with its source. None in transformers 4, which ties in methods and has no such list."""
    if not is_version_5():
        return None
    return dict(_need(model, "get_expanded_tied_weights_keys")(all_submodels=True))


def has_custom_code(model: Any) -> bool:
    """Whether its source files are saved beside its weights."""
    return _need(model, "_auto_class") is not None


def misplaced_generation_settings(config: Any) -> dict[str, Any]:
    """transformers 4 lets these lie in the model's config, and moves them when it saves."""
    return {} if is_version_5() else dict(_need(config, "_get_non_default_generation_parameters")())


def quantizer(model: object) -> Any:
    """The quantizer, if from_pretrained has quantized the model."""
    return _QUANTIZER.own(model)


def forget_quantization(model: Any) -> None:
    """Makes a skeleton look unquantized. It changes the config, which must be the skeleton's own."""
    _need(quantizer(model), "remove_quantization_config")(model)


def writes_its_own_weights(quantizer: object) -> bool:
    """Whether the quantizer puts other tensors into the files than the state dict has."""
    stock = _need(imported("transformers.quantizers.base", "HfQuantizer"), _QUANTIZED_STATE)
    return _need(type(quantizer), _QUANTIZED_STATE) is not stock


def tensor_parallel_size(module: object) -> int:
    return int(_set_on(module, "_tp_size") or 1)


def tensor_parallel_styles(module: object) -> list[str]:
    """The styles in its plan, which a model has even where it is not split."""
    return [str(style) for style in (_set_on(module, "_tp_plan") or {}).values()]


def has_distributed_config(model: Any) -> bool:
    return _DISTRIBUTED_CONFIG.on(model.config) is not None


def is_pipeline_stage(module: object) -> bool:
    """Only the whole model is marked. Its submodules have stand-ins for the layers of other ranks."""
    _ABSENT_LAYER.check()
    return _STAGE.own(module) is not None or type(module).__name__ == _ABSENT_LAYER.name
