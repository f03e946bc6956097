"""The live objects that a front end hands over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from dist_tiedsave.core.names import numbered
from dist_tiedsave.engines.optimizer import is_optimizer
from dist_tiedsave.training.schedulers import Schedule


@dataclass(frozen=True)
class Run:
    models: Sequence[nn.Module]
    # None where a load is to leave them as they are.
    optimizers: Sequence[Any] | None
    schedules: Sequence[Schedule] | None
    # The engine that has files of its own, such as "DeepSpeed ZeRO-2" or "FSDP2"; otherwise PLAIN.
    engine: str
    # Samples per optimizer step over all ranks, if the data loaders tell.
    batch_size: int | None = None
    scaler: Any = None

    def real_optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self.optimizers or () if is_optimizer(optimizer)]


def model_folders(count: int) -> list[str]:
    """The first model is at the checkpoint's root."""
    return [numbered("model", index) if index else "" for index in range(count)]
