"""Tensors that every rank holds whole: one process, DDP, and the weights of ZeRO 0 to 2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from dist_tiedsave.compat.modules import Wrapper, torch_wrappers
from dist_tiedsave.compat.tensors import plain_view
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.tensors import TensorSpec, whole
from dist_tiedsave.engines import wrappers
from dist_tiedsave.engines.base import Engine


class Plain(Engine):
    """It calls a value replicated only if that is ordinary dense memory, and anything else unrecognised.

    One tensor cannot show that other ranks hold different ones. `parallel` looks for that in the whole model.
    """

    @staticmethod
    def holds(value: object) -> bool:
        return True

    @staticmethod
    def describe(value: object) -> TensorSpec:
        value = wrappers.inner(value)
        if not isinstance(value, torch.Tensor):
            kind = type(value).__name__
            return refused(
                value, f"is a {kind}, and safetensors holds only tensors", "Encode it as one, or leave it out."
            )
        if nn.parameter.is_lazy(value):
            return refused(value, "is a lazy parameter with no values yet", "Run one forward pass first.")
        if value.layout != torch.strided or value.is_nested:
            return refused(value, "is sparse or nested, which safetensors cannot hold", "Make it dense first.")
        if value.is_quantized or wrappers.is_wrapper(value):
            kind = "quantized tensor" if value.is_quantized else type(value).__name__
            return refused(value, f"is a {kind}, whose values are not plain memory", "Dequantize it, or leave it out.")
        if value.is_meta and value.numel():
            return refused(value, "is on the meta device and has no values", "Load or initialise it first.")
        data = plain_view(value)
        if data.numel() and not data.untyped_storage().nbytes():
            return refused(
                value, "has had its memory freed by a sharding engine", "Pass the model that the engine wrapped."
            )
        return whole("", data)

    @staticmethod
    def wrappers() -> list[Wrapper]:
        return list(torch_wrappers())

    @contextmanager
    def filling(self, bare: nn.Module) -> Iterator[None]:
        yield
        for param in bare.parameters():
            wrappers.forget_cached_scale(param)


def refused(value: object, cause: str, remedy: str | None) -> TensorSpec:
    """Anything whose values cannot be had, with its dtype and shape if it has them."""
    placement = Unrecognised(cause, remedy)
    if isinstance(value, torch.Tensor) and not value.is_nested and not nn.parameter.is_lazy(value):
        return TensorSpec("", value.dtype, tuple(value.shape), placement=placement)
    return TensorSpec("", torch.uint8, (0,), placement=placement)
