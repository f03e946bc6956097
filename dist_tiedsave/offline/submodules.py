"""One model among the tensors of a wrapper: found by its names, or named by the user."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dist_tiedsave.core.errors import MismatchError, UsageError, abbreviate
from dist_tiedsave.core.names import without_wrappers
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.offline.architecture import Architecture, NoArchitectureError, find_architecture
from dist_tiedsave.offline.examine import plain_names

Config = dict[str, Any]


@dataclass(frozen=True)
class OwnConfig:
    config: Config | None
    # What the config's class has, and the model around it has built it without: BERT's pooler, under a masked LM.
    never_built: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Fit:
    """How the tensors under `prefix` fit a config's model."""

    prefix: str
    # The model's tensors that they give, and how many of those have another name than the model's.
    used: int
    renamed: int
    is_whole: bool


def under(prefix: str, tensors: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The tensors whose names begin with `prefix`, without it."""
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return {name: replace(tensor, name=name) for name, tensor in own.items()}


def take(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    """The part of a checkpoint that is under `prefix`, once the prefixes of DDP and the like are gone."""
    names = plain_names(checkpoint.tensors)
    left_out = {names[name].removeprefix(prefix) for name in checkpoint.left_out if names[name].startswith(prefix)}
    return replace(checkpoint, tensors=under(prefix, _plain(checkpoint)), left_out=left_out)


def names_outside(checkpoint: Checkpoint, prefix: str) -> list[str]:
    return [name for name in _plain(checkpoint) if not name.startswith(prefix)]


def prefix_of(submodule: str, checkpoint: Checkpoint) -> str:
    """The prefix that `--submodule` stands for. If no tensor has it, the error lists the submodules that exist."""
    given, names = f"{submodule.strip('.')}.", list(_plain(checkpoint))
    for prefix in (given, without_wrappers(given)):
        if prefix and any(name.startswith(prefix) for name in names):
            return prefix
    known = given
    while known and not any(name.startswith(known) for name in names):
        known = "".join(f"{word}." for word in known.split(".")[:-2])
    rest = (name.removeprefix(known) for name in names if name.startswith(known))
    choices = dict.fromkeys(known + name.partition(".")[0] for name in rest if "." in name)
    raise UsageError(
        f"The checkpoint has no submodule {submodule!r}. "
        + (f"It has {abbreviate(choices, 8)}." if choices else "Leave out --submodule, or give a shorter name.")
    )


def find_prefixes(checkpoint: Checkpoint, config: Config | None) -> list[str]:
    """The prefixes under which every tensor of the config's model is, each with its shape.

    It is empty where the model is whole with no prefix, and where it is whole nowhere. Files of a base model fit
    a model with a head, and the reverse, so `net.` and `net.bert.` may both fit. They then count as one: that which
    gives the most tensors, under the names that are most like the model's.
    """
    tensors = _plain(checkpoint)
    architecture = _architecture(config, tensors)
    if architecture is None or _fit("", architecture, tensors).is_whole:
        return []
    fits = []
    for prefix in _candidates(architecture, tensors):
        own = under(prefix, tensors)
        fit = _fit(prefix, _architecture(config, own) or architecture, own)
        if fit.is_whole:
            fits.append(fit)
    found: list[str] = []
    for fit in sorted(fits, key=lambda fit: (-fit.used, fit.renamed)):
        if not any(fit.prefix.startswith(other) or other.startswith(fit.prefix) for other in found):
            found.append(fit.prefix)
    return sorted(found)


def config_of_submodule(checkpoint: Checkpoint, prefix: str, config: Config | None) -> OwnConfig:
    """The config for what is under `prefix`, given the one that lies beside the whole checkpoint.

    the config's model is                       the result is
    the whole, or holds the submodule           that submodule's own config, if it is a transformers model
    the submodule, by some of its names         the config itself
    anything else, or cannot be built           None
    """
    tensors = _plain(checkpoint)
    for outer in ["", *find_prefixes(checkpoint, config)]:
        own = under(outer, tensors)
        architecture = _architecture(config, own)
        if architecture and prefix.startswith(outer) and prefix != outer:
            inner = dict(architecture.layout.model.named_modules()).get(prefix.removeprefix(outer).rstrip("."))
            if inner is not None and _fit(outer, architecture, own).used:
                return _config_of(inner, under(prefix, tensors))
    own = under(prefix, tensors)
    architecture = _architecture(config, own)
    return OwnConfig(config if architecture and _fit(prefix, architecture, own).used else None)


def _config_of(model: Any, tensors: Mapping[str, TensorSpec]) -> OwnConfig:
    if not is_transformers(model):
        return OwnConfig(None)
    config = {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}
    alone, built = _architecture(config, tensors), model.state_dict()
    return OwnConfig(config, tuple(name for name in alone.tensors if name not in built) if alone else ())


def _plain(checkpoint: Checkpoint) -> dict[str, TensorSpec]:
    return {new: checkpoint.tensors[old] for old, new in plain_names(checkpoint.tensors).items()}


def _architecture(config: Config | None, tensors: Mapping[str, TensorSpec]) -> Architecture | None:
    try:
        return None if config is None else find_architecture(config, tensors)
    except NoArchitectureError:
        return None


def _candidates(architecture: Architecture, tensors: Mapping[str, TensorSpec]) -> list[str]:
    """The prefixes that stand before many of the model's names. Not all, since files may have others for some."""
    base = f"{getattr(architecture.layout.model, 'base_model_prefix', '')}."
    expected = {form for name in architecture.tensors for form in (name, name.removeprefix(base), base + name)}
    counts: Counter[str] = Counter()
    for name in tensors:
        ends = (index + 1 for index, letter in enumerate(name) if letter == ".")
        counts.update(name[:end] for end in ends if name[end:] in expected)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if 2 * count >= most]


def _fit(prefix: str, architecture: Architecture, tensors: Mapping[str, TensorSpec]) -> _Fit:
    try:
        sources, _ = architecture.sources(tensors)
    except MismatchError:
        return _Fit(prefix, 0, 0, is_whole=False)
    # A placeholder has no shape to prove anything by. It is reported later, for what it is.
    has_shapes = all(source.shape in (architecture.tensors[name].shape, (0,)) for name, source in sources.items())
    renamed = sum(source.name != name for name, source in sources.items())
    return _Fit(prefix, len(sources), renamed, is_whole=has_shapes and not architecture.missing(sources))
