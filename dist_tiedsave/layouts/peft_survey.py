"""Asks PEFT which tensors make up an adapter's file, without having their values."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model_state_dict
from torch import nn

from dist_tiedsave.compat.modules import buffers_of, notice_new_weights, parameters_of
from dist_tiedsave.compat.peft import is_split
from dist_tiedsave.core.tensors import TensorSpec, Values
from dist_tiedsave.layouts.plain import LayoutError, asking


@dataclass(frozen=True)
class Survey:
    """The entries of one adapter's file, by their names on disk."""

    # Entries of the model's state dict, with their live names.
    direct: dict[str, str]
    # The dtype and shape of the rest: a prompt encoder's output, pruned matrices, SHiRA's indices.
    computed: dict[str, tuple[torch.dtype, tuple[int, ...]]]


class Surveyor:
    """Runs PEFT's own selection on a skeleton, with a stand-in for each of `tensors`."""

    def __init__(self, skeleton: Any, tensors: Mapping[str, TensorSpec]) -> None:
        self._model = skeleton
        self._modules: dict[str, nn.Module] = dict(skeleton.named_modules(remove_duplicate=False))
        self._owners = {name: self._owner(name) for name in tensors}
        self._stand_ins: Values = {}
        for name, tensor in tensors.items():
            # PEFT may compute with an adapter's values, which the meta device cannot do. One zero serves for all.
            device = "meta" if self._owners[name] is None else "cpu"
            self._stand_ins[name] = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)

    def _owner(self, name: str) -> str | None:
        """PEFT keeps each adapter's tensors in dicts under its name. A layer's number may also look like that name."""
        parts = name.split(".")
        for index, part in enumerate(parts):
            if part in self._model.peft_config and hasattr(type(self._modules.get(".".join(parts[:index]))), "keys"):
                return part
        return None

    def own_names(self, adapter: str) -> list[str]:
        """The live names of the adapter's tensors, whether or not its file has them."""
        return [name for name, owner in self._owners.items() if owner == adapter]

    def survey(self, adapter: str, embeddings: bool | str) -> Survey:
        names = {id(value): name for name, value in self._stand_ins.items()}
        direct, computed = {}, {}
        for name, value in self.pick(adapter, {}, embeddings).items():
            if id(value) in names:
                direct[name] = names[id(value)]
            elif value.is_meta:
                raise LayoutError(
                    f"PEFT makes {name} from the base model's weights.", remedy="Use the model's save_pretrained."
                )
            else:
                computed[name] = (value.dtype, tuple(value.shape))
        return Survey(direct, computed)

    def held_elsewhere(self, adapter: str) -> Values:
        """The live tensors that PEFT saves from plain attributes. Unlike what it computes, they are the same twice."""
        stand_ins = {id(value) for value in self._stand_ins.values()}
        first, second = self.pick(adapter, {}, False), self.pick(adapter, {}, False)
        return {name: value for name, value in first.items() if value is second[name] and id(value) not in stand_ins}

    def pick(self, adapter: str, values: Values, embeddings: bool | str) -> Values:
        """What PEFT would write, given `values` by live name and stand-ins for the rest."""
        values = {**self._stand_ins, **values}
        for name, value in values.items():
            self._put(name, value)
        with asking("PEFT"), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            picked: Values = get_peft_model_state_dict(self._model, values, adapter, save_embedding_layers=embeddings)
        return picked

    def _put(self, name: str, value: torch.Tensor) -> None:
        """Some methods read their modules, and not the state dict that they are given."""
        owner, _, attribute = name.rpartition(".")
        module: Any = self._modules.get(owner)
        if module is None:
            return
        if attribute in parameters_of(module):
            parameters_of(module)[attribute] = value
            notice_new_weights(module)
        elif attribute in buffers_of(module):
            buffers_of(module)[attribute] = value


def make_safe_to_ask(skeleton: Any) -> None:
    """Keeps PEFT's selection from changing the live model, drawing random numbers or starting a collective."""
    # AdaLoRA rewrites its config while it saves. The dict is already the skeleton's own.
    configs = skeleton.peft_config
    configs.update({name: copy.deepcopy(config) for name, config in configs.items()})
    for module in skeleton.modules():
        if is_split(module):
            raise LayoutError(
                "PEFT has split this adapter over the ranks.", remedy="Call its save_pretrained on every rank."
            )
        # PEFT runs a prompt encoder to get what it saves, and dropout must be off for that. Calling eval() would
        # run the model's own train(), in which transformers picks kernels for the device, and fails on meta.
        module.training = False
