"""The layout of a sentence-transformers model: modules.json, and a folder for each module."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Source, TensorSet, TensorSpec, Values
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts.plain import Arranged, Layout, LayoutError, Lead, Matched, keep_once
from dist_tiedsave.layouts.sentence_modules import Modules

# The tensors that a user's module saves in a format of its own. We load them from here.
_REST = "unlisted/modules"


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
        self._modules, self._layout_for = Modules(skeleton), layout_for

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
        return Arranged(sets, left_out, needed_to_resume=needed, inside=inside, whole=whole, write_with=self._write)

    def _all_prefixes(self, parts: Sequence[_Part]) -> tuple[str, ...]:
        """The prefixes of the parts, at every place where the model has them."""
        modules = {id(part.layout.model) for part in parts}
        return tuple(f"{n}." for n, module in self.model.named_modules(remove_duplicate=False) if id(module) in modules)

    def _second_names(self, parts: Sequence[_Part], ties: Sequence[Tie], left_out: Collection[str]) -> list[str]:
        """The other names of tensors that a part leaves out, where a Router has that part twice."""
        first, absent = tuple(part.prefix for part in parts), set(left_out)
        left = (tie for tie in ties if any(tensor.name in absent for tensor in tie))
        return [tensor.name for tie in left for tensor in tie if not tensor.name.startswith(first)]

    def _write(self, folder: Path, values: Values) -> None:
        self._modules.save(folder, values)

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
