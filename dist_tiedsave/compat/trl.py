"""The private state of TRL's trainers.

They are known by their attributes and names, not by `isinstance`: other libraries ship copies of these classes, and
older releases of TRL have other classes under the same names.
"""

from __future__ import annotations

from typing import Any


def synced_reference(trainer: Any) -> Any:
    """The reference model that `sync_ref_model` moves towards the trained one, or None."""
    for callback in trainer.callback_handler.callbacks:
        if any(cls.__name__ == "SyncRefModelCallback" for cls in type(callback).__mro__):
            return callback.ref_model
    return None


def reuses_rollouts(trainer: Any) -> bool:
    """Whether it may train on one generation for several optimizer steps, as GRPO and RLOO do."""
    has_buffer = {"_buffered_inputs", "_step", "num_iterations"} <= vars(trainer).keys()
    return has_buffer and isinstance(getattr(trainer.args, "steps_per_generation", None), int)


def batches_done(trainer: Any) -> int:
    """Counts each batch of an accumulation. The trainer generates when this is a multiple of a generation's uses."""
    return int(trainer._step)


def rollouts_of(trainer: Any) -> Any:
    """This rank's batches of the last generation."""
    return trainer._buffered_inputs


def set_rollouts(trainer: Any, batches: list[Any], done: int) -> None:
    """With None in place of a list, TRL would work `done` out from the step, which is wrong after a short step."""
    trainer._buffered_inputs, trainer._step = batches, done
