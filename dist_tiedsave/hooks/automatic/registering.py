"""Registers each Trainer, and each Accelerator or DeepSpeed engine that is not inside one of those."""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.hooks.automatic.constructors import after_each_construction, is_built_by
from dist_tiedsave.hooks.automatic.settings import Settings

# These act through a training loop, and only a Trainer's is known without a line in the script.
_FOR_A_LOOP = ("resume", "every", "signals")
_NOT_FOR_ENGINES = ("folder", "keep_state", "keep_every", "fresh", "strict")
_CLASSES = {
    "transformers.trainer": "Trainer",
    "accelerate.accelerator": "Accelerator",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
}


def watch(module: ModuleType) -> None:
    """Once torch or one of the modules in `_CLASSES` has been imported."""
    if process := _this_process():
        process.watch(module)


@functools.cache
def _this_process() -> _Process | None:
    settings = Settings.of_this_process()
    return _Process(settings) if settings else None


class _Process:
    """A script may make an Accelerator before its Trainer, or call `register` itself after `prepare`.

    So an option that cannot act stops the run only at its first optimizer step.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._options = settings, settings.options
        self._classes: dict[str, type] = {}
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Why the options do not act on what has been built so far.
        self._faults: list[str] = []
        self._is_settled = False

    def watch(self, module: Any) -> None:
        if module.__name__ == "torch":
            if self._options:
                from torch.optim.optimizer import register_optimizer_step_pre_hook

                register_optimizer_step_pre_hook(self._before_step)
            return
        name = _CLASSES[module.__name__]
        cls = self._classes[name] = getattr(module, name)
        if name == "Trainer":
            from dist_tiedsave.compat.trainer import allow_checkpoints_of_split_models

            allow_checkpoints_of_split_models(cls)
            self._register_copies(cls)
        after_each_construction(cls, functools.partial(self._register, name))

    def _register_copies(self, trainer_class: Any) -> None:
        """A copy or a pickle of a Trainer opens as the stock object, and runs no constructor."""
        stock = trainer_class.train

        @functools.wraps(stock)
        def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from dist_tiedsave.hooks.trainer.subclass import TrainerWithHooks

            if trainer in self._trainers or isinstance(trainer, TrainerWithHooks):
                return stock(trainer, *args, **kwargs)
            self._register("Trainer", trainer)
            return TrainerWithHooks.train(trainer, *args, **kwargs)

        trainer_class.train = train

    def _register(self, kind: str, target: Any) -> None:
        from dist_tiedsave.hooks.from_config import register_with
        from dist_tiedsave.hooks.handle import ATTRIBUTE

        owners = tuple(cls for name, cls in self._classes.items() if name != "DeepSpeedEngine")
        if kind != "Trainer" and is_built_by(owners, target):
            return
        self._settings.sign_in()
        if kind == "Trainer":
            self._trainers.add(target)
        if ATTRIBUTE in vars(target):  # by a plugin, or by a subclass's constructor
            self._give_way()
            return
        left_out = {"Trainer": (), "Accelerator": _FOR_A_LOOP}.get(kind, _FOR_A_LOOP + _NOT_FOR_ENGINES)
        options = {name: value for name, value in self._options.items() if name not in left_out}
        if kind == "DeepSpeedEngine" and (flags := self._flags(_NOT_FOR_ENGINES)):
            self._faults.append(f"{flags} cannot act on a DeepSpeed engine, whose script names each checkpoint")
        try:
            handle = register_with(target, options)
        except UsageError as error:
            if kind == "Trainer":
                raise
            self._faults.append(f"the options cannot act on this {kind}. {str(error).rstrip('.')}")
            handle = register_with(target, {})
        handle.on_remove(self._give_way)

    def _give_way(self) -> None:
        self._is_settled = True
        if flags := self._flags(tuple(self._options)):
            warn_once(f"The program calls register itself, so its own options hold, and not {flags}.")

    def _before_step(self, *_: object) -> None:
        if self._is_settled:
            return
        if any(trainer.is_in_train for trainer in self._trainers):
            self._is_settled = True
            return
        if flags := self._flags(_FOR_A_LOOP):
            raise UsageError(
                f"dist-tiedsave run: {flags} can act only in a Trainer's train(), and {sys.argv[0]} trains with a loop "
                "of its own. Give that loop the calls resume() and due() of register or a Checkpointer, or leave out "
                f"{flags}."
            )
        if self._faults:
            raise UsageError(f"dist-tiedsave run: {self._faults[0]}. Leave that out, or use a Checkpointer.")
        self._is_settled = True

    def _flags(self, names: tuple[str, ...]) -> str:
        """Those that were given, as the user wrote them."""
        given = ["no-strict" if name == "strict" else name for name in names if name in self._options]
        return " and ".join(f"--{name.replace('_', '-')}" for name in given)
