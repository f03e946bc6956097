"""Tensors that every rank holds whole: one process, DDP, and the weights of ZeRO 0 to 2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.tensors import CACHED_SCALE, is_ordinary, plain_view
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.tensors import TensorSpec, whole
from dist_tiedsave.engines.base import HoldingEngine


class Plain(HoldingEngine):
    """It calls a value replicated only if that is ordinary dense memory, and anything else unrecognised.

    One tensor cannot show that other ranks hold different ones. `parallel` looks for that in the whole model.
    """

    @staticmethod
    def holds(value: object) -> bool:
        return True

    @staticmethod
    def describe(value: object) -> TensorSpec:
        held = unwrapped(value)
        if problem := why_out_of_reach(held):
            return refused(held, problem.cause, problem.remedy)
        return whole("", plain_view(held))

    @contextmanager
    def filling(self, bare: nn.Module) -> Iterator[None]:
        yield
        for param in bare.parameters():
            forget_cached_scale(param)


def why_out_of_reach(value: object) -> Unrecognised | None:
    """None for ordinary dense memory."""
    if not isinstance(value, torch.Tensor):
        cause = f"is a {type(value).__name__}, and safetensors holds only tensors"
        return Unrecognised(cause, "Encode it as one, or leave it out.")
    is_subclass = not is_ordinary(value)
    if is_subclass and nn.parameter.is_lazy(value):
        return Unrecognised("is a lazy parameter with no values yet", "Run one forward pass first.")
    if value.layout != torch.strided or value.is_nested:
        return Unrecognised("is sparse or nested, which safetensors cannot hold", "Make it dense first.")
    if value.is_quantized or (is_subclass and is_wrapper(value)):
        kind = "quantized tensor" if value.is_quantized else type(value).__name__
        return Unrecognised(f"is a {kind}, whose values are not plain memory", "Dequantize it, or leave it out.")
    if value.is_meta and value.numel():
        return Unrecognised("is on the meta device and has no values", "Load or initialise it first.")
    data = plain_view(value) if is_subclass else value
    if data.numel() and not data.untyped_storage().nbytes():
        return Unrecognised("has had its memory freed by a sharding engine", "Pass the model that the engine wrapped.")
    return None


def refused(value: object, cause: str, remedy: str | None) -> TensorSpec:
    """Describes anything whose values cannot be read, with its dtype and shape if it has them."""
    placement = Unrecognised(cause, remedy)
    if isinstance(value, torch.Tensor) and not value.is_nested and not nn.parameter.is_lazy(value):
        return TensorSpec("", value.dtype, tuple(value.shape), placement=placement)
    return TensorSpec("", torch.uint8, (0,), placement=placement)


def is_wrapper(value: torch.Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, as torchao's float8 training does."""
    return type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unwrapped(value: Any) -> Any:
    """The tensor that holds exactly the values of `value`, or `value` itself if there is none."""
    if is_ordinary(value) or not isinstance(value, torch.Tensor) or not _can_be_opened(value):
        return value
    names, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
    names = [name for name in names if name != CACHED_SCALE.name]
    if len(names) != 1:
        return value
    held = getattr(value, names[0])
    if (held.shape, held.dtype) != (value.shape, value.dtype) or not _changes_nothing(value, names[0], context):
        return value
    return unwrapped(held)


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
