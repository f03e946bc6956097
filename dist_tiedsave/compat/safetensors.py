"""The reader of the safetensors library, whose older releases have one backend and fewer dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from dist_tiedsave.compat.base import VersionError, at_least, version
from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.stored import FP4, Stored

# Every supported release reads all other dtypes, and 0.8 reads these too.
_NEWER_DTYPES = {"uint16", "uint32", "uint64", "complex64", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", FP4}


def read_tensors(path: Path, stored: Mapping[str, Stored], device: str | int, backend: str) -> dict[str, torch.Tensor]:
    """Reads the tensors that `stored` lists. That is the file's header, which has been validated."""
    is_recent = at_least("safetensors", "0.8")
    if backend != "mmap" and not is_recent:
        raise VersionError(
            f"safetensors {version('safetensors')} has no backend {backend!r}. "
            "Leave out backend=, or upgrade safetensors to 0.8."
        )
    options: dict[str, Any] = {"backend": backend} if is_recent else {}
    try:
        with safetensors.safe_open(path, "pt", device, **options) as file:
            return {name: file.get_tensor(name) for name in stored}
    except safetensors.SafetensorError as error:
        newer = sorted(_NEWER_DTYPES & {tensor.dtype for tensor in stored.values()})
        if is_recent or not newer:
            raise
        raise VersionError(
            f"safetensors {version('safetensors')} cannot read {path}, which holds {abbreviate(newer)}. "
            "Upgrade safetensors to 0.8."
        ) from error
