"""Gives one Trainer our mixins."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from typing import Any

import transformers

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.hooks.trainer.base import Settings
from dist_tiedsave.hooks.trainer.resuming import TrainerMixin
from dist_tiedsave.training.saver import Saver

# The private methods that we replace or call, with their parameters after self.
_SEAMS = {
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_get_output_dir": ["trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
}


def take_over(trainer: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    _check_seams()
    handle, saver = Handle(trainer), Saver(options, native, in_background)
    handle.patch(trainer, "_tiedsave", Settings(handle, saver))
    handle.on_remove(saver.release)
    original = type(trainer)
    bases = (TrainerMixin,) if original is transformers.Trainer else (original, TrainerMixin)
    trainer.__class__ = type(original.__name__, bases, {"__module__": original.__module__})
    handle.on_remove(functools.partial(_restore_class, weakref.ref(trainer), original))
    take_over_save_pretrained(handle, trainer.model, options)
    watch_prepare(handle, trainer.accelerator, options)
    return handle


def _restore_class(reference: weakref.ref[Any], original: type) -> None:
    if (trainer := reference()) is not None:
        trainer.__class__ = original


def _check_seams() -> None:
    changed = [
        f"Trainer.{name}"
        for name, parameters in _SEAMS.items()
        if not hasattr(transformers.Trainer, name)
        or list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:] != parameters
    ]
    if not hasattr(sys.modules["transformers.trainer"], "deepspeed_load_checkpoint"):
        changed.append("deepspeed_load_checkpoint")
    if changed:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has changed {changed[0]}, which dist-tiedsave relies on. "
            "Upgrade dist-tiedsave, or install a version of transformers that it supports."
        )
