"""Between the names and shapes that transformers holds in memory, and those of its files.

Both directions follow the model's own rules, one group of tensors at a time, and are tried on
meta tensors first.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dist_tiedsave.core.tensors import Values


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
    return Rules(model) if importlib.util.find_spec("transformers.core_model_loading") else RenamingRules(model)


def _with_prefix(name: str, prefix: str, live: Collection[str]) -> str:
    """Files of a base model open in a model with a head, and the other way round."""
    if name in live or not prefix:
        return name
    return next((n for n in (f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if n in live), name)


class Rules:
    """transformers 5: renamings, and converters that split, fuse and permute."""

    def __init__(self, model: Any) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._core, self._mapping = model, core_model_loading, conversion_mapping

    def to_disk(self, names: Sequence[str]) -> Translation:
        rules = vars(self._model).get("_weight_conversions")
        if rules is None:
            every = self._mapping.get_model_conversion_mapping(self._model, add_legacy=False)
            rules = [rule for rule in every if not isinstance(rule, self._core.PrefixChange)]
        renamings, converters = self._split([rule.reverse_transform() for rule in reversed(rules)])
        renamed: dict[str, str] = {}
        groups: dict[str, list[tuple[str, str]]] = {}
        for name in sorted(names, key=self._core.dot_natural_key) if rules else names:
            target, pattern = self._core.apply_converters(name, converters)
            if pattern is None:
                renamed[name] = self._core.apply_renamings(name, renamings)
            else:
                groups.setdefault(target, []).append((name, pattern))
        return Translation(
            renamed, [self._group(target, members, converters, renamings) for target, members in groups.items()]
        )

    def to_live(self, names: Sequence[str], live: Collection[str]) -> Translation:
        renamings, converters = self._split(self._mapping.get_model_conversion_mapping(self._model))
        prefix, known = self._model.base_model_prefix, dict.fromkeys(live, True)
        renamed: dict[str, str] = {}
        groups: dict[str, list[tuple[str, str]]] = {}
        for name in sorted(names, key=self._core.dot_natural_key):
            target, pattern = self._core.rename_source_key(name, renamings, converters, prefix, known)
            if target not in live:
                renamed[name] = _with_prefix(name, prefix, live)
            elif pattern is None:
                renamed[name] = target
            else:
                groups.setdefault(target, []).append((name, pattern))
        return Translation(
            renamed, [self._group(target, members, converters, []) for target, members in groups.items()]
        )

    def _split(self, rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return (
            [rule for rule in rules if isinstance(rule, self._core.WeightRenaming)],
            [rule for rule in rules if isinstance(rule, self._core.WeightConverter)],
        )

    def _group(self, target: str, members: list[tuple[str, str]], converters: list[Any], renamings: list[Any]) -> Group:
        converter = next(rule for rule in reversed(converters) if members[0][1] in rule.source_patterns)
        run = functools.partial(self._convert, converter, target, members, renamings)
        return Group([name for name, _ in members], run)

    def _convert(
        self, converter: Any, target: str, members: list[tuple[str, str]], renamings: list[Any], values: Values
    ) -> Values:
        converter = copy.deepcopy(converter)
        for name, pattern in members:
            converter.add_tensor(target, name, pattern, values.pop(name))
        made: Mapping[str, Any] = converter.convert(target, model=self._model, config=self._model.config)
        return {
            self._core.apply_renamings(name, renamings): value[0] if isinstance(value, list) else value
            for name, value in made.items()
        }


class RenamingRules:
    """transformers 4: a table of patterns, which only vision-language models use."""

    def __init__(self, model: Any) -> None:
        from transformers.modeling_utils import VLMS

        is_vlm = any(name in cls.__name__.lower() for cls in type(model).__mro__[:-1] for name in VLMS)
        self._table: dict[str, str] = model._checkpoint_conversion_mapping if is_vlm else {}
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
