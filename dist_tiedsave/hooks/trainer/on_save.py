"""Runs the callbacks' `on_save`, which expects the checkpoint's files to be there, and may rewrite them.

on_save of                          with background=True                     may rewrite the files
transformers' own integrations      runs later, once the save is committed   no
any other callback                  makes the save wait                      yes
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dist_tiedsave.compat.trainer import is_stock_code
from dist_tiedsave.core.patches import patched
from dist_tiedsave.training.save.saver import Saver


def unknown_readers(trainer: Any) -> list[str]:
    """The code, neither transformers' nor ours, that runs right after a checkpoint and may open it."""
    callbacks = trainer.callback_handler.callbacks
    names = [f"{type(callback).__name__}.on_save" for callback in callbacks if not is_stock_code(callback, "on_save")]
    return names + overrides_of(trainer, "_save_checkpoint", "_maybe_log_save_evaluate")


def overrides_of(trainer: Any, *methods: str) -> list[str]:
    """Those among the user's subclasses. The first class is the one that `register` has made."""
    defined = [(cls, name) for cls in type(trainer).__mro__[1:] for name in methods if name in vars(cls)]
    return [f"{cls.__name__}.{name}" for cls, name in defined if not is_stock_code(cls, name)]


class LateCallbacks:
    """The calls of `on_save` that wait for a background save. They run in the training thread."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []

    @contextmanager
    def collecting(self, callbacks: list[Any]) -> Iterator[None]:
        """Inside, each `on_save` is only noted, with a copy of the state, from which it takes the step."""

        def noting(on_save: Callable[..., object]) -> Callable[..., None]:
            def note(args: Any, state: Any, control: Any, **more: Any) -> None:
                state, control = copy.copy(state), copy.copy(control)
                self._calls.append(lambda: on_save(args, state, control, **more))

            return note

        with ExitStack() as stack:
            for callback in callbacks:
                stack.enter_context(patched(callback, on_save=noting(callback.on_save)))
            yield

    def run_if_committed(self, saver: Saver) -> None:
        """It raises no failure, because ranks would do that at different steps. The next save raises it on all."""
        if self._calls and saver.has_succeeded():
            self.run(saver)

    def run(self, saver: Saver) -> None:
        calls, self._calls = self._calls, []
        saver.wait()
        for call in calls:
            call()
