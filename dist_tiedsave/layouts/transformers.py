"""The layout of stock save_pretrained, which from_pretrained and inference servers read."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat import transformers as upstream
from dist_tiedsave.core.errors import MismatchError, abbreviate
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing, Stored, dtype_name
from dist_tiedsave.core.tensors import Conversion, Converted, Source, TensorSet, TensorSpec, as_stored, torch_dtype
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts import configs
from dist_tiedsave.layouts.conversions import rules_of, try_on_meta
from dist_tiedsave.layouts.plain import Amendment, Arranged, Layout, Lead, Matched, asking, stem_of

# What a converter raises when its inputs are not the ones that it was written for.
_CONVERTER_ERRORS = (RuntimeError, ValueError, KeyError, IndexError, AttributeError, NotImplementedError, TypeError)
# The last few layouts that transformers was seen to read back. To try that is most of the work of planning for experts.
_READ_BACK: deque[object] = deque(maxlen=4)


class TransformersLayout(Layout):
    def __init__(
        self, skeleton: Any, never_tied: Collection[str] = (), built_tied: Mapping[str, str] | None = None
    ) -> None:
        """`built_tied` has the names in modules that the constructor shares, where those are known."""
        super().__init__(skeleton)
        self._never_tied, self._built_tied = never_tied, built_tied or {}
        # The model whose configs and own attributes are read.
        self._configured = skeleton

    def refusal(self) -> str | None:
        quantizer = upstream.quantizer(self._configured)
        if quantizer is not None and upstream.writes_its_own_weights(quantizer):
            return f"only {type(quantizer).__name__} can write these quantized weights"
        return None

    def declared_ties(self) -> dict[str, str]:
        declared = upstream.listed_ties(self.model)
        if declared is None:
            declared = {**self._built_tied, **self._ties_made_by_code}
        for alias in declared:
            for _ in declared:  # an alias may be the source of another
                declared[alias] = declared.get(declared[alias], declared[alias])
        return {a: source for a, source in declared.items() if a != source and a not in self._never_tied}

    @functools.cached_property
    def _ties_made_by_code(self) -> dict[str, str]:
        """transformers 4 ties in methods, so let them run on the skeleton and see what they do."""
        before = dict(self.model.named_parameters(remove_duplicate=False))
        names = {id(param): name for name, param in before.items()}
        self.model.tie_weights()
        after = {
            name: names.get(id(param), name) for name, param in self.model.named_parameters(remove_duplicate=False)
        }
        return {alias: source for alias, source in after.items() if alias != source and alias in before}

    @asking("transformers")
    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        ignored = set(upstream.not_saved(self.model))
        tie_of = {tensor.name: tie for tie in ties for tensor in tie if tensor.name not in ignored}
        tensors = {tensor.name: tensor for tie in ties for tensor in tie if tensor.name in tie_of}
        declared = {a: s for a, s in self.declared_ties().items() if a in tensors and s in tensors}
        apart = {alias: source for alias, source in declared.items() if tie_of[alias] is not tie_of[source]}

        # Whether the pairs that are apart also differ shows only in their checksums, after the write.
        # So an alias is left out only if it comes back whether or not the flag is then turned off.
        untied = configs.reloaded_untied(self.model) if apart else None
        flag_holds = not configs.is_untied(untied)
        aliases = {a: s for a, s in declared.items() if a not in apart and flag_holds and options.ties == "once"}

        written, on_disk = self._translate(tensors, options.save_original_format)
        aliases = {on_disk[a]: on_disk[s] for a, s in aliases.items() if a in on_disk and s in on_disk}

        def amendments(sums: Mapping[str, int]) -> dict[str, Amendment]:
            differ = [a for a, s in apart.items() if sums.get(on_disk.get(a, a), 0) != sums.get(on_disk.get(s, s), 1)]
            pairs = abbreviate(f"{alias} and {apart[alias]}" for alias in differ or apart)
            if differ and untied is not None:
                warn_once(
                    f"The config says tied, but {pairs} differ. Both are saved, and the saved config says untied."
                )
                return {configs.CONFIG: lambda text: configs.untied_json(text, self.model.config)}
            if differ:
                warn_once(
                    f"The config says tied, but {pairs} differ. Both are saved. The flag stays on, because it also "
                    "changes what this model computes: transformers 5 loads both, and other readers may tie them."
                )
            else:
                warn_once(f"The config says tied, but {pairs} are separate parameters, and training will part them.")
            return {}

        return Arranged(
            [TensorSet(stem_of("model", options), tuple(t for t in written if t.name not in aliases), aliases)],
            ignored,
            self.config_writer(ties, options),
            amendments if apart else None,
        )

    def config_writer(self, ties: Sequence[Tie], options: Options) -> Callable[[Path], None]:
        ignored = upstream.not_saved(self._configured)
        tensors = (tensor for tie in ties for tensor in tie if tensor.name not in ignored)
        dtype = next((t.dtype for t in tensors if t.kind == "parameter" and t.dtype.is_floating_point), None)
        return lambda folder: configs.write_configs(self._configured, dtype, folder, cast=options.dtype is not None)

    def _translate(self, tensors: dict[str, TensorSpec], as_stock: bool) -> tuple[list[TensorSpec], dict[str, str]]:
        """The tensors as the files hold them, and the new names of those that are only renamed."""
        unchanged = list(tensors.values()), {name: name for name in tensors}
        if not as_stock:
            return unchanged
        try:
            translation = rules_of(self.model).to_disk(list(tensors))
            if not translation.groups and all(old == new for old, new in translation.renamed.items()):
                return unchanged
            written = [replace(tensors[old], name=new) for old, new in translation.renamed.items()]
            for group in translation.groups:
                inputs = {name: tensors[name] for name in group.inputs}
                made, ranges = try_on_meta(group.run, inputs)
                conversion = Conversion(inputs, group.run, ranges)
                written += [TensorSpec(n, t.dtype, tuple(t.shape), conversion=conversion) for n, t in made.items()]
            if self._reads_back(written, tensors, translation.renamed):
                return written, translation.renamed
        except (*_CONVERTER_ERRORS, MismatchError) as error:
            logger.debug("Converting to the stock layout failed: %r", error)
        warn_once(
            f"transformers cannot read back its own file layout for this {type(self.model).__name__}, "
            "so the weights are saved under the names that the model has in memory."
        )
        return unchanged

    def _reads_back(self, written: list[TensorSpec], tensors: dict[str, TensorSpec], renamed: dict[str, str]) -> bool:
        live = [(name, tensor.shape) for name, tensor in tensors.items()]
        fingerprint = type(self.model), live, renamed, [(t.name, t.dtype, t.shape) for t in written]
        if fingerprint in tuple(_READ_BACK):  # another thread may add to it
            return True
        stored = as_stored({t.name: t for t in written})
        sources, _ = self._sources(stored, {**dict.fromkeys(self.model.state_dict()), **tensors})
        reads_back = len(stored) == len(written) and all(
            (source := sources.get(name)) is not None
            and source.shape == tensor.shape
            and (source.name == renamed.get(name) if isinstance(source, Stored) else name not in renamed)
            for name, tensor in tensors.items()
        )
        if reads_back:
            _READ_BACK.append(fingerprint)
        return reads_back

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        listing = listings["model"]
        sources, unexpected = self.sources(listing.by_any_name(), live)
        for alias, source in self.declared_ties().items():
            if alias in live and alias not in sources and source in sources:
                sources[alias] = sources[source]
        # Old files hold buffers that models no longer save.
        stale = [*upstream.may_be_unexpected(self.model), r"rotary_emb\.inv_freq", r"\bposition_ids$"]
        unexpected = [n for n in unexpected if n in listing.tensors and not any(re.search(p, n) for p in stale)]
        return Matched(self._with_ranges(sources, live), unexpected, self.optional(live))

    def _with_ranges(self, sources: dict[str, Source], live: Mapping[str, TensorSpec]) -> dict[str, Source]:
        """Where a save would only cut a tensor into the very tensors that are stored, a load need not fuse those."""
        fused = {n: s for n, s in sources.items() if isinstance(s, Converted) and s.shape == live[n].shape}
        if not fused:
            return sources
        with suppress(*_CONVERTER_ERRORS):
            for group in rules_of(self.model).to_disk(list(fused)).groups:
                name, stored = group.inputs[0], fused[group.inputs[0]].conversion.inputs
                made, ranges = try_on_meta(group.run, {name: live[name] for name in group.inputs})
                is_inverse = {n: tuple(t.shape) for n, t in made.items()} == {n: s.shape for n, s in stored.items()}
                is_all_of_one = len(group.inputs) == 1 and sum(t.numel() for t in made.values()) == live[name].numel
                if ranges and is_inverse and is_all_of_one:
                    sources[name] = replace(fused[name], ranges=tuple((stored[n], at) for n, (_, at) in ranges.items()))
        return sources

    def optional(self, live: Collection[str]) -> set[str]:
        missable = upstream.may_be_missing(self.model)
        unsaved = upstream.not_saved(self.model)
        return {name for name in live if name in unsaved or any(re.search(pattern, name) for pattern in missable)}

    def sources(
        self, stored: Mapping[str, Stored], live: Mapping[str, TensorSpec]
    ) -> tuple[dict[str, Source], list[str]]:
        """What stored tensors offer by live name, and the names of those that the model has no use for."""
        if all(name in live and source.shape == live[name].shape for name, source in stored.items()):
            # They may be under the names in memory, which the rules would garble.
            with suppress(MismatchError):
                sources, unexpected = self._sources(stored, live)
                if not unexpected and all(source.shape == live[name].shape for name, source in sources.items()):
                    return sources, []
            return dict(stored), []
        return self._sources(stored, live)

    def _sources(self, stored: Mapping[str, Stored], live: Collection[str]) -> tuple[dict[str, Source], list[str]]:
        translation = rules_of(self.model).to_live(list(stored), live)
        sources: dict[str, Source] = {}
        unexpected = []
        for name, target in translation.renamed.items():
            if target in live and target not in sources:
                sources[target] = stored[name]
            else:
                unexpected.append(name)
        for group in translation.groups:
            inputs = {name: stored[name] for name in group.inputs}
            try:
                made = group.run(
                    {n: torch.empty(s.shape, dtype=torch_dtype(s.dtype), device="meta") for n, s in inputs.items()}
                )
            except _CONVERTER_ERRORS as error:
                raise MismatchError(f"{abbreviate(inputs)} cannot be fused as this model needs: {error}") from error
            conversion = Conversion(inputs, group.run)
            for name, value in made.items():
                if name in live:
                    sources[name] = Converted(conversion, name, dtype_name(value.dtype), tuple(value.shape))
                else:
                    unexpected += group.inputs
        return sources, unexpected
