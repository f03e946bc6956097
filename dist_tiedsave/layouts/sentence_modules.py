"""Runs a sentence-transformers model's own `save` on its skeleton, for the small files and for each module's folder."""

from __future__ import annotations

import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import peft, transformers
from dist_tiedsave.compat import sentence_transformers as upstream
from dist_tiedsave.compat.modules import buffers_of, children_of, parameters_of
from dist_tiedsave.core.patches import patched
from dist_tiedsave.layouts.plain import LayoutError, asking


class Modules:
    """The weights of such a model are of three kinds, by who writes them:

    backbones       transformers or PEFT models     we do, in their own layouts
    stock modules   Dense, LayerNorm and so on      we do, as the model.safetensors that they would write
    the rest        in modules of the user's        their own `save` does, and is given them whole
    """

    def __init__(self, skeleton: Any) -> None:
        _share_again(skeleton, {})
        self._model = skeleton
        self.backbones = _backbones(skeleton)
        self.stock = {
            name: module
            for name, module in skeleton.named_modules()
            if name and self._is_stock_module(name, module) and module.state_dict()
        }

    def _is_stock_module(self, name: str, module: nn.Module) -> bool:
        """A Router or a Transformer is not one, because it hands its weights on to what is inside it."""
        inside = list(module.modules())[1:]
        is_leaf = not any(_is_backbone(inner) or _can_save(inner) for inner in inside)
        return is_leaf and upstream.is_stock_method(module, "save") and not _is_within(name, self.backbones)

    def find_folders(self) -> dict[str, str]:
        """The folder of each backbone and stock module, by its name. The root is ""."""
        with tempfile.TemporaryDirectory() as scratch, asking("sentence-transformers"):
            paths = self.save(Path(scratch), {})
            folders = {name: "/".join(path.relative_to(scratch).parts) for name, path in paths.items()}
        if unsaved := [name for name in self.backbones if name not in folders]:
            raise LayoutError(f"Its module does not save {unsaved[0]} through save_pretrained.")
        if len(set(folders.values())) < len(folders):
            raise LayoutError("Two of its modules save their weights into one folder.")
        return folders

    def save(self, folder: Path, values: Mapping[str, torch.Tensor]) -> dict[str, Path]:
        """Returns where each backbone and stock module was asked to save.

        Backbones write nothing, and stock modules a file of empty tensors. The rest write `values`, by live name.
        """
        paths: dict[str, Path] = {}

        def note(name: str, then: Callable[..., None] | None, path: str, *args: Any, **kwargs: Any) -> None:
            paths[name] = Path(path)
            if then:
                then(path, *args, **kwargs)

        def note_backbone(name: str, save_directory: str, *_: Any, **__: Any) -> None:
            note(name, None, save_directory)

        self._give_values(values)
        (stock_class,) = upstream.model_classes()
        with ExitStack() as stack:
            for name, backbone in self.backbones.items():
                stack.enter_context(patched(backbone, save_pretrained=functools.partial(note_backbone, name)))
            for name, module in self.stock.items():
                own_save = functools.partial(type(module).save, module)
                stack.enter_context(patched(module, save=functools.partial(note, name, own_save)))
            # While a subclass's own `save` runs, the class has our stand-in, which wraps the stock method.
            inspect.unwrap(stock_class.save)(self._model, str(folder), create_model_card=False)
        return paths

    def _give_values(self, values: Mapping[str, torch.Tensor]) -> None:
        """A module's `save` cannot write a meta tensor. Ties among `values` are kept."""
        made: dict[int, torch.Tensor] = {}
        for owner, module in self._model.named_modules():
            if _is_within(owner, self.backbones):
                continue
            for table in (parameters_of(module), buffers_of(module)):
                for attribute, old in list(table.items()):
                    if old is None:
                        continue
                    shape = (0,) if _is_within(owner, self.stock) else old.shape
                    value = values.get(f"{owner}.{attribute}".removeprefix("."))
                    if value is None:
                        table[attribute] = _like(old, torch.zeros(shape, dtype=old.dtype, device="cpu"))
                    else:
                        table[attribute] = made.setdefault(id(value), _like(old, value))


def _like(old: torch.Tensor, value: torch.Tensor) -> Any:
    return nn.Parameter(value, requires_grad=False) if isinstance(old, nn.Parameter) else value


def _is_backbone(module: nn.Module) -> bool:
    return isinstance(module, (*transformers.model_classes(), *peft.model_classes()))


def _can_save(module: nn.Module) -> bool:
    return callable(getattr(type(module), "save", None))


def _is_within(name: str, owners: Mapping[str, object]) -> bool:
    return any(f"{name}.".startswith(f"{owner}.") for owner in owners)


def _backbones(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost ones, each under its first name."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if _is_backbone(module) and not _is_within(name, found):
            found[name] = module
    return found


def _share_again(module: nn.Module, first: dict[int, nn.Module]) -> None:
    """A skeleton has a copy of a module for each place where it is used. A Router saves a shared one only once."""
    children = children_of(module)
    for name, child in children.items():
        if child is not None:
            children[name] = first.setdefault(upstream.origin(child), child)
            if children[name] is child and not _is_backbone(child):
                _share_again(child, first)
