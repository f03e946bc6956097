"""One call of train(): what is patched while it runs, and what happens as training begins."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

from dist_tiedsave.compat.sentence_transformers import is_stock_method
from dist_tiedsave.core.patches import patched
from dist_tiedsave.hooks.trainer import by_default, checkpoints, data, end_of_training, resuming
from dist_tiedsave.hooks.trainer.hub import pickled_without_token
from dist_tiedsave.hooks.trainer.shared import Hooked
from dist_tiedsave.hooks.trainer.triggers import Triggered
from dist_tiedsave.storage.disk import as_path


def train(ours: Hooked, resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    trainer, shared, handler = ours.trainer, ours.shared, ours.trainer.callback_handler
    stock_begin, stock_on_save, stock_epoch_end = handler.on_train_begin, handler.on_save, handler.on_epoch_end
    trial = args[0] if args else kwargs.get("trial")

    # This is the first point, in every version of Trainer, at which the engine and the optimizer are there.
    def on_train_begin(*arguments: Any) -> Any:
        if shared.resuming:
            resuming.finish(ours, shared.resuming)
        else:
            ours.saver.begin_run(ours.run(weights_only=True))
            data.start_anew(ours)
        checkpoints.dry_run(ours, trial)
        return stock_begin(*arguments)

    def on_save(*arguments: Any, **options: Any) -> Any:
        with pickled_without_token(ours.args):
            return checkpoints.on_save(ours, stock_on_save, *arguments, **options)

    def on_epoch_end(*arguments: Any, **options: Any) -> Any:
        data.after_epoch(ours)
        return stock_epoch_end(*arguments, **options)

    def after_step() -> None:
        data.after_step(ours)
        shared.late_callbacks.run_if_committed(ours.saver)

    if shared.resumes_by_default:
        by_default.open_newest(ours, resume_from_checkpoint, trial)
    opened, shared.opened = shared.opened, None
    with ExitStack() as stack:
        stack.enter_context(patched(handler, on_train_begin=on_train_begin, on_save=on_save, on_epoch_end=on_epoch_end))
        stack.enter_context(patched(shared, in_train=True))
        stack.enter_context(Triggered(trainer, ours.saver).during_train(after_step))
        stack.callback(data.stop_following, ours)
        stack.callback(shared.late_callbacks.run_if_committed, ours.saver)  # as after a signal
        if resume_from_checkpoint or opened:
            is_named = resume_from_checkpoint and resume_from_checkpoint is not True
            path = as_path(resume_from_checkpoint) if is_named else None
            resume_from_checkpoint = resuming.open_and_check(ours, path, opened, stack).folder
        if is_stock_method(trainer, "_load_from_checkpoint"):
            # sentence-transformers' class comes before ours and calls no super(), so only the instance goes before it.
            load = functools.partial(resuming.load_sentence_model, ours)
            stack.enter_context(patched(trainer, _load_from_checkpoint=load))
        output = ours.stock.train(resume_from_checkpoint, *args, **kwargs)
    end_of_training.keep_only_best(ours, trial)
    return output
