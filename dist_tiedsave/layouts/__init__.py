"""What the reader expects: the names on disk, which aliases may be left out, and the files beside the weights."""

from __future__ import annotations

from torch import nn

from dist_tiedsave.compat.peft import model_classes as peft_classes
from dist_tiedsave.compat.transformers import has_added_adapter
from dist_tiedsave.compat.transformers import model_classes as transformers_classes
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
    return isinstance(module, transformers_classes())


def is_peft(module: object) -> bool:
    return isinstance(module, peft_classes())


def has_adapters(module: object) -> bool:
    """A PEFT model, or a transformers model after add_adapter(). Both save their adapters alone."""
    return is_peft(module) or has_added_adapter(module)
