"""What the reader expects: the names on disk, which aliases may be left out, and the files beside the weights."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from dist_tiedsave.compat.diffusers import has_config
from dist_tiedsave.compat.diffusers import model_classes as diffusers_classes
from dist_tiedsave.compat.peft import model_classes as peft_classes
from dist_tiedsave.compat.sentence_transformers import model_classes as sentence_classes
from dist_tiedsave.compat.transformers import has_added_adapter
from dist_tiedsave.compat.transformers import model_classes as transformers_classes
from dist_tiedsave.layouts.diffusers import DiffusersLayout
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.layouts.sentence_transformers import SentenceLayout


def layout_for(skeleton: nn.Module) -> Layout:
    """`skeleton` is the model with no wrappers, on the meta device. The layout may change it."""
    if has_adapters(skeleton):
        from dist_tiedsave.layouts.peft import PeftLayout

        return PeftLayout(skeleton)
    if is_transformers(skeleton):
        from dist_tiedsave.layouts.transformers import TransformersLayout

        return TransformersLayout(skeleton)
    if is_diffusers(skeleton):
        return DiffusersLayout(skeleton)
    if is_sentence_model(skeleton):
        return SentenceLayout(skeleton, layout_for)
    return Layout(skeleton)


def layout_to_save(bare: nn.Module, make_skeleton: Callable[[], nn.Module]) -> Layout:
    """As `layout_for`, but it spares the skeleton where it can. `bare` has the live tensors, and is only read."""
    if not has_own_format(bare):
        return Layout(bare)
    if is_transformers(bare) and not has_adapters(bare):
        from dist_tiedsave.layouts.kept import KeptLayout

        return KeptLayout(bare, make_skeleton)
    return layout_for(make_skeleton())


def is_transformers(module: object) -> bool:
    return isinstance(module, transformers_classes())


def is_peft(module: object) -> bool:
    return isinstance(module, peft_classes())


def is_diffusers(module: object) -> bool:
    return isinstance(module, diffusers_classes()) and has_config(module)


def is_sentence_model(module: object) -> bool:
    return isinstance(module, sentence_classes())


def has_own_format(module: object) -> bool:
    """Whether it is a model of a library whose files we write."""
    return any(is_kind(module) for is_kind in (is_transformers, is_peft, is_diffusers, is_sentence_model))


def has_adapters(module: object) -> bool:
    """Whether it is a PEFT model, or a transformers model after add_adapter(). Both save only their adapters."""
    return is_peft(module) or (is_transformers(module) and has_added_adapter(module))
