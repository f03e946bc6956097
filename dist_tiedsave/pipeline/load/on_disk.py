"""Room for whole tensors that may be too large for memory: temporary files, mapped into it."""

from __future__ import annotations

import tempfile
from collections.abc import Hashable, Mapping
from pathlib import Path

import torch

from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.storage import local
from dist_tiedsave.storage.disk import real_path
from dist_tiedsave.storage.stores.mounts import is_in_memory


def reserve_on_disk(tensors: Mapping[Hashable, TensorSpec]) -> dict[Hashable, torch.Tensor]:
    """A CPU tensor like each of these, whose file lasts as long as it does. Raises OSError if there is no room."""
    with tempfile.TemporaryDirectory() as scratch:
        return {key: _mapped(Path(scratch, str(number)), tensors[key]) for number, key in enumerate(tensors)}


def _mapped(path: Path, like: TensorSpec) -> torch.Tensor:
    if not like.nbytes or is_in_memory(path.parent):  # a file would save nothing there
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    local.reserve(path, b"", like.nbytes)
    data = torch.from_file(str(real_path(path)), shared=True, size=like.nbytes, dtype=torch.uint8, device="cpu")
    return data.view(like.dtype).view(like.shape)
