"""Tells whether a checkpoint's trained weights or optimizer state have become NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from dist_tiedsave.core.plan import Entry, File
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.hosts import is_optimizer_file
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.storage.finite import NonFinite, non_finite_in
from dist_tiedsave.transfer.team import Team

# How many names a manifest records.
_MOST_NAMES = 8
# By the stem of the set and the name of the tensor.
_Found = dict[tuple[str, str], NonFinite]
Key = TypeVar("Key")


class ValueWatch:
    """Looks at the bytes that this rank writes, in the pass that makes their checksums."""

    def __init__(self) -> None:
        self._found: _Found = {}

    def __call__(self, file: File, entry: Entry, data: memoryview) -> None:
        kind = non_finite_in(data, entry.tensor.dtype)
        if kind and self._found.get((file.set.stem, entry.tensor.name)) != "NaN":
            self._found[file.set.stem, entry.tensor.name] = kind

    def diverged(self, team: Team, contents: Contents) -> list[str]:
        """The first few tensors, of all ranks, that show that training has diverged. Collective.

        a tensor that is                      counts if it holds NaN or infinity
        optimizer state                       always
        a trained weight, or its master       if more of them do than when training began
        a frozen weight, a buffer or other    never
        """
        ranks = team.gather((self._found, contents.began_non_finite, contents.non_finite))
        return team.lead(lambda: _diverged(ranks, contents))


def have_spread(now: Mapping[str, NonFinite], at_start: Mapping[str, NonFinite]) -> bool:
    """The tensors are counted and not matched by name, because a file or a wrapper may have other names for them."""
    nans_now, nans_at_start = (list(found.values()).count("NaN") for found in (now, at_start))
    return len(now) > len(at_start) or nans_now > nans_at_start


def _diverged(ranks: list[tuple[_Found, Mapping[str, NonFinite], list[str]]], contents: Contents) -> list[str]:
    found = _joined(of_rank for of_rank, _, _ in ranks)
    at_start = _joined(of_rank for _, of_rank, _ in ranks)
    trained = set()
    if found:
        trained = {(s.stem, t.name) for s in contents.sets for t in s.tensors if _is_trained(t)}
    weights = {name: kind for (stem, name), kind in found.items() if (stem, name) in trained}
    state = {name: kind for (stem, name), kind in found.items() if is_optimizer_file(stem)}
    masters = {name: state.pop(name) for name in list(state) if name.startswith("master/")}
    names = [name for group in (weights, masters) if have_spread(group, at_start) for name in sorted(group)]
    names += sorted({*state, *(name for _, _, of_rank in ranks for name in of_rank)})
    return names[:_MOST_NAMES]


def _joined(ranks: Iterable[Mapping[Key, NonFinite]]) -> dict[Key, NonFinite]:
    """NaN in one rank's shard outweighs infinity in another's."""
    return dict(sorted((item for of_rank in ranks for item in of_rank.items()), key=lambda item: item[1] == "NaN"))


def _is_trained(tensor: TensorSpec) -> bool:
    if tensor.conversion:
        return any(map(_is_trained, tensor.conversion.inputs.values()))
    return tensor.trainable and tensor.is_parameter
