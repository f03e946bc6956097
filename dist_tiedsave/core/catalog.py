"""Puts the ranks' lists of their shares together, into one list of the whole model's tensors. It is pure.

Ranks with equal lists are of one *kind*, such as the ranks of a pipeline's stage. One rank of each kind sends its list.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.slices import Holders, Slice
from dist_tiedsave.core.spans import Span


class Facts(NamedTuple):
    """The properties of a tensor on which all ranks that have a share of it agree."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    kind: Any
    trainable: bool


class Row(NamedTuple):
    """One rank's share of one tensor."""

    name: str
    facts: Facts
    # The first of this rank's names for it.
    tie: str
    # Each with the number of the group of ranks that shard it, if any do.
    slices: tuple[tuple[Slice, int | None], ...]
    problem: Unrecognised | None = None
    # Where copies have to be compared: the part that this rank has, and the checksum of that.
    checksum: tuple[int | None, int] | None = None
    is_embedding: bool = False


@dataclass
class Listed:
    """A tensor of the whole model, with the slices that cover it once."""

    facts: Facts
    tie: str
    problem: Unrecognised | None = None
    slices: list[tuple[Slice, Holders]] = field(default_factory=list)


class Member(NamedTuple):
    """One rank, with its kind and its part in each of its groups."""

    kind: int
    parts: tuple[int | None, ...]


def merge(lists: Sequence[Sequence[Row]], members: Sequence[Member]) -> dict[str, Listed]:
    """Takes one list for each kind of rank. Embeddings come first, since a tie is stored under its first name."""
    rows: dict[str, list[tuple[int, Row]]] = {}
    for kind, own in enumerate(lists):
        for row in own:
            rows.setdefault(row.name, []).append((kind, row))
    finder = _HolderFinder(members)
    catalog: dict[str, Listed] = {}
    for name, found in rows.items():
        first = found[0][1]
        tie = catalog[first.tie].tie if first.tie in catalog else first.tie
        catalog[name] = Listed(first.facts, tie, _problem([row for _, row in found]), _slices_once(found, finder))
    return dict(sorted(catalog.items(), key=lambda item: not rows[item[0]][0][1].is_embedding))


def _problem(rows: Sequence[Row]) -> Unrecognised | None:
    if problem := next((row.problem for row in rows if row.problem), None):
        return problem
    if len({row.facts[:2] for row in rows}) > 1:
        return Unrecognised("has different shapes or dtypes on different ranks", "Build the model alike on all ranks.")
    checksums = {row.checksum for row in rows if row.checksum}
    if len(checksums) > len({part for part, _ in checksums}):
        return Unrecognised(
            "has a copy on several stages of the pipeline, and the copies differ",
            "Tie it so that the stages keep it equal, or give each stage a layer of its own.",
        )
    return None


def _slices_once(found: Sequence[tuple[int, Row]], finder: _HolderFinder) -> list[tuple[Slice, Holders]]:
    """A block that several slices have is left to the first. If the rest overlap or leave a gap, the plan refuses."""
    sources: dict[Slice, list[tuple[int, int | None]]] = {}
    for kind, row in found:
        for held, group in row.slices:
            sources.setdefault(held, []).append((kind, group))
    slices = []
    taken: set[Span] = set()
    for held, where in sources.items():
        blocks = tuple(block for block in held.blocks if block.span not in taken)
        if blocks and (holders := finder.find(tuple(where), held.parts)):
            slices.append((Slice(blocks, held.sharding), holders))
            taken.update(block.span for block in blocks)
    return slices


class _HolderFinder:
    """Looks through the ranks once for each way of sharing, and not once for each tensor."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._found: dict[object, Holders | None] = {}

    def find(self, sources: tuple[tuple[int, int | None], ...], parts: int) -> Holders | None:
        """Takes each kind that has the slice, with its group. Returns None if they do not have all of its parts."""
        if (sources, parts) not in self._found:
            group_of = dict(sources)
            lowest: dict[int | None, int] = {}
            for rank, member in enumerate(self._members):
                if member.kind in group_of:
                    group = group_of[member.kind]
                    lowest.setdefault(0 if group is None else member.parts[group], rank)
            is_whole = all(part in lowest for part in range(parts))
            self._found[sources, parts] = Holders([lowest[part] for part in range(parts)]) if is_whole else None
        return self._found[sources, parts]
