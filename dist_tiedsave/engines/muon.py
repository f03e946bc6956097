"""The momentum of DeepSpeed's Muon under ZeRO 1 and 2.

Muon needs a whole matrix. So a rank keeps, end to end, the momentum of every matrix of which its stripe has any part.
Two ranks have that of a matrix on their border. Each saves its own stripe of it, and both load all of it.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dist_tiedsave.core.tensors import Piece, TensorSpec, whole
from dist_tiedsave.engines.slots import Slot

MOMENTUM = "momentum_buffer"


def overlaps(slot: Slot, key: str) -> bool:
    return slot.has_whole_matrices and key == MOMENTUM


def momentum_shape(slot: Slot) -> tuple[int]:
    return (sum(member.numel for member in slot.members if member.pieces),)


def to_save(slot: Slot, momentum: torch.Tensor) -> list[TensorSpec]:
    matrices = {member.key: flat for member, flat in _matrices(slot, momentum)}
    return [
        member.but(
            dtype=momentum.dtype,
            pieces=tuple(Piece(p.span, matrices[member.key][p.span.start : p.span.stop]) for p in member.pieces),
        )
        for member in slot.members
    ]


def to_fill(slot: Slot, momentum: torch.Tensor) -> list[TensorSpec]:
    return [whole("", flat.view(member.shape)).but(key=member.key) for member, flat in _matrices(slot, momentum)]


def _matrices(slot: Slot, momentum: torch.Tensor) -> Iterator[tuple[TensorSpec, torch.Tensor]]:
    members = sorted((member for member in slot.members if member.pieces), key=slot.start_of)
    return zip(members, momentum.detach().split([member.numel for member in members]), strict=True)
