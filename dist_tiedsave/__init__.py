"""Exact, crash-safe, portable checkpoints for Accelerate, DeepSpeed, FSDP and transformers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dist_tiedsave import old_pickles  # noqa: F401
from dist_tiedsave.core.errors import (
    DamagedError,
    MismatchError,
    RankError,
    TiedSaveError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from dist_tiedsave.api import load_file, load_model, save_file, save_model
    from dist_tiedsave.hooks.accelerate.bare import load_hook, save_hook
    from dist_tiedsave.hooks.handle import Handle
    from dist_tiedsave.hooks.register import register
    from dist_tiedsave.pipeline.save.contents import Report
    from dist_tiedsave.training.checkpointer import Checkpointer
    from dist_tiedsave.training.resume.position import Position

__version__ = "0.2.0"

__all__ = [
    "Checkpointer",
    "DamagedError",
    "Handle",
    "MismatchError",
    "Position",
    "RankError",
    "Report",
    "TiedSaveError",
    "UnsupportedError",
    "UsageError",
    "load_file",
    "load_hook",
    "load_model",
    "register",
    "save_file",
    "save_hook",
    "save_model",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Checkpointer": "training.checkpointer",
    "Handle": "hooks.handle",
    "Position": "training.resume.position",
    "Report": "pipeline.save.contents",
    "load_file": "api",
    "load_hook": "hooks.accelerate.bare",
    "load_model": "api",
    "register": "hooks.register",
    "save_file": "api",
    "save_hook": "hooks.accelerate.bare",
    "save_model": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
