"""Between the names and shapes that transformers holds in memory, and those of its files.

Both directions follow the model's own rules, one group of tensors at a time, and are tried on meta tensors first.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dist_tiedsave.compat import conversions
from dist_tiedsave.compat.tensors import count_writes, storage_id
from dist_tiedsave.compat.transformers import is_version_5
from dist_tiedsave.core.tensors import TensorSpec, Values

_COPIES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)


@dataclass(frozen=True)
class Group:
    """Names that are converted together."""

    inputs: list[str]
    run: Any


@dataclass(frozen=True)
class Translation:
    renamed: dict[str, str]
    groups: list[Group]


def rules_of(model: Any) -> Rules | RenamingRules:
    return Rules(model) if is_version_5() else RenamingRules(model)


def _with_prefix(name: str, prefix: str, live: Collection[str]) -> str:
    """Files of a base model open in a model with a head, and the other way round."""
    if name in live or not prefix:
        return name
    return next((n for n in (f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if n in live), name)


class Rules:
    """transformers 5: renamings, and converters that split, fuse and permute."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def to_disk(self, names: Sequence[str]) -> Translation:
        rules = conversions.rules_to_disk(self._model)
        if not rules.renamings and not rules.converters:
            return Translation({name: name for name in names}, [])
        renamed: dict[str, str] = {}
        groups: dict[str, list[tuple[str, str]]] = {}
        for name in conversions.in_natural_order(names):
            target, pattern = rules.converted(name)
            if pattern is None:
                renamed[name] = rules.renamed(name)
            else:
                groups.setdefault(target, []).append((name, pattern))
        return Translation(renamed, [self._group(rules, target, members) for target, members in groups.items()])

    def to_live(self, names: Sequence[str], live: Collection[str]) -> Translation:
        rules = conversions.rules_to_live(self._model)
        prefix, known = self._model.base_model_prefix, dict.fromkeys(live, True)
        renamed: dict[str, str] = {}
        groups: dict[str, list[tuple[str, str]]] = {}
        for name in conversions.in_natural_order(names):
            target, pattern = rules.as_loaded(name, prefix, known)
            if target not in live:
                renamed[name] = _with_prefix(name, prefix, live)
            elif pattern is None:
                renamed[name] = target
            else:
                groups.setdefault(target, []).append((name, pattern))
        converters = replace(rules, renamings=[])  # in this direction the renamings come first, and have been applied
        return Translation(renamed, [self._group(converters, target, members) for target, members in groups.items()])

    def _group(self, rules: conversions.RuleSet, target: str, members: list[tuple[str, str]]) -> Group:
        converter = rules.converter_for(members[0][1])

        def run(values: Values) -> Values:
            made = conversions.convert(converter, self._model, target, members, values)
            return {rules.renamed(name): value for name, value in made.items()}

        return Group([name for name, _ in members], run)


class RenamingRules:
    """transformers 4: a table of patterns, which only vision-language models use."""

    def __init__(self, model: Any) -> None:
        self._table = conversions.renaming_table(model)
        self._prefix = model.base_model_prefix

    def to_disk(self, names: Sequence[str]) -> Translation:
        reverse = {new: re.sub(r"\(.*\)", "", old.lstrip("^")) for old, new in self._table.items()}
        return Translation({name: _first_substitution(name, reverse) for name in names}, [])

    def to_live(self, names: Sequence[str], live: Collection[str]) -> Translation:
        legacy = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
        renamed = {}
        for name in names:
            target = _first_substitution(_first_substitution(name, legacy), self._table)
            renamed[name] = _with_prefix(name if name in live and target not in live else target, self._prefix, live)
        return Translation(renamed, [])


def _first_substitution(name: str, table: Mapping[str, str]) -> str:
    for pattern, replacement in table.items():
        changed, count = re.subn(pattern, replacement, name)
        if count:
            return changed
    return name


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in _COPIES else func(*args, **(kwargs or {}))


def try_on_meta(
    run: Callable[[Values], Values], tensors: Mapping[str, TensorSpec]
) -> tuple[Values, dict[str, tuple[str, int]]]:
    """Returns what `run` makes and, if it only cuts its inputs apart, each output's input and first element there.

    Such outputs can be streamed, with no whole input.
    """
    with torch.inference_mode(False), torch.no_grad():
        inputs = {name: tensor.on_meta() for name, tensor in tensors.items()}
        name_of = {storage_id(value): name for name, value in inputs.items()}
        try:
            with _NoCopies():
                made = run(dict(inputs))
        except RuntimeError:  # it needed a copy, as for a view of what it has permuted
            made = {}
        ranges = {
            output: (name, int(value.storage_offset()))
            for output, value in made.items()
            if (name := name_of.get(storage_id(value))) and value.is_contiguous() and value.dtype == inputs[name].dtype
        }
        if made and len(ranges) == len(made) and not any(map(count_writes, inputs.values())):
            return made, ranges
    return run({name: tensor.on_meta() for name, tensor in tensors.items()}), {}
