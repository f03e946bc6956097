"""The private methods of transformers' Trainer that we override or call."""

from __future__ import annotations

import functools
import inspect
import sys
from contextlib import nullcontext
from typing import Any, NoReturn

from dist_tiedsave.compat.base import VersionError, check_mentions, loaded, need
from dist_tiedsave.core.patches import patched

# The events at which the callback of enable_jit_checkpoint saves.
JIT_EVENTS = ("on_pre_optimizer_step", "on_step_begin", "on_step_end", "on_epoch_end")

# Each with its parameters after self.
_METHODS = {
    "_inner_training_loop": ["batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"],
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_get_output_dir": ["trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
    "_load_callback_state": [],
}


def trainer_module() -> Any:
    """Trainer calls `deepspeed_load_checkpoint` and `skip_first_batches` through this module's globals."""
    return sys.modules["transformers.trainer"]


def is_trainer(value: object) -> bool:
    """Imports nothing: where Trainer's module has not been imported, there is no Trainer."""
    return "transformers.trainer" in sys.modules and isinstance(value, trainer_module().Trainer)


def check() -> None:
    trainer = trainer_module().Trainer
    need(trainer_module(), "deepspeed_load_checkpoint", library="transformers")
    need(trainer_module(), "load_fsdp_optimizer", library="transformers")
    need(trainer_module(), "skip_first_batches", library="transformers")
    check_mentions("transformers.trainer", "set_initial_training_values", "init_training_references")
    need(trainer, "_determine_best_metric", library="transformers")
    need(trainer, "_evaluate", library="transformers")
    if not is_version_4():
        epochs = inspect.signature(need(trainer, "_run_epoch", library="transformers")).parameters
        if not {"epoch", "steps_in_epoch", "num_update_steps_per_epoch"} <= epochs.keys():
            _refuse_changed("_run_epoch")
    # One of these runs before stock deletes checkpoints at the end of training. The first went in transformers 5.
    if not hasattr(trainer, "_sorted_checkpoints"):
        need(trainer, "_finalize_training", library="transformers")
        need(trainer_module(), "sort_checkpoints", library="transformers")
    for name, parameters in _METHODS.items():
        if list(inspect.signature(need(trainer, name, library="transformers")).parameters)[1:] != parameters:
            _refuse_changed(name)


def _refuse_changed(method: str) -> NoReturn:
    raise VersionError(
        f"transformers {sys.modules['transformers'].__version__} has changed Trainer.{method}, which dist-tiedsave "
        "relies on. Upgrade dist-tiedsave, or install a version of transformers that it supports."
    )


class TrainingValues:
    """What Trainer.set_initial_training_values returns."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.epochs: int = values[0]
        self.steps_per_epoch: int = values[1]
        self._others = list(values[2:-1])
        # Trainer builds the scheduler for this many steps.
        self.steps: int = values[-1]

    def rescale(self, schedule_length: int, last_step: int, *, has_length: bool) -> None:
        """Where the data has no length, Trainer makes one epoch of the whole run."""
        self.steps = schedule_length
        if has_length:
            return
        if not is_version_4():  # the last of the others is the number of batches in an epoch
            self._others[-1] = self._others[-1] // self.steps_per_epoch * max(last_step, 1)
        self.steps_per_epoch = max(last_step, 1)

    def as_stock(self) -> tuple[Any, ...]:
        return self.epochs, self.steps_per_epoch, *self._others, self.steps


def allow_checkpoints_of_split_models(trainer_class: Any) -> None:
    """The constructor refuses a model that `DistributedConfig` has split, unless it is to save no optimizer state."""
    stock = trainer_class.__init__

    @functools.wraps(stock)
    def init(self: Any, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        is_split = getattr(model, "is_distributed_loading_by_transformers", False)
        with patched(args, save_only_model=True) if is_split and args is not None else nullcontext():
            stock(self, model, args, *more, **options)

    trainer_class.__init__ = init


def batch_size_of(trainer: Any) -> int:
    """In one process. auto_find_batch_size and transformers 4's resume change it, and leave the arguments."""
    return int(need(trainer, "_train_batch_size", library="transformers"))


def jit_callback(trainer: Any) -> Any:
    """The callback of enable_jit_checkpoint, if that is on. Its `jit_manager` has `is_checkpoint_requested`."""
    if is_version_4() or not need(trainer.args, "enable_jit_checkpoint", library="transformers"):
        return None
    kinds = loaded("transformers.trainer_jit_checkpoint", "JITCheckpointCallback")
    callback = next((callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kinds)), None)
    if callback is None or need(callback, "jit_manager", library="transformers") is None:
        return None
    need(callback.jit_manager, "is_checkpoint_requested", library="transformers")
    return callback


def is_stock_code(owner: object, method: str) -> bool:
    """Whether transformers or TRL's stable trainers define what `owner` does for `method`, or nobody does."""
    module = getattr(getattr(owner, method, None), "__module__", "transformers.")
    return module.startswith(("transformers.", "trl.trainer.", "dist_tiedsave."))


def will_push(trainer: Any) -> bool:
    """Whether `_push_from_checkpoint` would copy the weights to output_dir now, and upload that."""
    running = getattr(trainer, "push_in_progress", None)
    is_busy = running is not None and not running.is_done() and not trainer.args.hub_always_push
    return bool(trainer.is_world_process_zero() and trainer.args.hub_strategy != "end" and not is_busy)


def uses_safetensors(arguments: Any) -> bool:
    """transformers 5 writes nothing else, and has no such argument."""
    return bool(need(arguments, "save_safetensors", library="transformers")) if is_version_4() else True


def is_version_4() -> bool:
    return bool(sys.modules["transformers"].__version__.startswith("4."))
