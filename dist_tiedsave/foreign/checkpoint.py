"""A checkpoint on disk, described as pieces. Their bytes stay in the files, which are mapped and never written."""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.errors import UsageError, abbreviate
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
    # Where the file holds several state dicts and nothing tells which is the model's, the prefix of each.
    branches: tuple[str, ...] = ()
    # The other dicts of tensors that the file holds, such as an average of the weights.
    beside: tuple[str, ...] = ()
    # A rank's file that is not there, where the format does not tell whether it should be.
    may_lack: str = ""

    def tie(self, alias: str, kept: str) -> None:
        self.tensors[alias] = replace(self.tensors[kept], name=alias)

    def where_names_prove(self, shapes: Mapping[str, Sequence[int]]) -> Checkpoint:
        """Takes off the prefix under which it has a model of these shapes, unless it has some of that with no prefix.

        Other branches are dropped. Other tensors of the same state dict stay, for a strict load to refuse.
        """
        fitting: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            starts = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
            fitting.update(name[:at] for at in starts if shapes.get(name[at:]) == tensor.shape)
        best = [prefix for prefix, count in fitting.items() if count == max(fitting.values()) > len(shapes) / 2]
        if fitting[""] or not best:
            return self
        if len(best) > 1:
            raise UsageError(
                f"{self.files[0].parent} holds this model {len(best)} times: as "
                f"{abbreviate(prefix.rstrip('.') for prefix in best)}. "
                "Take one out with `dist-tiedsave consolidate --submodule NAME`."
            )
        branch = max((branch for branch in self.branches if best[0].startswith(branch)), key=len, default="")
        renamed = {name.removeprefix(best[0]): t for name, t in self.tensors.items() if name.startswith(branch)}
        return replace(self, tensors={name: tensor.but(name=name) for name, tensor in renamed.items()}, branches=())


def view(memory: mmap.mmap, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
