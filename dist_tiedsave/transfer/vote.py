"""A few numbers that all ranks compare at every training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.connections import connect_apart
from dist_tiedsave.transfer.store import arrival_timeout, world


class Vote:
    """It has a gloo group of its own: the job's would wait for the device, and a save in flight uses our other one."""

    def __init__(self, call: str, timeout: float) -> None:
        self._call, self._timeout = call, timeout
        self._group: Any = None
        self._made_under: object = None

    def highest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks. Collective."""
        if world()[1] == 1:
            return list(values)
        if self._group is None or self._made_under is not dist.group.WORLD:
            self._group, self._made_under = connect_apart(self._call, self._timeout), dist.group.WORLD
        data = torch.tensor(values, dtype=torch.int64, device="cpu")
        try:
            self._group.allreduce([data], dist.ReduceOp.MAX).wait()
        except RuntimeError as error:
            self._group = None
            raise RankError(
                f"A rank died, or did not reach {self._call} within {arrival_timeout(self._timeout):g} s. Call it on "
                "every rank, equally often. If a rank is only slow, raise timeout=."
            ) from error
        return data.tolist()
