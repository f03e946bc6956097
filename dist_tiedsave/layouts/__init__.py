"""What the reader expects: the names on disk, which aliases may be left out, and the files beside the weights."""

from __future__ import annotations

import sys

from torch import nn

from dist_tiedsave.layouts.plain import Layout


def layout_for(skeleton: nn.Module) -> Layout:
    """`skeleton` is the model with no wrappers, on the meta device. The layout may change it."""
    if has_adapters(skeleton):
        from dist_tiedsave.layouts.peft import PeftLayout

        return PeftLayout(skeleton)
    if is_transformers(skeleton):
        from dist_tiedsave.layouts.transformers import TransformersLayout

        return TransformersLayout(skeleton)
    return Layout(skeleton)


def is_transformers(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_peft(module: object) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def has_adapters(module: object) -> bool:
    """A PEFT model, or a transformers model after add_adapter(). Both save their adapters alone."""
    return is_peft(module) or bool(vars(module).get("_hf_peft_config_loaded"))
