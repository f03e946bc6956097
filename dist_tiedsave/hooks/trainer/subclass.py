"""The methods of Trainer that we override. Each only hands its call to a plain function."""

from __future__ import annotations

from typing import Any

from transformers import Trainer

from dist_tiedsave.hooks.trainer import checkpoints, data, end_of_training, exports, figures, resuming, train
from dist_tiedsave.hooks.trainer.shared import Hooked


def hooked(trainer: Any) -> Hooked:
    return Hooked(trainer, TrainerWithHooks)


class TrainerWithHooks(Trainer):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        return train.train(hooked(self), resume_from_checkpoint, *args, **kwargs)

    def _get_output_dir(self, trial: Any) -> Any:
        return hooked(self).output_dir(trial)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        figures.log(hooked(self), logs, *args, **kwargs)

    # Saving.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        exports.save_model(hooked(self), output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        exports.save(hooked(self), output_dir, state_dict)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        checkpoints.save_checkpoint(hooked(self), model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save_optimizer_and_scheduler(hooked(self), output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        checkpoints.save_rng_state(hooked(self), output_dir)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        return end_of_training.finalize_training(hooked(self), *args, **kwargs)

    def _sorted_checkpoints(self, *args: Any, **kwargs: Any) -> Any:
        return end_of_training.sorted_checkpoints(hooked(self), *args, **kwargs)

    # Resuming.

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        return resuming.inner_training_loop(hooked(self), batch_size, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        resuming.load_from_checkpoint(hooked(self), resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        resuming.load_optimizer_and_scheduler(hooked(self), checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        # A checkpoint from fp16 has a scaler's file, and a run in bf16 or under DeepSpeed has no scaler to take it.
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        resuming.load_rng_state(hooked(self), checkpoint)
        resuming.evaluate_if_missed(hooked(self))

    def _load_best_model(self) -> None:
        resuming.load_best_model(hooked(self))

    # The place in the data.

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **options: Any) -> Any:
        values = data.set_initial_training_values(hooked(self), args, dataloader, *more, **options)
        resuming.load_postponed(hooked(self))
        return values

    def _load_callback_state(self) -> None:
        data.load_callback_state(hooked(self))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        return data.run_epoch(hooked(self), *args, **kwargs)
