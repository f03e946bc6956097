"""Where Accelerate's CPU and disk offload keeps the values that it took from a module."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.base import Mark, check_mentions, loaded, need

_need = functools.partial(need, library="accelerate")
_HOOKS, _STORES = "accelerate.hooks", "accelerate.utils.offload"
_HOOK = Mark("_hf_hook", _HOOKS)


@dataclass(frozen=True)
class Store:
    """What is behind one hook's map of weights."""

    # Gives any value by its key, from memory if it is there.
    values: Any
    # Comes before a module's own names in the keys.
    prefix: str
    in_memory: dict[str, torch.Tensor]
    # What the index says of each key that is on disk.
    on_disk: dict[str, dict[str, Any]]
    folder: str | None

    def place_on_disk(self, key: str) -> tuple[str | None, str]:
        """The result is equal for two keys that read the same bytes."""
        entry = self.on_disk[key]
        return entry.get("safetensors_file"), entry.get("weight_name", key)


def check() -> None:
    _HOOK.check()
    check_mentions(_HOOKS, "SequentialHook", "AlignDevicesHook", "weights_map")
    check_mentions(_STORES, "PrefixedDataset", "OffloadedWeightsLoader", "safetensors_file", "weight_name")


def stores(module: nn.Module) -> list[Store]:
    """Returns one store for each hook on the module that offloads."""
    hook = _HOOK.own(module)
    return [] if hook is None else _stores_of(hook)


def _stores_of(hook: Any) -> list[Store]:
    if isinstance(hook, loaded(_HOOKS, "SequentialHook")):
        return [store for inner in _need(hook, "hooks") for store in _stores_of(inner)]
    if not isinstance(hook, loaded(_HOOKS, "AlignDevicesHook")) or not _need(hook, "offload"):
        return []
    values, prefix = _need(hook, "weights_map"), ""
    if not values:
        return []
    if isinstance(values, loaded(_STORES, "PrefixedDataset")):
        values, prefix = _need(values, "dataset"), _need(values, "prefix")
    if isinstance(values, loaded(_STORES, "OffloadedWeightsLoader")):
        return [
            Store(values, prefix, _need(values, "state_dict"), _need(values, "index"), _need(values, "save_folder"))
        ]
    return [Store(values, prefix, values, {}, None)]
