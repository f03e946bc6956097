"""The layout of a PEFT model: one standard adapter folder per adapter, and nothing of the base."""

from __future__ import annotations

import copy
import functools
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import nn

from dist_tiedsave.core.errors import UsageError, some
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Conversion, Source, Tensor, TensorSet, Values
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts.plain import Arranged, Layout, Lead, Matched, stem_of

_WEIGHTS = "adapter_model"
_PREFIX = "base_model.model."


class PeftLayout(Layout):
    """Also for a transformers model with add_adapter(), of which stock saves the active adapter."""

    def __init__(self, skeleton: Any) -> None:
        super().__init__(skeleton)
        # PEFT runs a prompt encoder to get what it saves, and dropout must be off for that. Calling eval() would
        # run the model's own train(), in which transformers picks kernels for the device, and fails on meta.
        for module in skeleton.modules():
            module.training = False
        self._is_peft_model = isinstance(skeleton, PeftModel)

    def _folders(self, selected: Sequence[str] | None = None) -> dict[str, str]:
        """The subfolder of each adapter."""
        known = list(self.model.peft_config)
        if unknown := set(selected or ()) - set(known):
            raise UsageError(f"There is no adapter {some(unknown)}. The model has {some(known)}.")
        at_root = "default" if self._is_peft_model else self.model.active_adapters()[0]
        return {name: "" if name == at_root else name for name in (known if selected is None else selected)}

    def stems(self) -> list[str]:
        return [posixpath.join(folder, _WEIGHTS) for folder in self._folders().values()]

    def _pick(self, adapter: str, values: Values, embeddings: bool | str, *, prefixed: bool = True) -> Values:
        """PEFT's own choice of one adapter's tensors, under their names on disk."""
        for name, value in values.items():
            if name.startswith("prompt_encoder."):  # PEFT runs this small module to get what it saves
                owner, _, attribute = name.rpartition(".")
                self.model.get_submodule(owner)._parameters[attribute] = nn.Parameter(value, requires_grad=False)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            picked: Values = get_peft_model_state_dict(
                self.model, dict(values), adapter, save_embedding_layers=embeddings
            )
        prefix = _PREFIX if prefixed and not self._is_peft_model else ""
        return {prefix + name: value for name, value in picked.items()}

    def _stand_ins(self, tensors: Mapping[str, Tensor]) -> Values:
        return {
            name: torch.zeros(t.shape, dtype=t.dtype, device="cpu")
            if name.startswith("prompt_encoder.")
            else t.on_meta()
            for name, t in tensors.items()
        }

    def _survey(
        self, adapter: str, stand_ins: Values, embeddings: bool | str, *, prefixed: bool = True
    ) -> tuple[dict[str, str], dict[str, tuple[torch.dtype, tuple[int, ...]]]]:
        """The live name behind each name on disk, and the dtype and shape of those that PEFT computes."""
        names = {id(value): name for name, value in stand_ins.items()}
        picked = self._pick(adapter, stand_ins, embeddings, prefixed=prefixed)
        return (
            {name: names[id(value)] for name, value in picked.items() if id(value) in names},
            {name: (value.dtype, tuple(value.shape)) for name, value in picked.items() if id(value) not in names},
        )

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        tensors = {tensor.name: tensor for tie in ties for tensor in tie}
        stand_ins = self._stand_ins(tensors)
        folders = self._folders(options.selected_adapters)
        sets, covered = [], set()
        for adapter, folder in folders.items():
            # PEFT may ask the hub whether the embeddings were resized, and all ranks need one answer.
            survey = functools.partial(self._survey, adapter, stand_ins, options.save_embedding_layers)
            direct, computed = lead(functools.partial(survey, prefixed=options.save_peft_format))
            written = [replace(tensors[live], name=name) for name, live in direct.items()]
            if computed:
                inputs = {name: tensor for name, tensor in tensors.items() if adapter in name.split(".")}
                run = functools.partial(self._computed, adapter, stand_ins, options.save_peft_format)
                conversion = Conversion(inputs, run)
                written += [
                    Tensor(name, dtype, shape, conversion=conversion) for name, (dtype, shape) in computed.items()
                ]
            covered |= set(direct.values())
            stem = posixpath.join(folder, stem_of(_WEIGHTS, options))
            sets.append(TensorSet(stem, tuple(written), splittable=False))
        return Arranged(sets, tensors.keys() - covered, functools.partial(self._write_configs, folders))

    def _computed(self, adapter: str, stand_ins: Values, prefixed: bool, values: Values) -> Values:
        return self._pick(adapter, {**stand_ins, **values}, False, prefixed=prefixed)

    def _write_configs(self, folders: Mapping[str, str], root: Path) -> None:
        if self._is_peft_model:
            self.model.create_or_update_model_card(str(root))
        for adapter, folder in folders.items():
            config, auto_mapping = copy.deepcopy(self.model.peft_config[adapter]), None
            if self._is_peft_model:
                base = self.model.get_base_model()
                config.inference_mode = True
                if config.base_model_name_or_path is None:
                    config.base_model_name_or_path = vars(base).get("name_or_path") or None
                if config.task_type is None:
                    auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            config.save_pretrained(str(root / folder), auto_mapping_dict=auto_mapping)

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, Tensor]) -> Matched:
        stand_ins = self._stand_ins(live)
        sources: dict[str, Source] = {}
        unexpected, required = [], set()
        for adapter, stem in zip(self._folders(), self.stems(), strict=True):
            needed, computed = self._survey(adapter, stand_ins, False)
            known = {**self._survey(adapter, stand_ins, True)[0], **needed}
            required |= set(needed.values())
            if computed:
                own = [name for name in live if adapter in name.split(".") and name not in needed.values()]
                required |= set(own)
                # A prompt with no encoder is its embedding. Other computed tensors cannot be taken apart.
                if len(own) == len(computed) == 1:
                    known[next(iter(computed))] = own[0]
            for name, source in listings[stem].by_any_name().items():
                if name in known:
                    sources[known[name]] = source
                elif name not in computed:
                    unexpected.append(name)
        return Matched(sources, unexpected, live.keys() - required)
