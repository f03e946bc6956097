"""Takes the adapters out of a skeleton, as `merge_and_unload` would, and has PEFT merge one layer."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn

from dist_tiedsave.compat import transformers as upstream
from dist_tiedsave.compat.base import loaded
from dist_tiedsave.compat.modules import children_of, parameters_of
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.tensors import TensorSpec, whole

_SAVE_THE_ADAPTER = "Leave out merge=True, and serve the adapter beside its base."


@dataclass(frozen=True)
class AdaptedLayer:
    """One of PEFT's layers. Both prefixes are of names in a state dict: the PEFT model's, and the merged model's."""

    module: nn.Module
    live_prefix: str
    prefix: str


class Unloaded:
    """The model that is left of a skeleton once its adapters are merged. It changes the skeleton."""

    def __init__(self, skeleton: nn.Module) -> None:
        self.layers: list[AdaptedLayer] = []
        # The prefix of each module that stays as it is, by the prefix that it has in the PEFT model.
        self.prefixes: dict[str, str] = {}
        self.model: nn.Module = self._unload(skeleton, "", "")

    def _unload(self, module: Any, live_prefix: str, prefix: str) -> Any:
        if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
            _refuse_unmergeable(module)
            return self._unload(module.base_model, f"{live_prefix}base_model.", prefix)
        if isinstance(module, BaseTuner):
            return self._unload(module.model, f"{live_prefix}model.", prefix)
        if isinstance(module, ModulesToSaveWrapper):
            names = {inner: name for name, inner in module.named_modules()}
            chosen = module.original_module
            if not module.disable_adapters:
                chosen = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            return self._unload(chosen, f"{live_prefix}{names[chosen]}.", prefix)
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            self.layers.append(AdaptedLayer(module, live_prefix, prefix))
            return module
        self.prefixes[live_prefix] = prefix
        upstream.forget_adapters(module)
        children = children_of(module)
        for name, child in children.items():
            if child is not None:
                children[name] = self._unload(child, f"{live_prefix}{name}.", f"{prefix}{name}.")
        return module


def _refuse_unmergeable(model: Any) -> None:
    for config in model.peft_config.values():
        if not isinstance(model.base_model, BaseTuner) or config.peft_type in ("XLORA", "SHADOW"):
            method = type(config).__name__.removesuffix("Config")
            raise UnsupportedError(f"{method} adapters cannot be merged into weights.", remedy=_SAVE_THE_ADAPTER)


def unload_layer(layer: Any, *, merge: bool) -> Any:
    """The module that takes the place of `layer`, which is used up. A disabled adapter is not merged."""
    merge = merge and not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge:
        layer.merge()
    return layer.get_base_layer()


def four_bit_scales(skeleton: nn.Module) -> dict[str, TensorSpec]:
    """What bitsandbytes adds to a state dict. Under FSDP the weights lose it, and only their modules keep it."""
    scales = {}
    for prefix, module in skeleton.named_modules(remove_duplicate=False):
        if isinstance(module, loaded("bitsandbytes.nn.modules", "Linear4bit")) and module.quant_state is not None:
            for key, value in module.quant_state.as_dict(packed=True).items():
                scales[f"{prefix}.weight.{key}"] = whole(f"{prefix}.weight.{key}", value)
    return scales


def make_dense(skeleton: nn.Module, tensors: dict[str, TensorSpec]) -> None:
    """Turns 4-bit layers into ordinary ones, given the dequantized `tensors`. PEFT would quantize what it merges."""
    packed = loaded("bitsandbytes.nn.modules", "Linear4bit")
    modules: list[tuple[str, Any]] = list(skeleton.named_modules(remove_duplicate=False))
    for name, module in modules:
        if isinstance(module, BaseTunerLayer) and isinstance(module.get_base_layer(), packed):
            if not isinstance(module, peft.tuners.lora.LoraLayer) or type(module).__name__ != "Linear4bit":
                raise UnsupportedError(
                    f"{name} has an adapter other than LoRA on 4-bit weights.",
                    remedy="Load the adapter on the unquantized base model, and merge that.",
                )
            module.__class__ = peft.tuners.lora.Linear
        elif isinstance(module, packed):
            module.__class__ = nn.Linear
            parameters_of(module)["weight"] = nn.Parameter(tensors[f"{name}.weight"].on_meta(), requires_grad=False)
        elif upstream.quantizer(module) is not None:
            module.config = copy.deepcopy(module.config)
            upstream.forget_quantization(module)
