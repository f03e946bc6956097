"""Who writes what. Each file has an owner; other ranks send to it, or write beside it where that is safe."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_tiedsave.core.placement import Replicated
from dist_tiedsave.core.plan import Plan, find_holders
from dist_tiedsave.core.tensors import TensorSpec

# A smaller tensor takes longer to compare between two ranks than to write.
LEAST_SHARED_BYTES = 128 << 10
_LEAST_BYTES_FOR_THREADS = 256 << 20


class RankLocation(NamedTuple):
    """What a rank tells the others of itself."""

    node: str
    sees_folder: bool
    # The local file system on which it sees the folder. None for a network file system or a bucket.
    disk: str | None
    # Its part in each of `Plan.groups`.
    parts: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Routes:
    # The rank that writes each file of the plan.
    owners: tuple[int, ...]
    # The ranks that may write their own byte ranges, each with its disk.
    disks: Mapping[int, str]
    # For each of `Plan.groups`, the rank that supplies each part.
    holders: tuple[Mapping[int, int], ...]
    # The ranks that supply a replicated tensor in rank 0's place, by the names of its file and of the tensor.
    helpers: Mapping[tuple[str, str], int] = field(default_factory=dict)

    def writes_beside(self, rank: int, owner: int) -> bool:
        return rank in self.disks and self.disks[rank] == self.disks.get(owner)


def make_routes(plan: Plan, places: Sequence[RankLocation], writers: int | str, *, has_threads: bool = False) -> Routes:
    """`has_threads` says that even a rank that is alone has several writers."""
    by_node: dict[str, list[int]] = {}
    for rank, place in enumerate(places):
        if place.sees_folder:
            by_node.setdefault(place.node, []).append(rank)
    # One rank of every node comes before any node's second, so that a few files use many network links.
    candidates = [rank for row in itertools.zip_longest(*by_node.values()) for rank in row if rank is not None]
    able = candidates[:writers] if isinstance(writers, int) else candidates

    loads = [(0, order, rank) for order, rank in enumerate(able)]
    owners = []
    for file in plan.files:
        load, order, rank = loads[0]
        heapq.heapreplace(loads, (load + file.nbytes, order, rank))
        owners.append(rank)
    is_shared = len(able) > 1 or (has_threads and len(places) == 1 and plan.nbytes >= _LEAST_BYTES_FOR_THREADS)
    disks = {rank: disk for rank in able if (disk := places[rank].disk) and is_shared}
    holders = find_holders(plan, [place.parts for place in places])
    helpers = _share_replicated(plan, owners, {rank: places[rank].node for rank in able}) if len(able) > 1 else {}
    return Routes(tuple(owners), disks, tuple(holders), helpers)


def _share_replicated(plan: Plan, owners: Sequence[int], nodes: Mapping[int, str]) -> dict[tuple[str, str], int]:
    """Deals the tensors out evenly, each among the ranks of the node that writes it, so that none crosses a network."""
    loads: dict[str, list[tuple[int, int]]] = {}
    for rank in sorted(nodes):
        loads.setdefault(nodes[rank], []).append((0, rank))
    large = [
        (entry.tensor, file.name, nodes[owner])
        for file, owner in zip(plan.files, owners, strict=True)
        for entry in file.entries
        if isinstance(entry.tensor.placement, Replicated)
        and entry.tensor.conversion is None
        and entry.tensor.nbytes >= LEAST_SHARED_BYTES
    ]
    helpers = {}
    for tensor, file_name, node in sorted(large, key=lambda item: -item[0].nbytes):
        load, rank = loads[node][0]
        heapq.heapreplace(loads[node], (load + tensor.nbytes, rank))
        if rank:
            helpers[file_name, tensor.name] = rank
    return helpers


class Suppliers:
    """Tells which rank supplies a part of a tensor. Rank 0 supplies all that is replicated and has no helper."""

    def __init__(self, plan: Plan, routes: Routes) -> None:
        self._holders: dict[Hashable, Mapping[int, int]] = dict(zip(plan.groups, routes.holders, strict=True))
        self._helpers: dict[TensorSpec, int] = {}
        if routes.helpers:
            for file in plan.files:
                self._helpers |= {e.tensor: routes.helpers.get((file.name, e.tensor.name), 0) for e in file.entries}

    def of(self, tensor: TensorSpec, part: int) -> int:
        index = tensor.shard_index
        return self._holders[index.group][part] if index else self._helpers.get(tensor, 0)

    def is_me(self, tensor: TensorSpec, rank: int) -> bool:
        index = tensor.shard_index
        if index is None:
            return self._helpers.get(tensor, 0) == rank
        return index.part is not None and self._holders[index.group][index.part] == rank
