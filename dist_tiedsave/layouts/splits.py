"""Finds out whether a conversion only cuts tensors apart. Its outputs can then be streamed, with no whole input."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dist_tiedsave.compat.tensors import count_writes, storage_id
from dist_tiedsave.core.tensors import TensorSpec, Values

_COPIES = (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone)


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in _COPIES else func(*args, **(kwargs or {}))


def try_on_meta(
    run: Callable[[Values], Values], tensors: Mapping[str, TensorSpec]
) -> tuple[Values, dict[str, tuple[str, int]]]:
    """What `run` makes. If every output is a range of an input, also each one's input and first element."""
    with torch.inference_mode(False), torch.no_grad():
        inputs = {name: tensor.on_meta() for name, tensor in tensors.items()}
        name_of = {storage_id(value): name for name, value in inputs.items()}
        try:
            with _NoCopies():
                made = run(dict(inputs))
        except RuntimeError:  # it needed a copy, as for a view of what it has permuted
            made = {}
        ranges = {
            output: (name, int(value.storage_offset()))
            for output, value in made.items()
            if (name := name_of.get(storage_id(value))) and value.is_contiguous() and value.dtype == inputs[name].dtype
        }
        if made and len(ranges) == len(made) and not any(map(count_writes, inputs.values())):
            return made, ranges
    return run({name: tensor.on_meta() for name, tensor in tensors.items()}), {}
