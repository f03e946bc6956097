"""A checkpoint on disk, described as pieces. Their bytes stay in the files, which are mapped and never written."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.tensors import TensorSpec


@dataclass
class Checkpoint:
    # The names of one tensor share a key.
    tensors: dict[str, TensorSpec]
    files: list[Path]
    written_by: str
    # Aliases that only the metadata records, which stock loaders do not read.
    left_out: set[str] = field(default_factory=set)
    # Files that belong to it and are absent, though the weights could be read without them.
    absent: list[str] = field(default_factory=list)
    # Frozen parameters may have been left out on purpose.
    partial: bool = False
    # The parameters that ZeRO-3 has stepped.
    trained: list[str] = field(default_factory=list)

    def tie(self, alias: str, kept: str) -> None:
        self.tensors[alias] = replace(self.tensors[kept], name=alias)


def view(memory: mmap.mmap, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
