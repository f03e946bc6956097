"""The layout of a PEFT model: one standard adapter folder per adapter, and nothing of the base."""

from __future__ import annotations

import copy
import functools
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from dist_tiedsave.compat.peft import INSIDE_PEFT_MODEL, in_todays_names
from dist_tiedsave.core.errors import MismatchError, UsageError, abbreviate
from dist_tiedsave.core.names import ADAPTER
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing, Stored, dtype_name
from dist_tiedsave.core.tensors import Conversion, Converted, Source, TensorSet, TensorSpec, Values, torch_dtype, whole
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.layouts import configs
from dist_tiedsave.layouts.peft_restore import PROMPT, restored
from dist_tiedsave.layouts.peft_survey import Survey, Surveyor, make_safe_to_ask
from dist_tiedsave.layouts.plain import Arranged, Layout, LayoutError, Lead, Matched, asking


class PeftLayout(Layout):
    """It also serves a transformers model with add_adapter(), of which stock saves the active adapter."""

    def __init__(self, skeleton: Any) -> None:
        super().__init__(skeleton)
        self._is_peft_model = isinstance(skeleton, PeftModel)
        with asking("PEFT"):
            make_safe_to_ask(skeleton)
            self._at_root = "default" if self._is_peft_model else skeleton.active_adapters()[0]

    def _folders(self, selected: Sequence[str] | None = None) -> dict[str, str]:
        """The subfolder of each adapter."""
        known = list(self.model.peft_config)
        if unknown := set(selected or ()) - set(known):
            raise UsageError(f"There is no adapter {abbreviate(unknown)}. The model has {abbreviate(known)}.")
        names = known if selected is None else selected
        return {name: "" if name == self._at_root else name for name in names}

    def stems(self) -> list[str]:
        return [posixpath.join(folder, ADAPTER) for folder in self._folders().values()]

    def reads(self, tensors: Mapping[str, TensorSpec], options: Options) -> set[str]:
        surveyor, names = Surveyor(self.model, tensors), set[str]()
        for adapter in self._folders(options.selected_adapters):
            survey = surveyor.survey(adapter, options.save_embedding_layers)
            names.update(survey.direct.values())
            if survey.computed:
                names.update(surveyor.own_names(adapter))
        return names

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        tensors = {tensor.name: tensor for tie in ties for tensor in tie}
        surveyor, folders = Surveyor(self.model, tensors), self._folders(options.selected_adapters)
        prefix = INSIDE_PEFT_MODEL if options.save_peft_format and not self._is_peft_model else ""
        sets, left_out, own = [], set(tensors), set[str]()
        for adapter, folder in folders.items():
            survey = _survey_on_rank_0(surveyor, adapter, options.save_embedding_layers, lead)
            inputs = {name: tensors[name] for name in surveyor.own_names(adapter)}
            conversion = Conversion(inputs, functools.partial(_compute, surveyor, adapter, prefix))
            written = [replace(tensors[live], name=prefix + name) for name, live in survey.direct.items()]
            if inputs:
                for name, (dtype, shape) in survey.computed.items():
                    written.append(TensorSpec(prefix + name, dtype, shape, conversion=conversion))
            elif survey.computed:
                # With no inputs, what PEFT gave is final. So it is for an adaption prompt that is not active.
                picked = surveyor.pick(adapter, {}, False)
                written += [whole(prefix + name, picked[name].detach()) for name in survey.computed]
            sets.append(TensorSet(posixpath.join(folder, ADAPTER), tuple(written), splittable=False))
            left_out -= set(survey.direct.values())
            own |= inputs.keys()
        write_configs = functools.partial(self._write_configs, folders)
        return Arranged(sets, left_out, write_configs, needed_to_resume=own & left_out)

    def _write_configs(self, folders: Mapping[str, str], root: Path) -> None:
        if self._is_peft_model:
            self.model.create_or_update_model_card(str(root))
        elif self.model.can_generate():
            configs.write_config(copy.deepcopy(self.model.generation_config), root, configs.GENERATION_CONFIG)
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

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        surveyor, prefix = Surveyor(self.model, live), "" if self._is_peft_model else INSIDE_PEFT_MODEL
        sources: dict[str, Source] = {}
        unnamed: list[tuple[Source, TensorSpec]] = []
        unexpected, required = [], set[str]()
        for adapter, stem in zip(self._folders(), self.stems(), strict=True):
            stored = {name.removeprefix(prefix): source for name, source in listings[stem].by_any_name().items()}
            survey = surveyor.survey(adapter, False)
            live_names = dict(survey.direct)
            # A file may have the embeddings too. PEFT takes a second to survey a deep model, so ask only then.
            if stored.keys() - survey.direct.keys():
                live_names = {**surveyor.survey(adapter, True).direct, **survey.direct}
            required.update(survey.direct.values())
            elsewhere = surveyor.held_elsewhere(adapter) if survey.computed else {}
            unnamed += _unnamed_pairs(elsewhere, stored)
            if computed := [name for name in survey.computed if name not in elsewhere]:
                inputs = [name for name in surveyor.own_names(adapter) if name not in survey.direct.values()]
                required.update(name for name in inputs if live[name].trainable or PROMPT in computed)
                # A prompt with no encoder is its embedding. An encoder's output cannot be taken apart.
                if len(inputs) == len(computed) == 1:
                    live_names[computed[0]] = inputs[0]
                if self.model.peft_config[adapter].peft_type == "ADALORA":
                    live_names |= {name: f"{name}.{adapter}" for name in computed}
            sources |= {live_names[name]: source for name, source in stored.items() if name in live_names}
            unknown = {name: s for name, s in stored.items() if name not in live_names and name not in survey.computed}
            converted = self._from_older_names(adapter, unknown, prefix)
            if converted and all(name in live_names and live_names[name] not in sources for name in converted):
                sources |= {live_names[name]: source for name, source in converted.items()}
            else:
                unexpected += [source.name for source in unknown.values()]
            sources |= restored(self.model.peft_config[adapter], adapter, stored, live)
        return Matched(sources, unexpected, live.keys() - required, unnamed)

    def _from_older_names(self, adapter: str, stored: Mapping[str, Stored], prefix: str) -> dict[str, Converted]:
        """What PEFT would make of these when it loads them, by the names that it saves today. Empty if it cannot."""
        if not stored:
            return {}

        def run(values: Values) -> Values:
            given = {prefix + name: value for name, value in values.items()}
            made = in_todays_names(self.model, self.model.peft_config[adapter], adapter, given)
            return {name.removeprefix(prefix): value for name, value in made.items()}

        on_meta = {n: torch.empty(s.shape, dtype=torch_dtype(s.dtype), device="meta") for n, s in stored.items()}
        try:
            with asking("PEFT"):
                outputs = run(on_meta)
        except LayoutError:
            return {}  # the caller refuses them by name
        conversion = Conversion(dict(stored), run)
        return {n: Converted(conversion, n, dtype_name(made.dtype), tuple(made.shape)) for n, made in outputs.items()}


@dataclass(frozen=True)
class _FailedSurvey:
    cause: str
    remedy: str | None


def _survey_on_rank_0(surveyor: Surveyor, adapter: str, embeddings: bool | str, lead: Lead) -> Survey:
    """PEFT may ask the hub whether the embeddings were resized, and all ranks need one answer.

    A failure is raised on all ranks. Raised on rank 0 alone, it would end the save with no chance to fall back.
    """

    def survey() -> Survey | _FailedSurvey:
        try:
            return surveyor.survey(adapter, embeddings)
        except LayoutError as error:
            return _FailedSurvey(error.cause, error.remedy)

    found: Survey | _FailedSurvey = lead(survey)
    if isinstance(found, _FailedSurvey):
        raise LayoutError(found.cause, remedy=found.remedy)
    return found


def _compute(surveyor: Surveyor, adapter: str, prefix: str, values: Values) -> Values:
    return {prefix + name: value for name, value in surveyor.pick(adapter, values, False).items()}


def _unnamed_pairs(held: Values, stored: Mapping[str, Stored]) -> list[tuple[Source, TensorSpec]]:
    unfit = [name for name, value in held.items() if name not in stored or stored[name].shape != tuple(value.shape)]
    if unfit:
        raise MismatchError(
            f"The adapter's file lacks {abbreviate(unfit)}, or has another shape. Nothing was loaded. "
            "Build the adapter as it was saved."
        )
    return [(stored[name], whole(name, value.detach())) for name, value in held.items()]
