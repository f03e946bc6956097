"""Tells whether a stock Trainer's checkpoint has the optimizer state that Trainer looks for."""

from __future__ import annotations

from pathlib import Path

from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.storage import disk

_DEEPSPEEDS_FOLDER = "global_step*"


def why_stock_loads_no_optimizer(path: Path) -> str | None:
    """Without DeepSpeed, in words that follow the checkpoint's path. None if it does load one."""
    if not disk.glob(path, "*optimizer*"):
        is_deepspeeds = bool(disk.glob(path, _DEEPSPEEDS_FOLDER))
        return "has its optimizer state in DeepSpeed's own files" if is_deepspeeds else "has no optimizer state"
    if not disk.exists(path / TRAINER.scheduler_file(0)):
        return f"lacks {TRAINER.scheduler_file(0)}, without which Trainer loads no optimizer state"
    return None


def why_no_optimizer_as_saved(path: Path, front_end: FrontEnd) -> str | None:
    """The same, for a run that is set up as the one that saved the checkpoint."""
    if front_end is not TRAINER or disk.glob(path, _DEEPSPEEDS_FOLDER):
        return None
    return why_stock_loads_no_optimizer(path)
