"""Names of tensors and of the files that hold them.

A *stem* names a set of safetensors files within a checkpoint: `model`, `optimizer/state`, or with a
variant `model.fp16`.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable

# The attributes under which DDP, DeepSpeed, FSDP1, activation checkpointing and torch.compile keep a module.
WRAPPER_ATTRIBUTES = frozenset({"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
# The stem of a diffusers model's weights.
DIFFUSION = "diffusion_pytorch_model"
# The stem of a PEFT adapter's weights, and the config beside them.
ADAPTER, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"


def natural(name: str) -> tuple[list[str], str]:
    """A sort key that puts layer 2 before layer 10."""
    return [word.zfill(12) if word.isdigit() else word for word in name.split(".")], name


def without_wrappers(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(word for word in path if word not in WRAPPER_ATTRIBUTES), last])


def model_names_for(keys: Iterable[str], model_names: Iterable[str]) -> dict[str, str]:
    """Maps each key of a state dict to the model's name for it, or to itself if the model has none.

    Only the model can tell a wrapper's `module.` from a layer that is really called so.
    """
    keys, names = list(keys), set(model_names)
    taken = set(keys)
    candidates: dict[str, list[str]] = {}
    for name in names:
        candidates.setdefault(without_wrappers(name), []).append(name)
    result = {}
    for key in keys:
        found = [] if key in names else candidates.get(without_wrappers(key), [])
        result[key] = found[0] if len(found) == 1 and found[0] not in taken else key
        taken.add(result[key])
    return result


def single_file(stem: str) -> str:
    return f"{stem}.safetensors"


def shard_files(stem: str, count: int) -> list[str]:
    if count == 1:
        return [single_file(stem)]
    return [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def index_file(stem: str) -> str:
    folder, base = posixpath.split(stem)
    base, dot, variant = base.partition(".")
    return posixpath.join(folder, f"{base}.safetensors.index{dot}{variant}.json")


def belongs_to(stem: str, file: str) -> bool:
    """Whether `file` is one that a save of `stem` could have written, at any shard size."""
    return file == index_file(stem) or bool(re.fullmatch(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors", file))


def stem_of_file(file: str) -> str | None:
    """The stem of a safetensors file, shard or index. None for any other file."""
    if found := re.fullmatch(r"(.+)\.safetensors\.index(\..+)?\.json", file):
        return found[1] + (found[2] or "")
    found = re.fullmatch(r"(.+?)(-\d+-of-\d+)?\.safetensors", file)
    return found[1] if found else None


def is_diffusion(stem: str) -> bool:
    """Whether it is diffusers' stem, with or without a variant. Its loader prefers an index to a single file."""
    return posixpath.basename(stem).partition(".")[0] == DIFFUSION


def numbered(name: str, index: int) -> str:
    """Tells several of a kind apart, as in `optimizer` and `optimizer_1`."""
    return f"{name}_{index}" if index else name
