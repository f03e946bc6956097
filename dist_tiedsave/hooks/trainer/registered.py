"""Gives one Trainer our subclass."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from dist_tiedsave.compat.trainer import check
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.hooks.trainer.hub import SAVING_METHODS, without_token
from dist_tiedsave.hooks.trainer.resuming import open_for_next_train
from dist_tiedsave.hooks.trainer.shared import Shared
from dist_tiedsave.hooks.trainer.subclass import TrainerWithHooks, hooked
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.save.saver import Saver


def take_over(trainer: Any, saver: Saver, folder: Path | None) -> Handle:
    check()
    handle, options, loop = Handle(trainer, saver), saver.options, _Loop(trainer)
    handle.patch(trainer, "_tiedsave", Shared(handle, saver, folder, loop))
    handle.serve(loop)
    original = type(trainer)
    bases = (TrainerWithHooks,) if original is transformers.Trainer else (original, TrainerWithHooks)
    cls = trainer.__class__ = type(original.__name__, bases, {"__module__": original.__module__})
    for name in SAVING_METHODS:
        setattr(cls, name, without_token(getattr(cls, name)))
    handle.on_remove(functools.partial(_restore_class, weakref.ref(trainer), original))
    take_over_save_pretrained(handle, trainer.model, options)
    watch_prepare(handle, trainer.accelerator, options)
    saver.triggers.listener.listen()
    return handle


@dataclass(eq=False)
class _Loop:
    trainer: Any

    def resume(self, path: Path | None) -> Position:
        return open_for_next_train(hooked(self.trainer), path)

    def due(self) -> bool:
        """train() asks this itself at each step."""
        return hooked(self.trainer).saver.due(is_accumulating=not self.trainer.accelerator.sync_gradients)


def _restore_class(reference: weakref.ref[Any], original: type) -> None:
    if (trainer := reference()) is not None:
        trainer.__class__ = original
