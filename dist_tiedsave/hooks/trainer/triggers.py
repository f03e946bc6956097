"""Has Trainer save because of `every`, `signals` or its own enable_jit_checkpoint."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dist_tiedsave.compat.trainer import JIT_EVENTS, is_version_4, jit_callback
from dist_tiedsave.core.patches import patched
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.training.triggers.workers import shield_workers, unshield_workers


def carries_gradients(trainer: Any) -> bool:
    """At the end of an epoch. transformers 4 takes no step on a stream's last batches if they are too few for one."""
    return is_version_4() and not trainer.accelerator.sync_gradients


class Triggered:
    """Sees each event after the user's callbacks, and sets the flags that Trainer acts on.

    Stock's just-in-time checkpoint is taken by each rank for itself, also in the middle of a step. Here the ranks
    agree on it at the end of a step. As in stock, train() then returns.
    """

    def __init__(self, trainer: Any, saver: Saver) -> None:
        self._trainer, self._saver = trainer, saver
        self._jit = jit_callback(trainer)
        self._is_due = self._is_stopping = self._has_stopped = self._is_put_off = False

    @contextmanager
    def during_train(self, after_step: Callable[[], None]) -> Iterator[None]:
        handler, triggers = self._trainer.callback_handler, self._saver.triggers
        stock_step_end, stock_epoch_end, stock_save = handler.on_step_end, handler.on_epoch_end, handler.on_save
        stock_is_best = self._trainer._determine_best_metric

        def on_step_end(args: Any, state: Any, *more: Any, **options: Any) -> Any:
            after_step()
            control = stock_step_end(args, state, *more, **options)
            if self._is_put_off:
                control.should_save = self._is_due = True
                self._is_put_off = False
            # The end of the epoch follows at once. A resume would leave out its evaluation, so the save comes after.
            if not float(state.epoch).is_integer():
                self._save_if_due(control)
            return control

        def on_epoch_end(*args: Any, **options: Any) -> Any:
            control = stock_epoch_end(*args, **options)
            if self._has_stopped:
                control.should_save = control.should_evaluate = False  # the epoch has not ended, and is saved
            elif carries_gradients(self._trainer):
                self._put_off_save(control)
            else:
                self._save_if_due(control)
            return control

        def on_save(*args: Any, **options: Any) -> Any:
            control, self._is_due = stock_save(*args, **options), False
            # With save_strategy="best", nothing tells of a save before it comes.
            self._is_put_off = carries_gradients(self._trainer)
            self._saver.exit_if_signalled()
            if self._is_stopping:
                self._saver.wait()
                self._jit.jit_manager.is_checkpoint_requested = False
                control.should_training_stop = self._has_stopped = True
            return control

        def _determine_best_metric(*args: Any, **options: Any) -> bool:
            """With save_strategy="best", stock saves after an evaluation only if this is true."""
            return stock_is_best(*args, **options) or self._is_due

        with ExitStack() as stack:
            stack.enter_context(patched(self._trainer, _determine_best_metric=_determine_best_metric))
            stack.enter_context(patched(handler, on_step_end=on_step_end, on_epoch_end=on_epoch_end, on_save=on_save))
            if self._jit:
                stack.enter_context(patched(self._jit, **dict.fromkeys(JIT_EVENTS, _do_nothing)))
                shield_workers(self, [signal.SIGTERM])
                stack.callback(unshield_workers, self)
            triggers.listener.listen()
            stack.callback(triggers.stop)
            yield

    def _put_off_save(self, control: Any) -> None:
        """To the end of the next step, since a checkpoint has no gradients.

        One that may be the best model, or is the run's last, is also saved now. A resume refuses that one.
        """
        if control.should_save and not control.should_training_stop:
            self._is_put_off = True
            control.should_save = self._trainer.args.metric_for_best_model is not None

    def _save_if_due(self, control: Any) -> None:
        triggers = self._saver.triggers
        if self._jit:
            self._is_stopping = triggers.on_any_rank(self._jit.jit_manager.is_checkpoint_requested)
        if self._saver.due(is_accumulating=False) or self._is_stopping:
            control.should_save = self._is_due = True


def _do_nothing(*_: object, **__: object) -> None:
    pass
