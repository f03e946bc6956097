"""Gives one Trainer our mixins."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import transformers

from dist_tiedsave.compat.trainer import check
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.hooks.trainer.base import Settings
from dist_tiedsave.hooks.trainer.resuming import TrainerMixin
from dist_tiedsave.training.saver import Saver


def take_over(trainer: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    check()
    saver = Saver(options, native, in_background)
    handle = Handle(trainer, saver)
    handle.patch(trainer, "_tiedsave", Settings(handle, saver))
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
