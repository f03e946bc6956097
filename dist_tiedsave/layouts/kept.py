"""The names that a transformers model's tensors have on disk, kept from one save to the next.

To work them out takes a skeleton, which is a copy of the whole module tree. What is kept holds names and nothing live:
each save describes the tensors anew, so memory that has moved is never read, and none is kept alive.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dist_tiedsave.compat import transformers as upstream
from dist_tiedsave.compat.conversions import rules_used
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import TensorSet, TensorSpec
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts import configs
from dist_tiedsave.layouts.plain import Arranged, Lead
from dist_tiedsave.layouts.transformers import TransformersLayout


class _Kept(NamedTuple):
    fingerprint: list[object]
    # It has no tensors.
    tensor_set: TensorSet
    # Each tensor's name on disk, with its live name.
    names: dict[str, str]
    left_out: Collection[str]


# Those of the last few models.
_KEPT: deque[_Kept] = deque(maxlen=4)


class KeptLayout(TransformersLayout):
    """Makes the skeleton only if it has to. `bare` has the live tensors, and is only read."""

    def __init__(self, bare: Any, make_skeleton: Callable[[], Any]) -> None:
        super().__init__(bare)
        del self.model
        self._make_skeleton = make_skeleton
        self._live_names: dict[str, str] = {}

    @functools.cached_property
    def model(self) -> Any:
        return self._make_skeleton()

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        fingerprint = self._fingerprint(ties, options)
        live = {tensor.name: tensor for tie in ties for tensor in tie}
        for kept in tuple(_KEPT):  # another thread may add to it
            if kept.fingerprint == fingerprint:
                tensors = tuple(live[name].but(name=on_disk) for on_disk, name in kept.names.items())
                sets = [replace(kept.tensor_set, tensors=tensors)]
                return Arranged(sets, kept.left_out, self.config_writer(ties, options))

        arranged = super().arrange(ties, options, lead)
        [tensor_set] = arranged.sets
        # A conversion or an amendment would keep the skeleton alive, and through its attributes the model.
        if arranged.amendments is None and not any(tensor.conversion for tensor in tensor_set.tensors):
            names = {tensor.name: self._live_names[tensor.name] for tensor in tensor_set.tensors}
            _KEPT.append(_Kept(fingerprint, replace(tensor_set, tensors=()), names, arranged.left_out))
        return arranged

    def _translate(self, tensors: dict[str, TensorSpec], as_stock: bool) -> tuple[list[TensorSpec], dict[str, str]]:
        written, on_disk = super()._translate(tensors, as_stock)
        self._live_names = {new: old for old, new in on_disk.items()}
        return written, on_disk

    def _fingerprint(self, ties: Sequence[Tie], options: Options) -> list[object]:
        """All that `arrange` depends on. It is compared whole, and not hashed."""
        facts: list[object] = [options.ties, options.variant, options.save_original_format]
        facts += [[(tensor.name, tensor.dtype, tensor.shape) for tensor in tie] for tie in ties]
        models = upstream.model_classes()
        for module in self._configured.modules():
            facts.append((type(module).__module__, type(module).__qualname__))
            if isinstance(module, models):
                ties_and_omissions = repr((upstream.tie_patterns(module), upstream.not_saved(module)))
                facts.append((configs.fingerprint(module.config), ties_and_omissions, rules_used(module)))
        return facts
