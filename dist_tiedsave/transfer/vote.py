"""A few numbers that all ranks compare at every training step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.connections import TREE_TAG, Links, connect_apart
from dist_tiedsave.transfer.job_store import arrival_timeout, world


class Vote:
    """It has a gloo group of its own, since the job's would wait for the GPU and a save in flight uses our other."""

    def __init__(self, call: str, timeout: float) -> None:
        self._call, self._timeout = call, timeout
        self._links: Links | None = None
        self._made_under: object = None

    def highest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks. Collective."""
        if world()[1] == 1:
            return list(values)
        if self._links is None or self._made_under is not dist.group.WORLD:
            self._links, self._made_under = connect_apart(self._call, self._timeout), dist.group.WORLD
        try:
            return _highest(self._links, torch.tensor(values, dtype=torch.int64, device="cpu"))
        except RuntimeError as error:
            self._links.hang_up()
            self._links = None
            raise RankError(
                f"A rank died, or did not reach {self._call} within {arrival_timeout(self._timeout):g} s. Call it on "
                "every rank, equally often. If a rank is only slow, raise timeout=."
            ) from error


def _highest(links: Links, data: torch.Tensor) -> list[int]:
    """Up the tree and down again. gloo's own all-reduce goes round a ring, which takes a step for every rank."""
    theirs = torch.empty_like(data)
    for child in links.children:
        links.group.recv([theirs], child, TREE_TAG).wait()
        data = torch.maximum(data, theirs)
    if links.parent is not None:
        links.group.send([data], links.parent, TREE_TAG).wait()
        links.group.recv([data], links.parent, TREE_TAG).wait()
    for child in links.children:
        links.group.send([data], child, TREE_TAG).wait()
    return data.tolist()
