"""The layout of a sentence-transformers model: modules.json, and a folder for each module."""

from __future__ import annotations

import functools
import inspect
import posixpath
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import peft, transformers
from dist_tiedsave.compat import sentence_transformers as upstream
from dist_tiedsave.compat.modules import buffers_of, children_of, parameters_of
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Source, TensorSet, TensorSpec
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts.plain import Arranged, Layout, LayoutError, Lead, Matched, asking, keep_once

# The tensors that a user's module saves in a format of its own. We load them from here.
_REST = "unlisted/modules"


class _Modules:
    """Runs the model's own `save` on its skeleton, for the small files and for each module's folder.

    The weights of such a model are of three kinds, by who writes them:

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

        def note(name: str, then: Callable[..., None], path: str, *args: Any, **kwargs: Any) -> None:
            paths[name] = Path(path)
            then(path, *args, **kwargs)

        def note_backbone(name: str, save_directory: str, *_: Any, **__: Any) -> None:
            paths[name] = Path(save_directory)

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


@dataclass(frozen=True)
class _Part:
    """A backbone or a stock module. Its files have its tensors' names without `prefix`."""

    prefix: str
    folder: str
    layout: Layout
    is_backbone: bool

    def own(self, tensors: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {tensor.name: tensor for tensor in self.own_of(list(tensors.values()))}

    def own_of(self, tensors: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [replace(t, name=t.name.removeprefix(self.prefix)) for t in tensors if t.name.startswith(self.prefix)]

    def stems(self) -> dict[str, str]:
        """Each set's stem in the whole folder, by its stem in this part's."""
        return {stem: posixpath.join(self.folder, stem) for stem in self.layout.stems()}


@dataclass(frozen=True)
class _Folders:
    """The folder of each part by its name, or else the reason why the parts cannot have folders."""

    by_part: dict[str, str]
    obstacle: str | None = None


class SentenceLayout(Layout):
    """If the folders cannot be written, it writes one set under the names in memory. It reads both forms."""

    def __init__(self, skeleton: Any, layout_for: Callable[[Any], Layout]) -> None:
        super().__init__(skeleton)
        self._modules, self._layout_for = _Modules(skeleton), layout_for

    def obstacle(self) -> str | None:
        """Why the folder that SentenceTransformer opens cannot be written, if it cannot. It is not collective."""
        return self._folders.obstacle

    @functools.cached_property
    def _folders(self) -> _Folders:
        try:
            for backbone in self._modules.backbones.values():
                if reason := self._layout_for(backbone).refusal():
                    return _Folders({}, reason)
            return _Folders(self._modules.find_folders())
        except LayoutError as error:
            return _Folders({}, error.cause)

    def _parts(self, folders: _Folders) -> list[_Part]:
        backbones, stock = self._modules.backbones, self._modules.stock
        return [
            _Part(f"{name}.", folder, self._layout_for(backbones.get(name, stock.get(name))), name in backbones)
            for name, folder in folders.by_part.items()
        ]

    def reads(self, tensors: Mapping[str, TensorSpec], options: Options) -> set[str]:
        names = set(tensors)
        for part in self._parts(self._folders):
            own = part.own(tensors)
            names -= {part.prefix + name for name in own.keys() - part.layout.reads(own, options)}
        return names

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        given = {tensor.name for tie in ties for tensor in tie}
        absent = [name for name, _ in self.model.named_parameters() if name not in given]
        is_partial = not ties or (options.trainable_only and absent)
        if options.for_stock_loader or is_partial:
            return super().arrange(ties, options, lead)
        folders = lead(lambda: self._folders)
        backbones = tuple(f"{name}." for name in self._modules.backbones)
        if lacking := next((name for name in absent if not name.startswith(backbones)), None):
            folders = _Folders({}, f"The state dict lacks {lacking}")
        if folders.obstacle:
            name = type(self.model).__name__
            warn_once(f"This {name} is saved as a plain module, which only load_model opens. {folders.obstacle}.")
            return super().arrange(ties, options, lead)
        return self._arrange_in_folders(self._parts(folders), ties, options, lead)

    def _arrange_in_folders(self, parts: list[_Part], ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        sets: list[TensorSet] = []
        inside: dict[str, Arranged] = {}
        left_out: list[str] = []
        needed: list[str] = []
        for part in parts:
            own_ties = [own for tie in ties if (own := part.own_of(tie))]
            # A stock module reads one file, and takes a second name of a tensor for a fault.
            arranged = part.layout.arrange(own_ties, options if part.is_backbone else Options(), lead)
            for weights in arranged.sets:
                stem = posixpath.join(part.folder, weights.stem)
                sets.append(replace(weights, stem=stem, splittable=weights.splittable and part.is_backbone))
            inside[part.folder] = arranged
            left_out += [part.prefix + name for name in arranged.left_out]
            needed += [part.prefix + name for name in arranged.needed_to_resume]

        left_out += self._second_names(parts, ties, left_out)
        prefixes = tuple(part.prefix for part in parts)
        if rest := [tie for tie in ties if not any(tensor.name.startswith(prefixes) for tensor in tie)]:
            sets.append(replace(keep_once(rest, Options()), stem=_REST))
        whole = [tensor for tie in ties for tensor in tie if not tensor.name.startswith(self._all_prefixes(parts))]
        save = self._modules.save
        return Arranged(sets, left_out, needed_to_resume=needed, inside=inside, whole=whole, write_with=save)

    def _all_prefixes(self, parts: Sequence[_Part]) -> tuple[str, ...]:
        """The prefixes of the parts, at every place where the model has them."""
        modules = {id(part.layout.model) for part in parts}
        return tuple(f"{n}." for n, module in self.model.named_modules(remove_duplicate=False) if id(module) in modules)

    def _second_names(self, parts: Sequence[_Part], ties: Sequence[Tie], left_out: Collection[str]) -> list[str]:
        """The other names of tensors that a part leaves out, where a Router has that part twice."""
        first, absent = tuple(part.prefix for part in parts), set(left_out)
        left = (tie for tie in ties if any(tensor.name in absent for tensor in tie))
        return [tensor.name for tie in left for tensor in tie if not tensor.name.startswith(first)]

    def _own_stems(self) -> list[str]:
        return [stem for part in self._parts(self._folders) for stem in part.stems().values()]

    def known_stems(self) -> list[str]:
        return list(dict.fromkeys([*self._own_stems(), "model", _REST]))

    def stems_among(self, stored: Collection[str]) -> list[str]:
        return [stem for stem in self.known_stems() if stem in stored] or self._own_stems() or self.stems()

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        at_root = listings["model"].tensors if "model" in listings else {}
        if any(name in live for name in at_root) or ("model" in listings and self.obstacle()):
            return super().match(listings, live)

        sources: dict[str, Source] = {}
        unexpected: list[str] = []
        optional: list[str] = []
        unnamed: list[tuple[Source, TensorSpec]] = []
        for part in self._parts(self._folders):
            stems = part.stems()
            if not all(stem in listings for stem in stems.values()):
                continue  # its tensors are reported as missing
            matched = part.layout.match({own: listings[stem] for own, stem in stems.items()}, part.own(live))
            sources |= {part.prefix + name: source for name, source in matched.sources.items()}
            unexpected += [part.prefix + name for name in matched.unexpected]
            optional += [part.prefix + name for name in matched.optional]
            unnamed += matched.unnamed
        if _REST in listings:
            rest = super().match({"model": listings[_REST]}, live)
            sources, unexpected = sources | rest.sources, unexpected + rest.unexpected
        return Matched(sources, unexpected, set(optional), unnamed)
