"""Lets other ranks supply replicated tensors, but only those of which they have the very bytes that rank 0 has.

Replicas can differ, as under LocalSGD or in a model that DDP does not wrap. The checkpoint must then be rank 0's, as
stock's is, and never a mixture. Comparing sums on the device costs much less than the copy that it spares rank 0.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from dist_tiedsave.core.plan import Plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import memory
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.transfer.team import Team

_WORD, _BLOCK = 8, 32 << 10

Digests = dict[tuple[str, str], int | None]


def confirm_helpers(team: Team, plan: Plan, routes: Routes) -> Routes:
    """`routes`, with only those helpers whose copy is rank 0's. Collective."""
    if not routes.helpers:
        return routes
    own: Digests = {}
    for file in plan.files:
        for entry in file.entries:
            helper = routes.helpers.get((file.name, entry.tensor.name))
            if helper is not None and team.rank in (0, helper):
                own[file.name, entry.tensor.name] = _digest(entry.tensor)
                team.tick()

    def alike(by_rank: list[Digests]) -> dict[tuple[str, str], int]:
        first = by_rank[0]
        helpers = routes.helpers.items()
        return {key: rank for key, rank in helpers if first[key] is not None and first[key] == by_rank[rank][key]}

    return replace(routes, helpers=team.decide(own, alike))


def _digest(tensor: TensorSpec) -> int | None:
    """The checksum of the sums of its blocks. None unless it is one stretch of memory that can be read as words."""
    data = tensor.pieces[0].source if len(tensor.pieces) == 1 else None
    if not isinstance(data, torch.Tensor) or not data.is_contiguous() or data.is_conj() or data.is_neg():
        return None
    if data.data_ptr() % _WORD or data.storage_offset() * data.itemsize % _WORD:
        return None
    raw = data.detach().view(-1).view(torch.uint8)
    in_blocks = len(raw) - len(raw) % _BLOCK
    sums = raw[:in_blocks].view(torch.int64).view(-1, _BLOCK // _WORD).sum(dim=1)
    summary = torch.cat([sums.view(torch.uint8), raw[in_blocks:]]).cpu()
    return crc32(memory(summary), crc32(str(data.dtype).encode()))
