"""Tensors that a rank holds whole: one process, DDP, ZeRO 0 to 2, and Accelerate's CPU and disk offload."""

from __future__ import annotations

import tempfile

import torch
from torch import nn

from dist_tiedsave.compat.offload import Store
from dist_tiedsave.compat.tensors import plain_view
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec, whole
from dist_tiedsave.engines import wrappers


def refused(value: object, cause: str, remedy: str | None) -> TensorSpec:
    """Anything whose values cannot be had, with its dtype and shape if it has them."""
    placement = Unrecognised(cause, remedy)
    if isinstance(value, torch.Tensor) and not value.is_nested and not nn.parameter.is_lazy(value):
        return TensorSpec("", value.dtype, tuple(value.shape), placement=placement)
    return TensorSpec("", torch.uint8, (0,), placement=placement)


def describe(value: object) -> TensorSpec:
    value = wrappers.inner(value)
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        return refused(value, f"is a {kind}, and safetensors holds only tensors", "Encode it as one, or leave it out.")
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


def describe_offloaded(value: torch.Tensor, store: Store, name: str, *, to_fill: bool) -> TensorSpec | None:
    """A meta tensor whose values are in `store` under `name`. They are fetched when their turn comes."""
    key, in_memory = store.prefix + name, store.in_memory
    if key in in_memory:
        held = in_memory[key]
        if held.is_meta:
            return None
        identity: tuple[object, ...] = (held.data_ptr(), held.shape, held.stride())
    elif key in store.on_disk:
        identity = (id(store.values), *store.place_on_disk(key))
    else:
        return None

    def fetch() -> torch.Tensor:
        if to_fill and key not in in_memory:
            # The file behind it may be the user's original checkpoint, so new values get a file of their own.
            with tempfile.NamedTemporaryFile(dir=store.folder) as file:
                backed = torch.from_file(file.name, shared=True, size=value.numel(), dtype=value.dtype)
            in_memory[key] = backed.view(value.shape)
        data: torch.Tensor = store.values[key].detach()
        return data

    pieces = (Piece(Span(0, value.numel()), fetch),)
    return TensorSpec("", value.dtype, tuple(value.shape), pieces, key=("offloaded", *identity))
