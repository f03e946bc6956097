"""Hyperparameters and step counts as JSON, with their Python types kept."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

import torch

from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import torch_dtype
from dist_tiedsave.engines.slots import NotPortableError

# What an undecodable byte of a file name becomes. It is not valid in JSON.
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode(value: object, what: str) -> Any:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not _SURROGATE.search(value)):
        return value
    if type(value) is torch.Tensor and value.numel() == 1:
        return {"tensor": encode(value.item(), what), "of": dtype_name(value.dtype), "ndim": value.ndim}
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, list):
        return [encode(item, what) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode(item, what) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, what) for key, item in value.items()}}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    raise NotPortableError(f"{what} is a {type(value).__name__}, which has no portable form")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.full([1] * value["ndim"], decode(value["tensor"]), dtype=torch_dtype(value["of"]), device="cpu")
    ((kind, inner),) = value.items()
    if kind == "dict":
        return {key: decode(item) for key, item in inner.items()}
    return tuple(decode(inner)) if kind == "tuple" else {"float": float, "dtype": torch_dtype}[kind](inner)
