"""What AdaLoRA keeps outside the state dict: each weight's importance, and the ranks that it has pruned.

A checkpoint has them as tensors named `adalora/<module>/<field>/<PEFT's key>`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.peft import rank_allocator
from dist_tiedsave.core.tensors import TensorSpec, whole
from dist_tiedsave.engines.model import DescribedModel

_PREFIX = "adalora/"
_SCORES, _PATTERN = ("exp_avg_ipt", "exp_avg_unc"), "rank_pattern"


def is_allocator_state(name: str) -> bool:
    return name.startswith(_PREFIX)


def allocators_in(model: nn.Module) -> list[Any]:
    return [allocator for module in nn.Module.modules(model) if (allocator := rank_allocator(module)) is not None]


def has_pruned_ranks(model: nn.Module) -> bool:
    return any(allocator.peft_config.rank_pattern for allocator in allocators_in(model))


def is_same_pattern(first: Mapping[str, Any], second: Mapping[str, Any] | None, adapter: str) -> bool:
    """PEFT takes the adapter's name off the keys when it saves."""
    plain = [{key.removesuffix(f".{adapter}"): kept for key, kept in (p or {}).items()} for p in (first, second)]
    return plain[0] == plain[1]


def allocator_state(model: DescribedModel) -> list[TensorSpec]:
    """Every rank has the same, since AdaLoRA scores whole weights by their whole gradients."""
    tensors = []
    for owner, module in model.modules.items():
        allocator = rank_allocator(module)
        if allocator is None or model.split:
            continue
        fields = {field: getattr(allocator, field) for field in _SCORES}
        pattern = allocator.peft_config.rank_pattern or {}
        fields[_PATTERN] = {key: torch.as_tensor(kept, device="cpu").view(-1, 1) for key, kept in pattern.items()}
        for field, values in fields.items():
            for key, value in values.items():
                if type(value) is torch.Tensor and value.ndim == 2:  # or else PEFT has scored an engine's shard
                    name = f"{_PREFIX}{owner}/{field}/{key}"
                    tensors.append(whole(name, value.detach().contiguous()).but(kind="buffer"))
    return tensors


def restore_allocators(model: DescribedModel, values: Mapping[str, torch.Tensor]) -> None:
    """`values` has what `allocator_state` gave, by name."""
    for owner, module in model.modules.items():
        allocator, prefix = rank_allocator(module), f"{_PREFIX}{owner}/"
        own = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
        if allocator is None or not own:
            continue
        allocator.reset_ipt()
        device, pattern = next(module.parameters()).device, {}
        for name, value in own.items():
            field, _, key = name.partition("/")
            if field == _PATTERN:
                pattern[key] = value.view(-1).tolist()
            elif field in _SCORES:
                getattr(allocator, field)[key] = value.to(device)
                # It is computed anew at each step, but PEFT starts the scores anew where it is absent.
                allocator.ipt[key] = torch.zeros_like(value, device=device)
        allocator.peft_config.rank_pattern = pattern or None
