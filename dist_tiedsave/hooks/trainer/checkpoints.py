"""Trainer's step checkpoints, and their rehearsal."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.trainer import jit_callback, rng_file
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN, TRAINER_STATE
from dist_tiedsave.hooks.device_rng import note_device
from dist_tiedsave.hooks.trainer.base import Checkpointing
from dist_tiedsave.hooks.trainer.exports import ExportMixin
from dist_tiedsave.pipeline.aftercare import Aftercare
from dist_tiedsave.pipeline.draft import Draft
from dist_tiedsave.pipeline.stock_weights import check_stock_weights
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.training.engine_saves import engines_writing
from dist_tiedsave.training.finding import warn_of_later_checkpoints
from dist_tiedsave.training.rungs import DescribedRun, Rung
from dist_tiedsave.training.saver import HostFiles

_CALL = "Trainer's checkpoint"
_STOCK_FILES = re.compile(
    r"optimizer\.(pt|bin)|optimizer_0|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|latest|zero_to_\w+\.py|global_step\d+"
    r"|pytorch_model_fsdp(_0|\.bin)"
)


class CheckpointMixin(ExportMixin):
    def _tiedsave_rehearse(self, trial: Any) -> None:
        if self.args.save_strategy == "no" and not self._tiedsave.saver.policy.has_triggers and not jit_callback(self):
            return
        saver, folder = self._tiedsave.saver, self._tiedsave_series(trial).parent
        with saver.exclusively(_CALL):
            self._tiedsave_foresee(saver.rehearse(f"the rehearsal of {_CALL}", folder, self._tiedsave_describe()))

    def _tiedsave_foresee(self, rung: Rung) -> None:
        """Raises now what the stock save would raise at the first checkpoint, where that can be told."""
        described = rung.described
        if rung.stock_weights is None or described.run.engine != PLAIN or self._tiedsave_saves_in_own_way():
            return
        values = {name: value for model in described.models for name, value in model.bare.state_dict().items()}
        if "peft_config" in dir(self.model):
            return  # stock writes only the adapter
        for name, value in values.items():
            if value is not None and (not isinstance(value, torch.Tensor) or value.is_sparse):
                raise UnsupportedError(
                    f"The first checkpoint would fail, with or without dist_tiedsave: {name} is not a dense tensor, "
                    'and safetensors holds only those. Encode it as one, or set save_strategy="no".'
                )

    def _tiedsave_describe(self) -> DescribedRun:
        return self._tiedsave.saver.describe(self._tiedsave_run(weights_only=self.args.save_only_model))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        saver, series = self._tiedsave.saver, self._tiedsave_series(trial)
        path, limit = series.path(self.state.global_step), max(self.args.save_total_limit or 0, 0)
        with saver.exclusively(_CALL), saver.begin(_CALL, path, self._tiedsave_describe()) as (draft, rung):
            if draft.team.rank == 0:
                warn_of_later_checkpoints(series, self.state.global_step)
            host = self._tiedsave_host_files(model, trial, draft, rung)
            best = self.state.best_model_checkpoint
            aftercare = Aftercare(self._tiedsave_leads_node(), series, limit, [as_path(best)] if best else [])
            saver.finish(draft, rung, host, aftercare)
        if self.args.push_to_hub and disk.in_bucket(path):
            if self.args.hub_strategy != "end":
                warn_once("Checkpoints in a bucket are not pushed to the hub. save_model and push_to_hub still push.")
        elif self.args.push_to_hub:
            self._tiedsave.saver.wait()
            self._push_from_checkpoint(str(path))

    def _tiedsave_host_files(self, model: Any, trial: Any, draft: Draft, rung: Rung) -> HostFiles:
        """Lets the stock method write its small files, into a run folder that holds only the draft."""
        team, checkpointing = draft.team, Checkpointing(draft, rung)
        best = self.state.best_model_checkpoint
        with (
            draft.foreign_writes() as folder,
            patched(self._tiedsave, checkpointing=checkpointing),
            patched(self, _get_output_dir=lambda trial: str(folder.parent), _push_from_checkpoint=lambda folder: None),
        ):
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self.state.best_model_checkpoint = best
        if rung.stock_weights:
            check_stock_weights(draft, {"model": next(iter(rung.described.models), None)}, rung.stock_weights)

        # Stock looked for the best checkpoint beside the draft.
        step, series = self.state.best_global_step, self._tiedsave_series(trial)
        if step and team.lead(lambda: step == self.state.global_step or disk.exists(series.path(step))):
            self.state.best_model_checkpoint = self._tiedsave_as_stock_names(series.path(step), trial)
        weights_folder = team.decide(checkpointing.folder, lambda folders: folders[0])
        if team.rank == 0:
            self.state.save_to_json(str(folder / TRAINER_STATE))
        following = self._tiedsave.following
        return HostFiles(
            [weights_folder],
            stock_names=_STOCK_FILES,
            only_model=bool(self.args.save_only_model),
            global_step=self.state.global_step,
            pacing=following.course.record_at(self.state.global_step) if following else None,
        )

    def _tiedsave_as_stock_names(self, path: Path, trial: Any) -> str:
        """Under output_dir as the user wrote it, which may be relative."""
        return str(path if disk.in_bucket(path) else Path(self._get_output_dir(trial=trial), path.name))

    def _tiedsave_keep_only_best(self, trial: Any) -> None:
        """Stock does this at the end of training, but finds no checkpoints in a bucket."""
        series, best = self._tiedsave_series(trial), self.state.best_model_checkpoint
        if disk.in_bucket(series.parent) and best and self.args.save_total_limit == 1:
            with self._tiedsave.saver.loading("the end of training", series.parent) as team:
                team.lead(lambda: series.prune(as_path(best), 1, (), team.tick))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpointing = self._tiedsave.checkpointing
        if checkpointing is None:
            super()._save_optimizer_and_scheduler(output_dir)
        elif checkpointing.rung.stock_saves_optimizers:
            with engines_writing([self.model_wrapped], checkpointing.rung.described.run.engine):
                super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        note_device(Path(output_dir, rng_file(self.args.process_index, self.args.world_size)))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._tiedsave.saver.wait()  # stock deletes checkpoints here
        return super()._finalize_training(*args, **kwargs)

    def _sorted_checkpoints(self, *args: Any, **kwargs: Any) -> Any:
        if self._tiedsave.checkpointing is None:
            self._tiedsave.saver.wait()  # the same, in transformers 4
        return super()._sorted_checkpoints(*args, **kwargs)
