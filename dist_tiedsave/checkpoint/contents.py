"""What a save puts into its folder, and what it reports."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_tiedsave.core.tensors import TensorSet

# Each tensor's checksum, by stem and name.
Checksums = Mapping[str, Mapping[str, int]]


@dataclass
class Contents:
    sets: list[TensorSet] = field(default_factory=list)
    # Run on rank 0 with the staging folder: before the weights are written, and after.
    before: list[Callable[[Path], None]] = field(default_factory=list)
    after: list[Callable[[Path, Checksums], None]] = field(default_factory=list)
    # Set for a checkpoint to resume from, which replaces the whole of an earlier one.
    state: dict[str, Any] | None = None
    # The names in a stock checkpoint. Such files in the target go, where they can be proved to be one's.
    replaces: re.Pattern[str] | None = None

    def add(self, other: Contents) -> None:
        self.sets += other.sets
        self.before += other.before
        self.after += other.after


@dataclass(frozen=True)
class Report:
    """What a save wrote. It is empty on a rank that had nothing to do."""

    files: tuple[str, ...] = ()
    bytes: int = 0
    # Each name that was left out, with the name that holds its values.
    ties: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0
