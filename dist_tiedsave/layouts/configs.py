"""The config files of a transformers model. The live configs are never changed."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.dynamic_module_utils import custom_object_save

from dist_tiedsave.compat.transformers import has_custom_code, misplaced_generation_settings
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.format.text import json_bytes

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TIE_FLAG = "tie_word_embeddings"


def nested_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PretrainedConfig):
            yield from nested_configs(value)


def fingerprint(config: Any) -> str:
    """It changes with any setting, and is quicker to make than the config's JSON."""
    parts = [vars(part).items() for part in nested_configs(config)]
    return repr([[item for item in part if not isinstance(item[1], PretrainedConfig)] for part in parts])


def write_configs(model: Any, dtype: torch.dtype | None, folder: Path, *, cast: bool) -> None:
    config = copy.deepcopy(model.config)
    generation = copy.deepcopy(getattr(model, "generation_config", None)) if model.can_generate() else None
    config.architectures = [type(model).__name__]
    for part in nested_configs(config):
        takes_dtype = part is config or (cast and getattr(part, "dtype", None))
        if dtype and takes_dtype:
            part.dtype = dtype_name(dtype)
    if has_custom_code(model):
        custom_object_save(model, folder, config=config)
    if generation is not None:
        for name, value in misplaced_generation_settings(config).items():
            setattr(generation, name, value)
            setattr(config, name, None)
    write_config(config, folder, CONFIG)
    if generation is not None:
        write_config(generation, folder, GENERATION_CONFIG)


def write_config(config: Any, folder: Path, name: str) -> None:
    try:
        config.save_pretrained(folder)
    except ValueError as error:
        # Stock refuses, say, a temperature without do_sample. That is no reason to lose the weights.
        warn_once(f"{name} is written as it stands, though transformers objects to it: {error}")
        config.to_json_file(folder / name)


def set_untied(config: dict[str, Any], live: Any) -> None:
    """Turns the flag off in a config's JSON. The JSON omits defaults, so the live config says where it is on."""
    if getattr(live, TIE_FLAG, False):
        config[TIE_FLAG] = False
    for name, value in vars(live).items():
        if isinstance(value, PretrainedConfig) and isinstance(config.get(name), dict):
            set_untied(config[name], value)


def untied_json(text: bytes, live: Any) -> bytes:
    config = json.loads(text)
    set_untied(config, live)
    return json_bytes(config, sort_keys=True)


def reloaded_untied(model: Any) -> Any | None:
    """The config as it would load with the flag off, or None if that changes what the model computes."""
    classes = {type(module) for module in model.modules()}
    if any(_mentions_flag(getattr(inspect.unwrap(cls.forward), "__code__", None)) for cls in classes):
        return None
    as_saved = json.loads(model.config.to_json_string())
    edited = copy.deepcopy(as_saved)
    set_untied(edited, model.config)
    before, after = (type(model.config).from_dict(values) for values in (as_saved, edited))
    return after if _without_flag(before.to_dict()) == _without_flag(after.to_dict()) else None


def is_untied(config: Any | None) -> bool:
    """Some config classes turn the flag on again, whatever their file says."""
    return config is not None and not any(getattr(part, TIE_FLAG, False) for part in nested_configs(config))


def _mentions_flag(code: object) -> bool:
    if not isinstance(code, CodeType):
        return False
    return TIE_FLAG in (*code.co_names, *code.co_consts) or any(map(_mentions_flag, code.co_consts))


def _without_flag(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_flag(item) for name, item in value.items() if name != TIE_FLAG}
    return value
