"""The layout of diffusers' save_pretrained, which its from_pretrained reads."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.compat import diffusers as upstream
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.names import DIFFUSION
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import Source, TensorSet, TensorSpec
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts.plain import Arranged, Layout, Lead, Matched, stem_of


class DiffusersLayout(Layout):
    def refusal(self) -> str | None:
        quantizer = upstream.quantizer(self.model)
        if quantizer is not None and upstream.writes_its_own_weights(quantizer):
            return f"only {type(quantizer).__name__} can write these quantized weights"
        return None

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        # from_pretrained restores no alias, so every name is written.
        weights = TensorSet(stem_of(DIFFUSION, options), tuple(tensor for tie in ties for tensor in tie))
        sets = [weights]
        if options.for_stock_loader:
            # Trainer looks for `model`. Only that set is split, since Accelerate refuses a folder with two indexes.
            copies = tuple(replace(tensor) for tensor in weights.tensors)
            sets = [replace(weights, splittable=False), TensorSet("model", copies)]
        return Arranged(sets, write_files=self._write_config)

    def _write_config(self, folder: Path) -> None:
        try:
            upstream.detach_config(self.model)
            self.model.to_json_string()
        except Exception as error:  # a constructor may have recorded anything. That is no reason to lose the weights.
            name = type(self.model).__name__
            warn_once(f"{name} is saved with no config, because diffusers cannot write it as JSON: {error}")
        else:
            self.model.save_config(str(folder))

    def stems_among(self, stored: Collection[str]) -> list[str]:
        """The first of these that is stored:

        diffusion_pytorch_model         what from_pretrained reads
        model                           what stock Accelerate and Trainer write, and release 0.1.0 wrote
        diffusion_pytorch_model.fp16    or any other variant, if it is the only one
        """
        variants = [stem for stem in stored if stem.startswith(f"{DIFFUSION}.")]
        choices = (DIFFUSION, "model", *(variants if len(variants) == 1 else ()))
        return [next((stem for stem in choices if stem in stored), DIFFUSION)]

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        (listing,) = listings.values()
        sources, unexpected = self.sources(listing.by_any_name(), live)
        harmless = upstream.may_be_unexpected(self.model)
        unexpected = [n for n in unexpected if n in listing.tensors and not any(re.search(p, n) for p in harmless)]
        return Matched(sources, unexpected)

    def sources(
        self, stored: Mapping[str, Stored], live: Mapping[str, TensorSpec]
    ) -> tuple[dict[str, Source], list[str]]:
        """What stored tensors offer by live name, and the names of those that the model has no use for."""
        if not stored.keys() <= live.keys():
            stored = upstream.under_current_names(self.model, stored)
        sources: dict[str, Source] = {name: source for name, source in stored.items() if name in live}
        return sources, [name for name in stored if name not in live]
