"""The model that a config describes, built on the meta device from its library's own classes only."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.tensors import Source, TensorSpec, as_stored
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.layouts.diffusers import DiffusersLayout

# Settings that would fetch or run code from elsewhere, and that change no name or shape.
_UNTRUSTED = ("auto_map", "trust_remote_code", "use_pretrained_backbone", "custom_pipelines")
_QUANTIZED = "the model is quantized, so its files have other names and shapes than its class"


class NoArchitectureError(Exception):
    """The message says why, as a note for the user."""


@dataclass(frozen=True)
class Architecture:
    name: str
    # A DiffusersLayout, or a TransformersLayout, which is imported only where transformers is installed.
    layout: Any
    tensors: dict[str, TensorSpec]
    # Each alias that the config declares, with its source.
    declared: dict[str, str]

    def sources(self, tensors: Mapping[str, TensorSpec]) -> tuple[dict[str, Source], list[str]]:
        """What these tensors offer by the model's names, and the names that it has no use for."""
        return self.layout.sources(as_stored(tensors), self.tensors)  # type: ignore[no-any-return]

    def can_be_untied(self) -> bool:
        from dist_tiedsave.layouts import configs

        return configs.is_untied(configs.reloaded_untied(self.layout.model))

    def missing(self, present: Mapping[str, object]) -> list[str]:
        """Names that are neither present nor restored by a tie."""
        restored = {self.declared.get(name, name) for name in present}
        optional = self.layout.optional(self.tensors)
        return [n for n in self.tensors if n not in optional and self.declared.get(n, n) not in restored]


def is_diffusers_config(config: dict[str, Any] | None) -> bool:
    return config is not None and "_class_name" in config and "architectures" not in config


def find_architecture(config: dict[str, Any], tensors: Mapping[str, TensorSpec]) -> Architecture:
    if is_diffusers_config(config):
        return _diffusers_architecture(config)
    if importlib.util.find_spec("transformers") is None:
        raise NoArchitectureError("transformers is not installed")
    import transformers

    transformers.logging.set_verbosity_error()
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise NoArchitectureError(f"transformers has no model type {model_type!r}, and remote code is never run")
    if config.get("quantization_config"):
        raise NoArchitectureError(_QUANTIZED)
    named = [name.removeprefix("FSDP") for name in config.get("architectures") or () if isinstance(name, str)]
    known = [name for name in named if hasattr(transformers, name)]
    if named and not known:
        raise NoArchitectureError(f"transformers has no class {named[0]}, and remote code is never run")
    built, failure = [], "no class has this model type"
    for name in known[:1] or _classes_of(model_type):
        try:
            built.append(_build(name, config))
        except VersionError:
            raise
        except Exception as error:  # an untrusted config can make a constructor raise anything
            failure = f"{name} cannot be built from it ({type(error).__name__}: {error})"
    if not built:
        raise NoArchitectureError(failure)
    return min(built, key=lambda architecture: _misfit(architecture, tensors)) if len(built) > 1 else built[0]


def _diffusers_architecture(config: dict[str, Any]) -> Architecture:
    if importlib.util.find_spec("diffusers") is None:
        raise NoArchitectureError("diffusers is not installed")
    if config.get("quantization_config"):
        raise NoArchitectureError(_QUANTIZED)
    name = str(config["_class_name"]).removeprefix("FSDP")
    try:
        import diffusers

        diffusers.logging.set_verbosity_error()
        cls: Any = getattr(diffusers, name, None)
        if diffusers.ModelMixin not in getattr(cls, "__mro__", ()):
            raise NoArchitectureError(f"diffusers has no model {name}, and remote code is never run")
        with warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            model = describe(cls.from_config(_trusted(config)))
    except (NoArchitectureError, VersionError):
        raise
    except Exception as error:  # an untrusted config can make a constructor raise anything
        raise NoArchitectureError(f"{name} cannot be built from it ({type(error).__name__}: {error})") from error
    return Architecture(name, DiffusersLayout(model.skeleton()), model.tensors, {})


def _classes_of(model_type: str) -> list[str]:
    from transformers.models.auto import modeling_auto

    # Where several fit equally, as a tied language model and its base can, the earlier wins.
    first = ["MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"]
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        first = [first[1], "MODEL_FOR_MASKED_LM_MAPPING_NAMES"]
    others = [name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")]
    classes: list[str] = []
    for table in first + sorted(others):
        names = getattr(modeling_auto, table).get(model_type, ())
        classes += [names] if isinstance(names, str) else names
    return list(dict.fromkeys(classes))


def _build(name: str, config: dict[str, Any]) -> Architecture:
    import transformers

    from dist_tiedsave.layouts.configs import TIE_FLAG
    from dist_tiedsave.layouts.transformers import TransformersLayout

    cls = getattr(transformers, name)
    if not issubclass(cls, transformers.PreTrainedModel):
        raise TypeError("it is not a model")
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        model = describe(cls(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_trusted(config))))
    skeleton: Any = model.skeleton()
    # T5's config class forces the flag on, whatever the file says.
    head = skeleton.get_output_embeddings() if config.get(TIE_FLAG) is False and "text_config" not in config else None
    untied = [f"{owner}.weight" for owner, module in skeleton.named_modules() if module is head]
    layout = TransformersLayout(skeleton, untied, _in_shared_modules(model))
    return Architecture(name, layout, model.tensors, layout.declared_ties())


def _in_shared_modules(model: DescribedModel) -> dict[str, str]:
    """Each name, with the first name of the same attribute of the same module."""
    first: dict[tuple[int, str], str] = {}
    places = ((name, *name.rpartition(".")) for name in model.tensors)
    return {
        name: first.setdefault((id(model.modules[owner]), attribute), name)
        for name, owner, _, attribute in places
        if owner in model.modules
    }


def _trusted(value: Any) -> Any:
    if isinstance(value, list):
        return [_trusted(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: _trusted(v) for k, v in value.items() if k not in _UNTRUSTED and "_implementation" not in k}


def _misfit(architecture: Architecture, tensors: Mapping[str, TensorSpec]) -> tuple[float, int]:
    try:
        sources, unexpected = architecture.sources(tensors)
    except MismatchError:
        return float("inf"), 0
    misshapen = sum(source.shape != architecture.tensors[name].shape for name, source in sources.items())
    renamed = sum(source.name != name for name, source in sources.items())
    return len(architecture.missing(sources)) + len(unexpected) + misshapen, renamed
