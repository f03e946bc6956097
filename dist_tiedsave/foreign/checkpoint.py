"""A checkpoint on disk, described as pieces. Their bytes stay in the files, which are mapped and never written."""

from __future__ import annotations

import functools
import mmap
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from dist_tiedsave.core.errors import UsageError, abbreviate
from dist_tiedsave.core.tensors import TensorSpec

_AVERAGE = re.compile(r"(^|[._])(ema|swa|avg|averaged?|shadow)[._]", re.IGNORECASE)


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
    # The other dicts of tensors that the file holds, such as an average of the weights, each with what describes it.
    beside: Mapping[str, Callable[[], dict[str, TensorSpec]]] = field(default_factory=dict)
    # A rank's file that is not there, where the format does not tell whether it should be.
    may_lack: str = ""

    def tie(self, alias: str, kept: str) -> None:
        self.tensors[alias] = replace(self.tensors[kept], name=alias)

    def with_branch(self, path: str | None) -> Checkpoint:
        """If `path` is that of a dict beside the weights, the tensors of that dict under their whole paths."""
        if path is None or path not in self.beside:
            return self
        tensors = {f"{path}.{name}": tensor.but(name=f"{path}.{name}") for name, tensor in self.beside[path]().items()}
        return replace(self, tensors=tensors, beside={})

    def note_of_beside(self) -> list[str]:
        if not self.beside:
            return []
        return [f"The tensors under {abbreviate(self.beside)} lie beside the weights, and are left out."]

    def where_names_prove(self, shapes: Mapping[str, Sequence[int]]) -> Checkpoint:
        """Takes off the prefix under which it has a model of these shapes, unless it has some of that with no prefix.

        A copy that is named as an average gives way. Other branches are left out. Other tensors of the same state dict
        stay, for a strict load to refuse.
        """
        fitting: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            starts = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
            fitting.update(name[:at] for at in starts if shapes.get(name[at:]) == tensor.shape)
        most = max(fitting.values(), default=0)
        best = [prefix for prefix, count in fitting.items() if count == most > len(shapes) / 2]
        if fitting[""] or not best:
            return self
        best = [prefix for prefix in best if not _AVERAGE.search(prefix)] or best
        if len(best) > 1:
            raise UsageError(
                f"{self.files[0].parent} holds this model {len(best)} times: as "
                f"{abbreviate(prefix.rstrip('.') for prefix in best)}. "
                "Take one out with `dist-tiedsave consolidate --submodule NAME`. To resume with the optimizer, "
                'load the files with their own script, and save the trained one under the key "model".'
            )
        branch = max((branch for branch in self.branches if best[0].startswith(branch)), key=len, default="")
        renamed = {name.removeprefix(best[0]): t for name, t in self.tensors.items() if name.startswith(branch)}
        tensors = {name: tensor.but(name=name) for name, tensor in renamed.items()}
        others = {
            other.rstrip("."): functools.partial(self._under, other)
            for other in self.branches
            if other not in ("", branch)
        }
        return replace(self, tensors=tensors, branches=(), beside={**self.beside, **others})

    def _under(self, prefix: str) -> dict[str, TensorSpec]:
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}


def view(memory: mmap.mmap, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
