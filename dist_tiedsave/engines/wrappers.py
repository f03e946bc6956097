"""Tensor subclasses that keep their values in one plain tensor, as torchao's float8 training does."""

from __future__ import annotations

from typing import Any

import torch

from dist_tiedsave.compat.tensors import CACHED_SCALE


def is_wrapper(value: torch.Tensor) -> bool:
    return type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner(value: Any) -> Any:
    """The tensor that holds exactly the values of `value`, or `value` itself if there is none."""
    if not isinstance(value, torch.Tensor) or not _can_be_opened(value):
        return value
    names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
    names = [name for name in names if name != CACHED_SCALE.name]
    if len(names) != 1:
        return value
    held = getattr(value, names[0])
    if (held.shape, held.dtype) != (value.shape, value.dtype) or not _changes_nothing(value, names[0], context):
        return value
    return inner(held)


def forget_cached_scale(value: torch.Tensor) -> None:
    """After new values were written, the next forward pass would cast them by the scale of the old."""
    if is_wrapper(value) and CACHED_SCALE.own(value) is not None:
        setattr(value, CACHED_SCALE.name, None)


def _can_be_opened(value: torch.Tensor) -> bool:
    """torch.distributed's own wrappers hold a shard, or the result of a collective that has not ended."""
    is_distributed = type(value).__module__.startswith("torch.distributed.")
    return is_wrapper(value) and hasattr(value, "__tensor_flatten__") and not is_distributed


def _changes_nothing(value: Any, name: str, context: object) -> bool:
    """A wrapper may scale or reorder what it holds, so one like it is made around known values and read back."""
    known = torch.linspace(-3, 4, 6, device="cpu").view(2, 3).to(value.dtype)
    try:
        wrapped = type(value).__tensor_unflatten__({name: known.clone()}, context, known.shape, known.stride())
        seen = torch.zeros_like(known)
        seen.copy_(wrapped)
    except Exception:  # it is another library's code, and one that cannot answer is refused
        return False
    return torch.equal(seen, known)
