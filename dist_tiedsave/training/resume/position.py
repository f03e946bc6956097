"""What a resume tells the script."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Position:
    """Where a resumed run stands. It is all zeros and None if there was no checkpoint."""

    # Optimizer steps done.
    step: int = 0
    # The epoch to go on with, from 0, and the samples of all epochs over all ranks. Both are 0 with no data loader.
    epoch: int = 0
    samples: int = 0
    path: Path | None = None
