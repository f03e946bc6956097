"""Weights that bitsandbytes has packed into 4 bits, described as the floating-point tensors that they stand for."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.tensors import Conversion, TensorSpec, Values, torch_dtype
from dist_tiedsave.core.views import read

# Follows a weight's name in that of the JSON which has its shape and dtype.
_SETTINGS = ".quant_state.bitsandbytes__"


def dequantized(tensors: Mapping[str, TensorSpec], dtype: torch.dtype | None) -> dict[str, TensorSpec]:
    """A state dict, with one tensor in place of each packed weight and its scales. `dtype` is the user's option."""
    settings = {name.partition(_SETTINGS)[0]: tensor for name, tensor in tensors.items() if _SETTINGS in name}
    if not settings:
        return dict(tensors)
    require_dtype(dtype)
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UnsupportedError("Only bitsandbytes can unpack this base model's 4-bit weights.", remedy="Install it.")
    scales: dict[str, dict[str, TensorSpec]] = {weight: {} for weight in settings}
    result: dict[str, TensorSpec] = {}
    for name, tensor in tensors.items():
        owner = name.partition(_SETTINGS)[0] if _SETTINGS in name else name.rpartition(".")[0]
        scales.get(owner, result)[name] = tensor
    for name, tensor in settings.items():
        result[name] = _unpacked(tensors[name], scales[name], json.loads(bytes(read(tensor, 0, tensor.numel).numpy())))
    return result


def require_dtype(dtype: torch.dtype | None) -> None:
    if dtype is None:
        raise UnsupportedError(
            "The base model is in 4 bits, and quantizing the merged weights again would lose much of the adapter.",
            remedy="Give the dtype to dequantize it to: dtype=torch.bfloat16, or --dtype bf16 on the command line.",
        )


def _unpacked(packed: TensorSpec, scales: dict[str, TensorSpec], settings: dict[str, list[int] | str]) -> TensorSpec:
    shape = tuple(map(int, settings["shape"]))
    if packed.nbytes != (math.prod(shape) + 1) // 2:
        raise UnsupportedError(
            f"{packed.name} has {packed.nbytes} bytes, which are not the 4-bit values of a {shape} weight.",
            remedy="Load the base model with a bnb_4bit_quant_storage that the engine does not cast.",
        )
    conversion = Conversion({packed.name: packed, **scales}, functools.partial(_unpack, packed.name))
    dtype = torch_dtype(str(settings["dtype"]))
    return replace(TensorSpec(packed.name, dtype, shape), conversion=conversion, output=packed.name)


def _unpack(name: str, values: Values) -> Values:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    packed = values.pop(name)
    return {name: dequantize_4bit(packed, QuantState.from_dict(values, torch.device("cpu")))}
