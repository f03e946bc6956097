"""Loads the adapters whose files hold them in another form than the live model does."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dist_tiedsave.core.stored import Stored
from dist_tiedsave.core.tensors import Conversion, Converted, TensorSpec, Values

# The dimension of each AdaLoRA matrix that has one entry per rank.
_RANK_DIMENSION = {"lora_A": 0, "lora_E": 0, "lora_B": 1}
PROMPT = "prompt_embeddings"
_INDICES, _WEIGHTS = "_topk_indices", "_topk_weights"


def restored(
    config: Any, adapter: str, stored: Mapping[str, Stored], live: Mapping[str, TensorSpec]
) -> dict[str, Converted]:
    """Sources at the live shapes, by live name. `stored` is by the name on disk, which lacks the adapter's."""
    if config.peft_type == "ADALORA":
        return _adalora(config, adapter, stored, live)
    if config.peft_type == "VBLORA":
        return _vblora(adapter, stored, live)
    if config.peft_type == "CARTRIDGE" and PROMPT in stored:
        return _cartridge(f"prompt_encoder.{adapter}.", stored[PROMPT], live)
    return {}


def _adalora(
    config: Any, adapter: str, stored: Mapping[str, Stored], live: Mapping[str, TensorSpec]
) -> dict[str, Converted]:
    """Pruned ranks come back as zeros. PEFT shrinks the parameters instead, which an optimizer would not survive.

    The order of the ranks does not matter to the product, so they go first, unless the live config has a pattern by
    which the next save will prune.
    """
    patterns = {name.removesuffix(f".{adapter}"): kept for name, kept in (config.rank_pattern or {}).items()}
    sources = {}
    for name, source in stored.items():
        layer, _, matrix = name.rpartition(".")
        target = live.get(f"{name}.{adapter}")
        if target is None or matrix not in _RANK_DIMENSION or len(source.shape) != 2:
            continue
        dimension = _RANK_DIMENSION[matrix]
        count, room = source.shape[dimension], target.shape[dimension]
        pattern = next((kept for key, kept in patterns.items() if f".{layer}.lora_E".endswith(f".{key}")), None)
        places = list(range(count)) if pattern is None else [place for place, kept in enumerate(pattern) if kept]
        if count < room and len(places) == count and source.shape[1 - dimension] == target.shape[1 - dimension]:
            run = functools.partial(_spread, target.name, target.shape, dimension, places)
            sources[target.name] = Converted(Conversion({"kept": source}, run), target.name, source.dtype, target.shape)
    return sources


def _spread(name: str, shape: tuple[int, ...], dimension: int, places: Sequence[int], values: Values) -> Values:
    index = torch.tensor(places, dtype=torch.long, device="cpu")
    return {name: values["kept"].new_zeros(shape).index_copy_(dimension, index, values["kept"])}


def _vblora(adapter: str, stored: Mapping[str, Stored], live: Mapping[str, TensorSpec]) -> dict[str, Converted]:
    sources = {}
    for name, indices in stored.items():
        if not name.endswith(_INDICES):
            continue
        stem = name.removesuffix(_INDICES)
        weights = stored.get(stem + _WEIGHTS)
        target = live.get(f"{stem}.{adapter}") or live.get(stem)
        if weights and target and indices.shape[:-1] == target.shape[:-1]:
            run = functools.partial(_logits, target.name, target.shape)
            conversion = Conversion({"indices": indices, "weights": weights}, run)
            sources[target.name] = Converted(conversion, target.name, weights.dtype, target.shape)
    return sources


def _logits(name: str, shape: tuple[int, ...], values: Values) -> Values:
    """Logits whose top k have the stored probabilities. The file omits the last of those, since they sum to one."""
    stored = values["weights"]
    probabilities = torch.cat([stored, 1 - stored.sum(-1, keepdim=True)], -1)
    return {name: stored.new_full(shape, -torch.inf).scatter_(-1, values["indices"].long(), probabilities.log())}


def _cartridge(encoder: str, prompt: Stored, live: Mapping[str, TensorSpec]) -> dict[str, Converted]:
    """The file has the frozen rows and then the trainable ones, as one matrix."""
    frozen, trainable = f"{encoder}frozen_embedding", f"{encoder}trainable_embedding"
    if frozen not in live:
        return {}
    rows, *rest = prompt.shape
    cut = min(live[frozen].shape[0], rows)

    def run(values: Values) -> Values:
        return {frozen: values[PROMPT][:cut], trainable: values[PROMPT][cut:]}

    conversion = Conversion({PROMPT: prompt}, run)
    shapes = {frozen: (cut, *rest), trainable: (rows - cut, *rest)}
    return {name: Converted(conversion, name, prompt.dtype, shape) for name, shape in shapes.items()}
