"""Lets other ranks supply replicated tensors, but only those of which they have the very bytes that rank 0 has.

Replicas can differ, as under LocalSGD or in a model that DDP does not wrap. The checkpoint must then be rank 0's, as
stock's is, and never a mixture. To compare checksums on the device costs less than the copy that it spares rank 0.
"""

from __future__ import annotations

import functools
import random
from dataclasses import replace

import torch

from dist_tiedsave.core.plan import Plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import memory
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.transfer.team import Team

_WORD, _BLOCK = 8, 32 << 10

Digests = dict[tuple[str, str], int | None]


def confirm_helpers(team: Team, plan: Plan, routes: Routes) -> Routes:
    """Returns `routes` with only those helpers whose copy is rank 0's. Collective."""
    if not routes.helpers:
        return routes
    own: Digests = {}
    for file in plan.files:
        for entry in file.entries:
            helper = routes.helpers.get((file.name, entry.tensor.name))
            if helper is not None and team.rank in (0, helper):
                own[file.name, entry.tensor.name] = digest_of(entry.tensor)
                team.tick()

    def alike(by_rank: list[Digests]) -> dict[tuple[str, str], int]:
        first = by_rank[0]
        helpers = routes.helpers.items()
        return {key: rank for key, rank in helpers if first[key] is not None and first[key] == by_rank[rank][key]}

    return replace(routes, helpers=team.decide(own, alike))


def digest_of(tensor: TensorSpec) -> int | None:
    """Returns None unless what this rank has of it is one stretch of memory that can be read as words."""
    data = tensor.pieces[0].source if len(tensor.pieces) == 1 else None
    if not isinstance(data, torch.Tensor) or not data.is_contiguous() or data.is_conj() or data.is_neg():
        return None
    raw = data.detach().view(-1).view(torch.uint8)
    if not raw.is_cpu:
        if raw.data_ptr() % _WORD or raw.storage_offset() % _WORD:
            return None
        raw = summary(raw).cpu()
    return crc32(memory(raw), crc32(str(data.dtype).encode()))


def summary(raw: torch.Tensor) -> torch.Tensor:
    """A hash of each block of some bytes, made on their device, and then the bytes after the last whole block.

    A plain sum would miss a change of order, and pairs of changes that cancel. So each word is mixed with its upper
    half, and weighted by its place.
    """
    in_blocks = len(raw) - len(raw) % _BLOCK
    sums = []
    for chunk in raw[:in_blocks].split(CHUNK):
        words = chunk.view(torch.int64).view(-1, _BLOCK // _WORD)
        sums.append(((words ^ (words >> 32)) * _weights(raw.device)).sum(dim=1).view(torch.uint8))
    return torch.cat([*sums, raw[in_blocks:]])


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """They are odd, and the same in every process."""
    numbers = random.Random(0)
    return torch.tensor([numbers.getrandbits(63) | 1 for _ in range(_BLOCK // _WORD)], device=device)
