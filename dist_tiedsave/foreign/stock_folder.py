"""Tells which stock code saved a checkpoint, and under which engine."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.hosts.deepspeed import DEEPSPEED
from dist_tiedsave.hosts.other_tools import DCP_SCRIPT, OTHER_TOOLS, VERL
from dist_tiedsave.storage import disk

# FSDP's are named after its types of state dict.
Kind = Literal["plain", "deepspeed", "FULL_STATE_DICT", "SHARDED_STATE_DICT", "per rank"]


@dataclass(frozen=True)
class Setup:
    """What decides, of a live run, whether its stock load takes a stock checkpoint."""

    front_end: FrontEnd
    kind: Kind
    # The rest count only under DeepSpeed.
    stage: int = 0
    ranks: int = 1
    precision: str = ""
    # It reads what ds_to_universal.py has made of the files.
    is_universal: bool = False
    degrees: tuple[int, int] = (1, 0)


def degrees_of(config: Mapping[str, Any]) -> tuple[int, int]:
    """Those of AutoTP and of AutoEP in a DeepSpeed config. AutoEP renames a model even on one rank."""
    experts = config.get("expert_parallel", {})
    tensor = config.get("tensor_parallel", {}).get("autotp_size") or 1
    return tensor, experts.get("autoep_size", 1) if experts.get("enabled") else 0


def precision_of(config: Mapping[str, Any]) -> str:
    """That of a DeepSpeed config."""
    for name, key in (("bf16", "bf16"), ("bf16", "bfloat16"), ("fp16", "fp16")):
        if config.get(key, {}).get("enabled") is True:
            return name
    return "fp32"


def front_end_of(path: Path) -> FrontEnd | None:
    """The front end whose stock save wrote a checkpoint. None if it is no finished checkpoint.

    DeepSpeed's and other tools' files come last, since an engine or a hook may write them into any checkpoint.
    """
    for front_end in hosts.FRONT_ENDS:
        if front_end is not DEEPSPEED and front_end.marker and disk.exists(path / front_end.marker):
            return front_end
    if any(disk.exists(path / name) for name in hosts.unread_files()) or disk.is_folder(path / "pytorch_model"):
        return None  # Trainer or Accelerate began this one, and never finished it
    if deepspeed_tag(path):
        return DEEPSPEED
    return next((tool for tool in OTHER_TOOLS if tool.marker and disk.glob(path, tool.marker)), None)


def why_not_another_tools(path: Path) -> str | None:
    """For a folder that is no checkpoint but is near one of another tool's. The words end a sentence about it."""
    if disk.glob(path, "*.distcp"):
        return f"lacks {DCP_SCRIPT.marker}: the save did not finish, or a copy left out that hidden file"
    patterns = f"*/{VERL.marker}", f"*/*/{VERL.marker}", f"{DCP_SCRIPT.prefix}*/{DCP_SCRIPT.marker}"
    inside = sorted({str(file.parent.relative_to(path)) for pattern in patterns for file in disk.glob(path, pattern)})
    return f"has checkpoints inside. Give one of them: {abbreviate(inside)}" if inside else None


def deepspeed_tag(path: Path) -> Path | None:
    """The folder of DeepSpeed's own files for the first model: `path` itself, or one inside it."""
    if not disk.glob(path, "*_states.pt") and not disk.glob(path, "*/*_states.pt"):
        return None
    return next((source.path for source in find_sources(path) if source.kind == "deepspeed"), None)


def kinds_in(path: Path) -> list[Kind]:
    """The newest first. There are several where runs under different engines have saved into one folder."""
    marks: dict[Kind, Path | None] = {
        "deepspeed": deepspeed_tag(path),
        "FULL_STATE_DICT": path / "pytorch_model_fsdp.bin",
        "SHARDED_STATE_DICT": path / "pytorch_model_fsdp_0",
        "per rank": next(iter(disk.glob(path, "pytorch_model_fsdp*_rank0.bin")), None),
    }
    if disk.exists(path / "optimizer.pt"):
        marks["plain"] = path / "optimizer.pt"
    elif not disk.exists(path / "pytorch_model_fsdp.bin"):
        marks["plain"] = path / "optimizer.bin"
    times = {kind: disk.status(mark).mtime_ns for kind, mark in marks.items() if mark and disk.exists(mark)}
    return sorted(times, key=times.__getitem__, reverse=True) or ["plain"]


def ranks_with_rng_files(path: Path, front_end: FrontEnd) -> int:
    rng = front_end.rng
    if rng is None:
        return 1
    return next(rank for rank in itertools.count(1) if not disk.exists(path / rng.name(rank, rank + 1)))
