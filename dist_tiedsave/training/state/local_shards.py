"""Tells whether a stateful object holds a rank's own shards of the weights, as plain tensors.

An EMA that is made of `to_local()`, `ds_tensor` or FSDP1's flat parameters does. Nothing says where such a tensor lies
in the whole, so it fits only the sharding that it was saved under.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dist_tiedsave.core.placement import Share
from dist_tiedsave.core.sharding import Grid, Striped
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.storage.checksums import crc32

Shape = tuple[int, ...]


def sharding_digest(model: DescribedModel) -> str:
    """The same on every rank, and empty for a model that each rank holds whole."""
    tensors = model.tensors.values()
    if any(isinstance(tensor.placement, Share) for tensor in tensors):
        return "split"
    formulas = {repr(tensor.sharding) for tensor in tensors if isinstance(tensor.sharding, Striped | Grid)}
    return f"{crc32(repr(sorted(formulas)).encode()):08x}" if formulas else ""


def possible_shards(own_values: Mapping[str, Any], models: Sequence[nn.Module]) -> list[str]:
    """Among the values in which a rank differed from rank 0. BatchNorm's buffers differ, and are no shards."""
    buffers = {buffer.shape for model in models for buffer in model.buffers()}
    floats = _plain_floats(own_values)
    return [name for name, value in floats.items() if value.numel() > 1 and value.shape not in buffers]


def resized(live: Mapping[str, Any], saved: Mapping[str, Shape]) -> list[str]:
    """The object's tensors that had another shape. An empty one may be a placeholder, or not yet in use."""
    floats = _plain_floats(live)
    return [name for name, value in floats.items() if value.numel() and saved.get(name, value.shape) != value.shape]


def whole_weights(names: Iterable[str], saved: Mapping[str, Shape], models: Iterable[DescribedModel]) -> list[str]:
    """Those of `names` that were saved in the size of a whole weight, or of a model's trained weights together."""
    sizes = set()
    for model in models:
        trained = {tensor.key: tensor.numel for tensor in model.tensors.values() if tensor.trainable}
        sizes |= {*trained.values(), sum(trained.values())}
    return [name for name in names if math.prod(saved[name]) in sizes]


def _plain_floats(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    plain = {name: value for name, value in values.items() if type(value) in (torch.Tensor, nn.Parameter)}
    return {name: value for name, value in plain.items() if value.is_floating_point()}
