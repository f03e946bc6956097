"""A PEFT adapter that exists only in an engine's shards, with no file of PEFT's beside it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from dist_tiedsave.compat.peft import INSIDE_PEFT_MODEL, adapter_of_matrix
from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.storage import disk

_VERLS_SETTINGS = "lora_train_meta.json"
# PEFT saves these along with an adapter that has changed them.
_EMBEDDING = re.compile(r"embed|head|wte|shared")


@dataclass(frozen=True)
class Adapter:
    # Under the names of PEFT's own file.
    checkpoint: Checkpoint
    # What `adapter_config.json` would hold, where the source tells.
    config: dict[str, Any] | None = None


def name_in_file(name: str) -> str:
    return re.sub(r"(\.modules_to_save)?\.default\b", "", name)


def adapter_in(source: WeightSource, checkpoint: Checkpoint) -> Adapter | None:
    """None unless it is the state dict of a PEFT model, in which nothing but one adapter has been trained."""
    names = list(checkpoint.tensors)
    is_fsdps = source.kind in ("dcp", "verl", "pieces") or source.path.name == "pytorch_model_fsdp.bin"
    if not (is_fsdps and names and all(name.startswith(INSIDE_PEFT_MODEL) for name in names)):
        return None
    if {adapter_of_matrix(name) for name in names} - {None, "default", "weight"}:
        return None
    config = None
    if source.kind == "verl" and disk.exists(source.root / _VERLS_SETTINGS):
        names = [name for name in names if ".default" in name]  # verl freezes all else
        config = _verls_config(source, names)
    elif any(".base_layer." in name and not _EMBEDDING.search(name) for name in names):
        return None  # it has the base too, and nothing tells whether that was trained
    tensors = {name_in_file(name): checkpoint.tensors[name].but(name=name_in_file(name)) for name in names}
    return Adapter(replace(checkpoint, tensors=tensors, partial=False), config)


def _verls_config(source: WeightSource, names: list[str]) -> dict[str, Any] | None:
    """None for LoRA on the fused parameters of experts, whose names do not tell which one each matrix adapts."""
    path = source.root / _VERLS_SETTINGS
    settings = disk.read_json(path)
    if not all(type(settings.get(key)) in (int, float) for key in ("r", "lora_alpha")):
        raise DamagedError(f"{path} has no numbers for r and lora_alpha.", remedy="Restore it.")

    def modules_with(word: str) -> list[str]:
        return sorted({name.removeprefix(INSIDE_PEFT_MODEL).partition(word)[0] for name in names if word in name})

    targets = modules_with(".lora_")
    if any(target.endswith((".experts", ".base_layer")) for target in targets):
        return None
    return {
        "peft_type": "LORA",
        "task_type": settings.get("task_type"),
        "r": settings["r"],
        "lora_alpha": settings["lora_alpha"],
        "target_modules": targets,
        "modules_to_save": modules_with(".modules_to_save.") or None,
        "inference_mode": True,
    }
