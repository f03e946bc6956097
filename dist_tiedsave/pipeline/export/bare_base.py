"""Exports a transformers or diffusers model that has PEFT's layers in it, such as `peft_model.get_base_model()`.

from_pretrained builds the class without those layers. It would not find `q_proj.weight` under the live name
`q_proj.base_layer.weight`, and would fill it with noise. So the files have the adapted layers in both forms:

| form                                          | for                                                |
|-----------------------------------------------|----------------------------------------------------|
| merged, under the class's own names           | from_pretrained                                    |
| as they are in memory, in `unlisted/`         | load_model into a model that has the same adapters |

Where a script or stock code may look for the live names in the model's own file, the second form lies there too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import TensorSpec, cast
from dist_tiedsave.core.ties import Tie, find_ties
from dist_tiedsave.layouts import is_diffusers, layout_for
from dist_tiedsave.layouts.plain import Arranged, Lead, keep_once
from dist_tiedsave.pipeline.export.merging import MergedLayout


class BothFormsLayout(MergedLayout):
    def __init__(self, skeleton: Any, unlisted: Mapping[str, TensorSpec], live_stem: str) -> None:
        """`live_stem` names the set for the second form."""
        super().__init__(skeleton, unlisted)
        self._live_stem = live_stem

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        try:
            model, merged = self.merged(ties, options.dtype)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"This {type(self.model).__name__} has PEFT's layers in it, which from_pretrained finds only if they "
                f"are merged. {error.cause}.",
                remedy="Save the PeftModel for the adapter alone, or call unload() first for the base alone. "
                "For a base in 4 bits, save_model merges if it is given dtype=.",
            ) from error
        arranged = layout_for(model).arrange(find_ties(merged), options, lead)
        names = {tensor.name for tensor in merged}
        in_layers = [[cast(tensor, options.dtype) for tensor in tie if tensor.name not in names] for tie in ties]
        live = keep_once([tie for tie in in_layers if tie], Options(ties="copy"))
        if options.for_stock_loader or is_diffusers(model):
            sets = [replace(own, tensors=(*own.tensors, *live.tensors)) for own in arranged.sets]
        else:
            sets = [*arranged.sets, replace(live, stem=self._live_stem)]
        return replace(arranged, sets=sets)
