"""Finds the weights, the optimizers and the schedulers among the nested dicts that a script has saved.

A *branch* is a dict that has tensors, and is no part of an optimizer's state. The first row that fits is taken:

| the tree has                                       | the weights are                                               |
|----------------------------------------------------|---------------------------------------------------------------|
| a branch under a usual key, such as `model`        | that branch                                                   |
| one branch                                         | that branch                                                   |
| its largest branch at the top, as torchtitan's has | that branch                                                   |
| anything else                                      | all branches, each under its path, for a config or a model to |
|                                                    | prove by their names which it is                              |
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

_USUAL_KEYS = ("state_dict", "model", "module", "model_state_dict")

_T = TypeVar("_T")
Keys = tuple[str, ...]
# The bytes of a tensor, and None for any other value.
SizeOf = Callable[[Any], int | None]


class Weights(NamedTuple):
    values: dict[Any, Any]
    # The prefix of each branch, if there are several.
    branches: tuple[str, ...] = ()
    # Each branch that is left out, by its path.
    beside: Mapping[str, dict[Any, Any]] = {}


def weights_in(tree: Any, size_of: SizeOf) -> Weights:
    """It has no values if there is no branch."""
    sizes, branches = {}, {}
    for keys, node in _dicts_in(tree, ()):
        own = [size for size in map(size_of, node.values()) if size is not None]
        if own and not is_optimizer(node):
            sizes[keys], branches[keys] = sum(own), node
    chosen = _under_usual_key(list(branches))
    if chosen is None and (len(branches) == 1 or (() in branches and sizes[()] == max(sizes.values()))):
        chosen = next(iter(branches))
    if chosen is not None:
        others = (keys for keys in branches if keys and keys != chosen)
        beside = {".".join(keys): _without_counters(branches[keys], size_of) for keys in others}
        return Weights(_without_counters(branches[chosen], size_of), beside=beside)
    prefixes = {keys: "".join(f"{key}." for key in keys) for keys in branches}
    values = {
        f"{prefixes[keys]}{name}": value
        for keys, node in branches.items()
        for name, value in _without_counters(node, size_of).items()
    }
    return Weights(values, tuple(prefixes.values()))


def is_optimizer(node: Mapping[Any, Any]) -> bool:
    """Whether it is an optimizer's state dict, nested or flattened."""
    return any(str(key).partition(".")[0] == "param_groups" for key in node)


def optimizers_in(tree: Any) -> dict[Keys, dict[Any, Any]]:
    return {keys: node for keys, node in _dicts_in(tree, ()) if is_optimizer(node)}


def schedulers_in(tree: Any) -> dict[Keys, dict[Any, Any]]:
    found: dict[Keys, dict[Any, Any]] = {}
    for keys, node in _dicts_in(tree, ()):
        is_inside_another = any(keys[: len(outer)] == outer for outer in found)
        if keys and "last_epoch" in node and not is_inside_another:
            found[keys] = node
    return found


def by_name(found: Mapping[Keys, _T]) -> dict[str, _T]:
    """Names things of one kind by their keys, without the parents that they share: `app.muon` is `muon`."""
    levels = zip(*(keys[:-1] for keys in found), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return {".".join(keys[shared:]): value for keys, value in found.items()}


def _dicts_in(node: Any, keys: Keys) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    """Parents first. It does not look inside an optimizer."""
    if isinstance(node, dict):
        yield keys, node
        if not is_optimizer(node):
            for key, value in node.items():
                yield from _dicts_in(value, (*keys, str(key)))
    elif isinstance(node, list):
        for number, value in enumerate(node):
            yield from _dicts_in(value, (*keys, str(number)))


def _under_usual_key(branches: list[Keys]) -> Keys | None:
    """None if several parents have one, as in `actor.model` and `critic.model`."""
    usual = [keys for keys in branches if keys and keys[-1] in _USUAL_KEYS]
    nearest = [keys for keys in usual if len(keys) == min(map(len, usual))]
    if len({keys[:-1] for keys in nearest}) != 1:
        return None
    return min(nearest, key=lambda keys: _USUAL_KEYS.index(keys[-1]))


def _without_counters(node: Mapping[Any, Any], size_of: SizeOf) -> dict[Any, Any]:
    """Leaves out what a script has put beside the weights, such as `epoch`. A module's other values stay."""
    return {
        name: value
        for name, value in node.items()
        if size_of(value) is not None or "." in str(name) or name == "_extra_state"
    }
