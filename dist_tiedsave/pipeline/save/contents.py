"""What a save puts into its folder, and what it reports."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dist_tiedsave.core.tensors import TensorSet
from dist_tiedsave.format.manifest import Manifest
from dist_tiedsave.format.optimizer_record import OptimizerRecord
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.layouts.plain import Arranged
from dist_tiedsave.storage.finite import NonFinite

# Each tensor's checksum, by stem and name.
Checksums = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class ModelConfigs:
    """The files that a layout puts beside the set of weights `stem`, in `folder` of the checkpoint."""

    folder: str
    stem: str
    arranged: Arranged

    def with_inner(self) -> list[ModelConfigs]:
        """Returns these configs, and those of the models inside this one."""
        found = [self]
        for name, inner in self.arranged.inside.items():
            folder = posixpath.join(self.folder, name)
            found.append(ModelConfigs(folder, posixpath.join(folder, inner.sets[0].stem), inner))
        return found


@dataclass
class Contents:
    sets: list[TensorSet] = field(default_factory=list)
    configs: list[ModelConfigs] = field(default_factory=list)
    # Small files by name. Rank 0's are written.
    files: dict[str, bytes] = field(default_factory=dict)
    optimizer_records: dict[str, OptimizerRecord] = field(default_factory=dict)
    # A checkpoint to resume from has it, and replaces the whole of an earlier one.
    state: RunState | None = None
    # The export at the target's root stays, because the first model's weights go elsewhere.
    keeps_export: bool = False
    # This rank's trained weights that were not finite from the start, as a learned mask may be.
    began_non_finite: Mapping[str, NonFinite] = field(default_factory=dict)
    # What this rank has found not to be finite in state that the engine's or the optimizer's own code writes.
    non_finite: list[str] = field(default_factory=list)
    # A checkpoint in the target that stays, and to which the sets are added. Only rank 0 needs it.
    amends: Manifest | None = None

    def all_configs(self) -> list[ModelConfigs]:
        return [configs for outer in self.configs for configs in outer.with_inner()]

    def add(self, other: Contents) -> None:
        self.sets += other.sets
        self.configs += other.configs
        self.files |= other.files


@dataclass(frozen=True)
class Report:
    """What a save wrote. It is empty on a rank that had nothing to do."""

    files: tuple[str, ...] = ()
    # Of the tensors, and of any state in the engine's own files.
    bytes: int = 0
    # Each name that was left out, with the name that holds its values.
    ties: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    path: Path | None = None
    # The optimizer steps of a checkpoint, if they can be counted.
    step: int | None = None
    # The time for which training stood still.
    stall_seconds: float = 0.0
