"""The rules by which transformers turns the tensors of its files into those that it holds in memory."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dist_tiedsave.compat.base import Mark, at_least, check_class, imported, loaded, need
from dist_tiedsave.core.tensors import Values

_need = functools.partial(need, library="transformers")
_CORE = "transformers.core_model_loading"
# The rules that from_pretrained used. A model that was built from a config has none.
_USED_RULES = Mark("_weight_conversions", _CORE, since="5")


@dataclass(frozen=True)
class RuleSet:
    """transformers 5's rules for one direction. Converters split, fuse and permute."""

    renamings: list[Any]
    converters: list[Any]

    def renamed(self, name: str) -> str:
        return _rename(name, self.renamings, [])[0]

    def converted(self, name: str) -> tuple[str, str | None]:
        """The first name that a converter makes of it and the pattern that matched, or else (name, None)."""
        return _rename(name, [], self.converters)

    def as_loaded(self, name: str, prefix: str, live: Mapping[str, bool]) -> tuple[str, str | None]:
        """As `converted`, after the renamings, and with the base model's prefix where the live names have it."""
        return _rename(name, self.renamings, self.converters, prefix, live)

    def converter_for(self, pattern: str) -> Any:
        return next(rule for rule in reversed(self.converters) if pattern in _need(rule, "source_patterns"))


def check() -> None:
    if sys.modules.get("transformers.modeling_utils") is None:
        return
    if not at_least("transformers", "5"):
        loaded("transformers.modeling_utils", "VLMS")
        check_class("transformers.modeling_utils", "PreTrainedModel", "_checkpoint_conversion_mapping")
        return
    loaded(_CORE, "rename_source_key", "dot_natural_key")
    loaded("transformers.conversion_mapping", "get_model_conversion_mapping")
    check_class(_CORE, "WeightRenaming", "reverse_transform")
    check_class(_CORE, "WeightConverter", "reverse_transform", "add_tensor", "convert")
    _prefix_changes()
    _USED_RULES.check()


def rules_to_live(model: Any) -> RuleSet:
    return _rule_set(_all_rules(model, add_legacy=True))


def rules_to_disk(model: Any) -> RuleSet:
    """The rules that were used to load the model, run backwards."""
    rules = _USED_RULES.own(model)
    if rules is None:
        # With no files to go by, stock adds and removes no prefix.
        rules = [rule for rule in _all_rules(model, add_legacy=False) if not isinstance(rule, _prefix_changes())]
    return _rule_set([_need(rule, "reverse_transform")() for rule in reversed(rules)])


def rules_used(model: Any) -> list[tuple[str, str, str]] | None:
    """The kind and the patterns of each rule that from_pretrained has used on the model."""
    rules = _USED_RULES.own(model)
    if rules is None:
        return None
    return [(type(r).__name__, repr(_need(r, "source_patterns")), repr(_need(r, "target_patterns"))) for r in rules]


def in_natural_order(names: Collection[str]) -> list[str]:
    """Sorts expert 2 before expert 10, which is the order in which a converter must get them."""
    return sorted(names, key=imported(_CORE, "dot_natural_key"))


def convert(converter: Any, model: Any, target: str, members: Sequence[tuple[str, str]], values: Values) -> Values:
    """Takes out of `values` the members, each a name and the pattern that it matched, and gives what they make."""
    converter = copy.deepcopy(converter)
    for name, pattern in members:
        _need(converter, "add_tensor")(target, name, pattern, values.pop(name))
    made = _need(converter, "convert")(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def renaming_table(model: Any) -> dict[str, str]:
    """transformers 4's patterns on disk, each with its replacement. It uses them for vision-language models only."""
    kinds = imported("transformers.modeling_utils", "VLMS")
    if any(kind in cls.__name__.lower() for cls in type(model).__mro__[:-1] for kind in kinds):
        return dict(_need(model, "_checkpoint_conversion_mapping"))
    return {}


def _all_rules(model: Any, *, add_legacy: bool) -> list[Any]:
    rules_of = imported("transformers.conversion_mapping", "get_model_conversion_mapping")
    return list(rules_of(model, add_legacy=add_legacy))


def _prefix_changes() -> tuple[type[Any], ...]:
    return (imported(_CORE, "PrefixChange"),) if at_least("transformers", "5.6") else ()


def _rule_set(rules: Sequence[Any]) -> RuleSet:
    renaming, converter = imported(_CORE, "WeightRenaming"), imported(_CORE, "WeightConverter")
    return RuleSet(
        [rule for rule in rules if isinstance(rule, renaming)], [rule for rule in rules if isinstance(rule, converter)]
    )


def _rename(name: str, *arguments: Any) -> tuple[str, str | None]:
    """The arguments go by position, since their names differ between releases."""
    target, pattern = imported(_CORE, "rename_source_key")(name, *arguments)
    return target, pattern
