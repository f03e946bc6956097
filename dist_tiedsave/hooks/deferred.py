"""The exports that one rank has deferred, and how all ranks learn of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.model import describe
from dist_tiedsave.transfer.team import Team

_SAMPLED_ELEMENTS = 16


@dataclass
class DeferredExport:
    """A save_pretrained call that one rank could not serve. All ranks have to export `model` to `path`."""

    model: nn.Module
    path: Path
    options: Options
    _sample: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        self._sample = _sample_of(self.model)

    def check_unchanged(self) -> None:
        """Code that swaps in averaged weights for its call has swapped them out again by now."""
        if _sample_of(self.model) != self._sample:
            raise UsageError(
                f"The weights of a sharded {type(self.model).__name__} were changed after its save_pretrained to "
                f"{self.path.name}, which has to wait for the other ranks. Nothing was saved. Call "
                "dist_tiedsave.save_model on every rank in its place."
            )


def listed_by_rank_0(
    team: Team, deferred: Sequence[DeferredExport], models: Sequence[nn.Module]
) -> list[tuple[nn.Module, Path, Options]]:
    """Rank 0's exports, each with this rank's own module from among `models`. Collective."""
    modules = {(number, name): module for number, model in enumerate(models) for name, module in model.named_modules()}

    def by_name() -> list[tuple[tuple[int, str], Path, Options]]:
        names = {id(module): name for name, module in modules.items()}
        for item in deferred:
            if id(item.model) not in names:
                raise UsageError(
                    f"save_pretrained was called on a sharded {type(item.model).__name__} that is not part of "
                    "the model that is trained. Call dist_tiedsave.save_model on every rank in its place."
                )
            item.check_unchanged()
        return [(names[id(item.model)], item.path, item.options) for item in deferred]

    return [(modules[name], path, options) for name, path, options in team.lead(by_name)]


def _sample_of(model: nn.Module) -> list[bytes]:
    """The first few values of each of this rank's shards."""
    pieces = (piece for tensor in describe(model).tensors.values() if tensor.sharding for piece in tensor.pieces)
    starts = (piece.data.detach().reshape(-1)[:_SAMPLED_ELEMENTS] for piece in pieces)
    return [start.cpu().contiguous().view(torch.uint8).numpy().tobytes() for start in starts]
