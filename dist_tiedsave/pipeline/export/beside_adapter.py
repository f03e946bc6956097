"""Keeps a whole model and an adapter out of one folder, unless the model is that adapter's base.

transformers' from_pretrained applies whatever adapter it finds beside a model. People publish an adapter with its base
for that reason. Beside a merged model, the adapter would apply twice. Nothing on a model says that it was merged, so
the first values of each tensor are compared.

| the export is    | the folder has | it is refused                                              |
|------------------|----------------|------------------------------------------------------------|
| a merged model   | an adapter     | always                                                     |
| any other model  | an adapter     | unless it equals the base that the adapter's config names  |
| an adapter       | a model        | if that model differs from the live base in adapted layers |
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat import peft
from dist_tiedsave.core import views
from dist_tiedsave.core.errors import DamagedError, MismatchError, UnsupportedError, UsageError
from dist_tiedsave.core.names import ADAPTER_CONFIG
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import TensorSpec, as_stored
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.layouts import has_adapters, is_peft, is_sentence_model, is_transformers, layout_for
from dist_tiedsave.pipeline.export.weights import Weights
from dist_tiedsave.pipeline.open.hub import local_folder
from dist_tiedsave.storage import disk
from dist_tiedsave.transfer.team import Team

_SAMPLED_ELEMENTS = 4096
# The other ways to start LoRA, such as PiSSA, change the live base, and do so again when the adapter is loaded.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian")


def refuse_model_beside_adapter(path: Path) -> None:
    if disk.exists(path / ADAPTER_CONFIG):
        raise UsageError(
            f"{path} holds an adapter, which from_pretrained would apply again to the model beside it. Only the "
            "adapter's unchanged base model can share its folder. Nothing was saved. Choose another folder."
        )


def refuse_wrong_pair(team: Team, weights: Weights, path: Path) -> None:
    """Raises UsageError in the cases of the table above. Collective."""
    model = weights.model.bare
    if team.decide(weights.partial, any):
        return  # it has no config, so from_pretrained does not read it
    is_whole_sentence_model = is_sentence_model(model) and not any(map(has_adapters, model.modules()))
    if weights.is_merged or is_whole_sentence_model:
        team.lead(lambda: refuse_model_beside_adapter(path))
    elif has_adapters(model):
        _check_adapter(team, weights, path)
    elif is_transformers(model):
        _check_model(team, weights, path)


def _check_model(team: Team, weights: Weights, path: Path) -> None:
    if not team.lead(lambda: disk.exists(path / ADAPTER_CONFIG)):
        return
    samples = _samples(team, {tensor.name: tensor for tensor in weights.tensors})

    def check() -> None:
        base = _base_named_in(path / ADAPTER_CONFIG)
        equal = _compare(weights.model.skeleton(), samples, base) if base else {}
        if not equal or not all(equal.values()):
            refuse_model_beside_adapter(path)

    team.lead(check)


def _check_adapter(team: Team, weights: Weights, path: Path) -> None:
    if not team.lead(lambda: disk.exists(path / "config.json")):
        return
    skeleton: Any = weights.model.skeleton()
    base = skeleton.get_base_model() if is_peft(skeleton) else skeleton
    if not is_transformers(base) or not _has_its_original_weights(base):
        return
    prefix = next(f"{name}." if name else "" for name, module in skeleton.named_modules() if module is base)
    names = {
        f"{name}.weight": f"{prefix}{name}.base_layer.weight"
        for name, module in base.named_modules()
        if peft.is_adapted_layer(module)
    }
    live = weights.model.tensors
    samples = _samples(team, {plain: live[name] for plain, name in names.items() if name in live})

    def check() -> None:
        equal = _compare(peft.without_layers(base), samples, path)
        if differing := [name for name, is_equal in equal.items() if not is_equal]:
            raise UsageError(
                f"{path} holds a model that is not this adapter's base, since its {differing[0]} has other values. "
                "from_pretrained would apply the adapter to that model. Nothing was saved. Choose another folder."
            )

    team.lead(check)


def _has_its_original_weights(base: Any) -> bool:
    if any(module.merged for module in base.modules() if peft.is_adapted_layer(module)):
        return False
    return all(
        config.peft_type in ("LORA", "IA3")
        and getattr(config, "init_lora_weights", True) in _STARTS_THAT_KEEP_THE_BASE
        and not getattr(config, "kasa_config", None)
        for config in peft.configs_of(base).values()
    )


def _base_named_in(config_path: Path) -> Path | None:
    config = disk.read_json(config_path)
    name = config.get("base_model_name_or_path")
    return local_folder(name, config.get("revision")) if name and isinstance(name, str) else None


def _samples(team: Team, tensors: Mapping[str, TensorSpec]) -> dict[str, torch.Tensor]:
    """On rank 0, the first values of each parameter, from whichever rank has them. Collective."""
    own = {}
    for name, tensor in tensors.items():
        first = next((piece.span for piece in tensor.pieces if piece.span.start == 0), None)
        is_supplied_here = team.rank == 0 or tensor.sharding or tensor.share
        if first and tensor.kind == "parameter" and is_supplied_here:
            own[name] = views.read(tensor, 0, min(first.length, _SAMPLED_ELEMENTS))
    return {name: values for of_rank in team.gather(own) for name, values in of_rank.items()}


def _compare(skeleton: Any, samples: Mapping[str, torch.Tensor], folder: Path) -> dict[str, bool]:
    """For each sample that the model in `folder` has a tensor for, whether that begins with the same values."""
    try:
        stored = read_source(find_sources(folder)[0]).tensors
        names = _names_in_files(skeleton, stored, samples.keys())
    except (DamagedError, MismatchError, UnsupportedError, UsageError):
        return {}
    return {name: _are_equal(samples[name], stored[in_file]) for name, in_file in names.items()}


def _names_in_files(skeleton: Any, stored: Mapping[str, TensorSpec], wanted: Collection[str]) -> dict[str, str]:
    """The stored name of each wanted tensor, unless it is stored quantized, in several parts or in another shape."""
    live = {name: TensorSpec(name, value.dtype, tuple(value.shape)) for name, value in skeleton.state_dict().items()}
    sources = layout_for(skeleton).match({"model": Listing(as_stored(stored))}, live).sources

    def is_comparable(source: Stored, tensor: TensorSpec) -> bool:
        return source.shape == tensor.shape and min(source.itemsize, tensor.dtype.itemsize) > 1

    return {
        name: source.name
        for name, source in sources.items()
        if name in wanted and isinstance(source, Stored) and is_comparable(source, live[name])
    }


def _are_equal(sample: torch.Tensor, stored: TensorSpec) -> bool:
    """Whether `stored` begins with `sample`. Either may have been cast from the other."""
    values = views.read(stored, 0, len(sample))
    return torch.equal(values.to(sample.dtype), sample) or torch.equal(sample.to(values.dtype), values)
