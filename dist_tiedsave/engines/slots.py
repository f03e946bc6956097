"""How an optimizer's state maps to the model's parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from dist_tiedsave.compat.dtensor import held_here
from dist_tiedsave.core.tensors import TensorSpec


class NotPortableError(Exception):
    """This state cannot be stored by parameter name. The message ends the sentence "because ..."."""


@dataclass(frozen=True)
class Slot:
    """One tensor that an optimizer steps: a parameter, or this rank's stripe of a flat buffer of many.

    `cut` takes anything laid out like the holder, such as a moment, and describes its share of each
    parameter, under that parameter's key.
    """

    holder: torch.Tensor
    group: int
    cut: Callable[[torch.Tensor], list[TensorSpec]]
    # This rank's view of the holder. Its shape is that of any element-wise state.
    like: torch.Tensor
    # The holder is a copy of the weights, kept by the engine.
    is_master: bool = False
    # The holder is one unsharded parameter, so its state may have any shape.
    is_whole: bool = False
    # Ranks that hold none of the parameter have no state for it.
    is_patchy: bool = False
    # Its momentum is laid out as `muon.py` says.
    has_whole_matrices: bool = False

    @functools.cached_property
    def members(self) -> list[TensorSpec]:
        """The holder's own share of each parameter."""
        return self.cut(self.like)

    @property
    def local(self) -> torch.Tensor:
        """The memory of `like` on this rank."""
        local: torch.Tensor = held_here(self.like)
        return local

    def start_of(self, member: TensorSpec) -> int:
        """Where in `local` a member's one piece begins."""
        return int(member.pieces[0].data.storage_offset() - self.local.storage_offset())
