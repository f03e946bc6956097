"""Accelerate's CPU and disk offload, which leaves meta tensors in the modules and keeps their values by name."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping

import torch
from torch import nn

from dist_tiedsave.compat.offload import Store, stores
from dist_tiedsave.core.placement import REPLICATED
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.engines.base import HoldingEngine, Purpose


class Offload(HoldingEngine):
    def __init__(self, purpose: Purpose) -> None:
        self._to_fill = purpose is Purpose.FILL
        # Each store, with the prefix of the module whose hook has it.
        self._stores: list[tuple[str, Store]] = []

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> Mapping[int, TensorSpec]:
        self._stores += [(prefix, store) for store in stores(module)]
        return {}

    def find(self, value: torch.Tensor, prefix: str, attribute: str) -> TensorSpec | None:
        """The values of a tensor on the meta device, if they are offloaded.

        A hook may hold the tensors of all the modules below its own, so the nearest is asked first.
        """
        for owner, store in reversed(self._stores):
            if not prefix.startswith(owner):
                continue
            name = (prefix + attribute).removeprefix(owner)
            if found := _describe(value, store, name, to_fill=self._to_fill):
                return found
        return None


def _describe(value: torch.Tensor, store: Store, name: str, *, to_fill: bool) -> TensorSpec | None:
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
    return TensorSpec("", value.dtype, tuple(value.shape), pieces, REPLICATED, key=("offloaded", *identity))
