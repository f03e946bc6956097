"""Trainer's resume_from_checkpoint and load_best_model_at_end."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.checkpoint.export import load_model
from dist_tiedsave.checkpoint.load import loading
from dist_tiedsave.compat.trainer import CUDA_RNG_KEY, rng_file, trainer_module
from dist_tiedsave.core.log import logger
from dist_tiedsave.hooks.device_rng import restore_own_generator
from dist_tiedsave.hooks.handle import patched
from dist_tiedsave.hooks.trainer.base import Resuming
from dist_tiedsave.hooks.trainer.checkpoints import CheckpointMixin
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.training.finding import find, find_weights
from dist_tiedsave.training.resume import check_native, loading_more, restore, seed_new_rank, warn_if_weights_only
from dist_tiedsave.transfer.team import team_of_one

_CALL = "resume_from_checkpoint"
_unpickle = functools.partial(torch.load, map_location="cpu", weights_only=True)


class TrainerMixin(CheckpointMixin):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        path = None if resume_from_checkpoint is True else as_path(resume_from_checkpoint)
        module = trainer_module()
        with tempfile.TemporaryDirectory() as scratch:
            resuming = self._tiedsave_open(path, Path(scratch))
            load = functools.partial(self._tiedsave_deepspeed_load, module.deepspeed_load_checkpoint)
            with patched(self._tiedsave, resuming=resuming), patched(module, deepspeed_load_checkpoint=load):
                return super().train(resuming.files, *args, **kwargs)

    def _tiedsave_open(self, path: Path | None, scratch: Path) -> Resuming:
        """Verifies a checkpoint, and finds a folder in which this rank has its small files."""
        series = self._tiedsave_series()
        with loading(_CALL, path or series.parent, self._tiedsave.saver.options.timeout) as team:
            found = find(team, path, series)
            if found.state is None:
                if team.rank == 0:
                    self._tiedsave_warn_of_lost_optimizer(found.path)
                return Resuming(found, str(found.path))
            check_native(found, self._tiedsave_run(weights_only=True), team.size)
            warn_if_weights_only(team, found)
            files = found.opened.local_files(team, scratch, lambda name: not found.is_read_by_pieces(name))
            return Resuming(found, str(files))

    def _tiedsave_warn_of_lost_optimizer(self, path: Path) -> None:
        """Stock looks only for its own engine's files, and is silent if there are none."""
        if self.is_deepspeed_enabled or any(path.glob("optimizer*")):
            return
        cause = "is in DeepSpeed's own files" if any(path.glob("global_step*")) else "is not there"
        logger.warning(
            "The optimizer state of %s %s, so this run cannot load it. The optimizer and the scheduler start anew, "
            "and so does the warm-up.",
            path,
            cause,
        )

    def _tiedsave_deepspeed_load(self, stock: Callable[..., None], engine: Any, path: str, **kwargs: Any) -> None:
        """Stock calls a function here and not a method, and so also for other Trainers and for the best model."""
        resuming = self._tiedsave.resuming
        is_resume = resuming is not None and engine is self.model_wrapped and path == resuming.files
        if not (is_resume and self._tiedsave_restores_weights()):
            with self._tiedsave_stock_reads():
                stock(engine, path, **kwargs)

    def _tiedsave_stock_reads(self) -> AbstractContextManager[None]:
        """A rank that is done waits at our next meeting, and must hear that this one is still reading."""
        return team_of_one(self._tiedsave.saver.options.timeout).foreign_reads()

    def _tiedsave_restores_weights(self) -> bool:
        resuming = self._tiedsave.resuming
        return resuming is not None and not resuming.found.stock_loads_weights

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        resuming = self._tiedsave.resuming
        if resuming and resuming.found.state and not self.args.auto_find_batch_size:
            # transformers 4 takes the saved size per device, which is another global batch on other ranks.
            batch_size = self.args.train_batch_size
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _tiedsave_begin(self, trial: Any) -> None:
        resuming = self._tiedsave.resuming
        if resuming and not resuming.is_restored and self._tiedsave_restores_weights():
            # A subclass has loaded the optimizer in its own way, and the weights would have been loaded with it.
            self._tiedsave_restore(resuming, weights_only=True)
        if resuming:
            with loading(_CALL, resuming.found.path, self._tiedsave.saver.options.timeout) as team:
                resuming.found.opened.confirm_unchanged(team)  # stock has read files of its own by now
        super()._tiedsave_begin(trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        resuming, path = self._tiedsave.resuming, as_path(resume_from_checkpoint)
        if resuming and resume_from_checkpoint == resuming.files:
            if self._tiedsave_restores_weights():
                return  # all of it is loaded at once, when the optimizer exists
            if resuming.found.state is None and self._tiedsave_load_stock_weights(path):
                return
        elif self._tiedsave_load_our_weights(path):
            return
        with self._tiedsave_stock_reads():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        resuming = self._tiedsave.resuming
        state = resuming.found.state if resuming and checkpoint else None
        if resuming is None or state is None:
            with self._tiedsave_stock_reads():
                super()._load_optimizer_and_scheduler(checkpoint)
            return
        if self._tiedsave_restores_weights() or state.per_rank:
            self._tiedsave_restore(resuming, weights_only=False)
        if state.stock_loads_optimizers and not resuming.found.weights_only:
            with (
                self._tiedsave_stock_reads(),
                loading_more("the optimizer's or the scheduler's own file", "the weights"),
            ):
                super()._load_optimizer_and_scheduler(checkpoint)

    def _tiedsave_restore(self, resuming: Resuming, *, weights_only: bool) -> None:
        saver, run = self._tiedsave.saver, self._tiedsave_run(weights_only=weights_only)
        with saver.exclusively(_CALL), loading(_CALL, resuming.found.path, saver.options.timeout) as team:
            restore(team, resuming.found, run, Path(resuming.files), _unpickle)
        resuming.is_restored = True

    def _load_scaler(self, checkpoint: str | None) -> None:
        # A checkpoint from fp16 has a scaler's file, and a run in bf16 or under DeepSpeed has no scaler to take it.
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        resuming, rank, ranks = self._tiedsave.resuming, self.args.process_index, self.args.world_size
        state = resuming.found.state if resuming else None
        if checkpoint is None or state is None or state.only_model:
            super()._load_rng_state(checkpoint)
        elif rank >= state.ranks:
            seed_new_rank(Path(checkpoint, rng_file(0, state.ranks)), rank)
        else:
            # The file has another name on one process than on several.
            saved = Path(checkpoint, rng_file(rank, state.ranks))
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, rng_file(rank, ranks)).symlink_to(saved)
                super()._load_rng_state(scratch)
            restore_own_generator(saved, CUDA_RNG_KEY, rank)

    def _load_best_model(self) -> None:
        path = as_path(self.state.best_model_checkpoint)
        if self._tiedsave_load_our_weights(path):
            return
        with patched(self._tiedsave, resuming=None):
            super()._load_best_model()

    def _tiedsave_load_our_weights(self, path: Path) -> bool:
        """Loads the weights of one of our checkpoints. Returns False if they are not ours."""
        with loading("Trainer's load", path, self._tiedsave.saver.options.timeout) as team:
            found = find_weights(team, path)
            if found:
                restore(team, found, self._tiedsave_run(weights_only=True), path, _unpickle)
        return found is not None

    def _tiedsave_load_stock_weights(self, path: Path) -> bool:
        """Stock would skip every weight that transformers holds under another name than its file does."""
        is_ours_to_load = is_transformers(self.model) and vars(self.model).get("hf_quantizer") is None
        if self.is_fsdp_enabled or not is_ours_to_load or not open_folder(path).has_set("model"):
            return False
        load_model(self.model, path, strict=False, timeout=self._tiedsave.saver.options.timeout)
        return True
