"""Digests of samples and batches, by which a resume tells that a loader has come to the same place.

One is made of every batch, so it looks at only a few values, and never at a tensor on a device.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.data.place import Digests

_VALUES_OF_A_TENSOR = 64
_ITEMS_OF_A_LIST = 16
_MOST_PARTS = 64
_DEEPEST = 5


def digest(value: Any) -> int | None:
    """None if it holds nothing that we can read, as with an object of the script's own class."""
    parts = list(itertools.islice(_parts(value, _DEEPEST), _MOST_PARTS))
    return crc32("\0".join(parts).encode(errors="replace")) if parts else None


def agree(saved: Digests, now: Digests) -> bool | None:
    """None if they have nothing to compare. The sample comes first, since a collate function may be random."""
    if saved.last_sample is not None and now.last_sample is not None:
        return saved.last_sample == now.last_sample
    if saved.batch is not None and now.batch is not None:
        return saved.batch == now.batch
    return None


def _parts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, int | float | numpy.number):
        yield str(value)
    elif isinstance(value, str | bytes):
        yield repr(value[:: _stride(len(value), 1024)])
    elif type(value) is torch.Tensor:
        if value.is_cpu and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            yield repr(value.detach().reshape(-1)[:: _stride(value.numel(), _VALUES_OF_A_TENSOR)].tolist())
    elif isinstance(value, numpy.ndarray):
        if value.dtype.kind in "biufUS":
            yield repr(value.flat[:: _stride(value.size, _VALUES_OF_A_TENSOR)].tolist())
    elif depth and isinstance(value, Mapping):
        for key in sorted(value, key=str):  # a dict may have been filled from a set, whose order differs by process
            yield from _parts(value[key], depth - 1)
    elif depth and isinstance(value, list | tuple):
        for item in value[:: _stride(len(value), _ITEMS_OF_A_LIST)]:
            yield from _parts(item, depth - 1)


def _stride(length: int, most: int) -> int:
    """It is odd, so that it does not meet only one column of a batch, which may be all padding."""
    return (length // most) | 1
