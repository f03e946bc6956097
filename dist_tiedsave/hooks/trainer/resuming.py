"""Trainer's resume_from_checkpoint and load_best_model_at_end."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from dist_tiedsave.api import load_model
from dist_tiedsave.compat.fsdp_optimizer_files import whole_optimizer_loads
from dist_tiedsave.compat.numpy import arrays_of_either_release
from dist_tiedsave.compat.trainer import CUDA_RNG_KEY, rng_file, trainer_module
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN, TRAINER_STATE
from dist_tiedsave.hooks.device_rng import restore_own_generator
from dist_tiedsave.hooks.native import engine_name
from dist_tiedsave.hooks.stock_load import setup_of
from dist_tiedsave.hooks.trainer.base import Resuming
from dist_tiedsave.hooks.trainer.data import DataMixin
from dist_tiedsave.hooks.trainer.hub import without_token
from dist_tiedsave.hooks.trainer.triggers import Triggered
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock, real_folder
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.storage.records import read_trainer_progress
from dist_tiedsave.training.data.saved_places import check_rank_file
from dist_tiedsave.training.resume.fresh import AsBuilt
from dist_tiedsave.training.resume.from_stock import StockLoad, as_portable
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.resume.restore import (
    check_files_read_later,
    check_native,
    loading_more,
    restore,
    saved_progress,
    warn_if_weights_only,
)
from dist_tiedsave.training.resume.search import Resumable, find, find_if_any, find_weights
from dist_tiedsave.training.state.rng import seed_new_rank
from dist_tiedsave.transfer.team import Team, team_of_one

_CALL = "resume_from_checkpoint"
_unpickle = functools.partial(torch.load, map_location="cpu", weights_only=True)


class TrainerMixin(DataMixin):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock_begin, trial = self.callback_handler.on_train_begin, args[0] if args else kwargs.get("trial")

        # This is the first point, in every version of Trainer, at which the engine and the optimizer are there.
        def on_train_begin(*arguments: Any) -> Any:
            self._tiedsave_end_resume()
            resumed = settings.resuming.found if settings.resuming else None
            settings.saver.begin_run(self._tiedsave_run(weights_only=True), resumed)
            self._tiedsave_dry_run(trial)
            self._tiedsave_go_to_place()
            return stock_begin(*arguments)

        def after_step() -> None:
            self._tiedsave_after_step()
            settings.late_callbacks.run_if_committed(settings.saver)

        settings, handler = self._tiedsave, self.callback_handler
        on_save = functools.partial(without_token(type(self)._tiedsave_on_save), self, handler.on_save)
        found, settings.found = settings.found, None
        with ExitStack() as stack:
            stack.enter_context(patched(handler, on_train_begin=on_train_begin, on_save=on_save))
            stack.enter_context(patched(settings, in_train=True))
            stack.enter_context(Triggered(self, settings.saver).during_train(after_step))
            stack.callback(self._tiedsave_stop_following)
            stack.callback(settings.late_callbacks.run_if_committed, settings.saver)  # as after a signal
            if resume_from_checkpoint or found:
                is_named = resume_from_checkpoint and resume_from_checkpoint is not True
                path = as_path(resume_from_checkpoint) if is_named else None
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                resuming = self._tiedsave_open(path, found, scratch)
                stack.enter_context(patched(settings, resuming=resuming))
                stack.enter_context(resuming.patch)
                self._tiedsave_stand_in_for_deepspeed(resuming)
                resume_from_checkpoint = resuming.files
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._tiedsave_keep_only_best(trial)
        return output

    def _tiedsave_find(self, path: Path | None) -> Position:
        """The handle's resume(). Nothing can be loaded until train() has made the engine and the optimizer."""
        series, saver = self._tiedsave_series(), self._tiedsave.saver
        with saver.exclusively("resume"), saver.loading("resume", path or series.parent) as team:
            self._tiedsave.found = find_if_any(team, path, series, "trainer")
            if self._tiedsave.found is None:
                return Position()
            found = self._tiedsave.found = self._tiedsave_as_portable(team, self._tiedsave.found)
            return team.lead(lambda: self._tiedsave_position(found))

    def _tiedsave_as_portable(self, team: Team, found: Resumable) -> Resumable:
        setup = setup_of(self.accelerator, "trainer")
        return as_portable(team, found, StockLoad(setup, settles_for_weights=setup.kind == "plain"))

    def _tiedsave_position(self, found: Resumable) -> Position:
        if found.state is None:
            step, epochs = read_trainer_progress(found.path)
            return Position(step, int(epochs), path=found.path)
        step, data = saved_progress(found, found.path)[0], found.state.training_data
        if data is None or "data" in self._tiedsave.saver.policy.fresh:
            return Position(step, path=found.path)
        return Position(step, data.epoch + 1 if data.is_at_end else data.epoch, data.samples, found.path)

    def _tiedsave_open(self, path: Path | None, found: Resumable | None, scratch: Path) -> Resuming:
        """Verifies a checkpoint unless it is `found`, and finds a folder in which this rank has its small files."""
        series = self._tiedsave_series()
        with self._tiedsave.saver.loading(_CALL, path or series.parent) as team:
            if found is None or path not in (None, found.path):
                found = self._tiedsave_as_portable(team, find(team, path, series))
            if found.state is None:
                if team.rank == 0:
                    self._tiedsave_warn_of_lost_optimizer(found.path)
                files = real_folder(team, found.path, scratch)
                return Resuming(found, str(files))
            check_native(found, self._tiedsave_run(weights_only=True), team.size)
            warn_if_weights_only(team, found)
            files = found.local_files(team, scratch)
            self._tiedsave_check_small_files(team, found, files)
            if found.state.saved_through != "trainer":
                files = self._tiedsave_with_trainer_state(found, files, scratch / "view")
            return Resuming(found, str(files))

    def _tiedsave_check_small_files(self, team: Team, found: Resumable, files: Path) -> None:
        """Now, since stock may load the weights next, and each rank reads these alone later on. Collective."""
        assert found.state
        run = self._tiedsave_run(weights_only=True)
        check_files_read_later(found, run, files)
        if not run.fresh & {"data", "train"}:
            check_rank_file(found.state, files, self.train_dataset)
        team.barrier()

    def _tiedsave_with_trainer_state(self, found: Resumable, files: Path, view: Path) -> Path:
        """Another front end's checkpoint as Trainer needs it: with a state of its own, which tells it the step."""
        disk.make_folder(view)
        for name in disk.names_in(files):
            local.link(view / name, to=files / name)
        callbacks = [*self.callback_handler.callbacks, self.control]
        state = TrainerState(
            global_step=saved_progress(found, files)[0],
            train_batch_size=self.args.train_batch_size,
            stateful_callbacks=[callback for callback in callbacks if isinstance(callback, ExportableState)],
        )
        state.save_to_json(str(view / TRAINER_STATE))
        return view

    def _tiedsave_warn_of_lost_optimizer(self, path: Path) -> None:
        """Stock looks only for its own engine's files, and is silent if there are none."""
        if self.is_deepspeed_enabled or disk.glob(path, "optimizer*"):
            return
        cause = "is in DeepSpeed's own files" if disk.glob(path, "global_step*") else "is not there"
        logger.warning(
            "The optimizer state of %s %s, so this run cannot load it. The optimizer and the scheduler start anew, "
            "and so does the warm-up.",
            path,
            cause,
        )

    def _tiedsave_stand_in_for_deepspeed(self, resuming: Resuming) -> None:
        """Under DeepSpeed, stock loads through a function of its module and not through a method."""
        resuming.patch.close()
        if not self.is_deepspeed_enabled:
            return
        stock = trainer_module().deepspeed_load_checkpoint

        def load(engine: Any, *args: Any, **kwargs: Any) -> None:
            if engine is self.model_wrapped:
                resuming.patch.close()
                resuming.built = AsBuilt(self._tiedsave_run())
                if not resuming.found.stock_loads_weights:
                    return  # all of it is loaded at once, with the optimizer and the scheduler
            with self._tiedsave_stock_reads():
                stock(engine, *args, **kwargs)

        resuming.patch.enter_context(patched(trainer_module(), deepspeed_load_checkpoint=load))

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
        if resuming:
            self._tiedsave_stand_in_for_deepspeed(resuming)  # auto_find_batch_size resumes again at each size
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _tiedsave_end_resume(self) -> None:
        resuming = self._tiedsave.resuming
        if resuming is None:
            return
        resuming.patch.close()
        if resuming.found.state and resuming.found.state.saved_through != "trainer":
            # Trainer takes how often to log, evaluate and save from the checkpoint, and this one does not say.
            self.state.compute_steps(self.args, self.state.max_steps)
        if not resuming.is_restored and self._tiedsave_restores_weights():
            # A subclass has loaded the optimizer in its own way, and the weights would have been loaded with it.
            self._tiedsave_restore(resuming, weights_only=True)
        if resuming.built:
            resuming.built.put_back(resuming.found.path)
            resuming.built = None
        with self._tiedsave.saver.loading(_CALL, resuming.found.path) as team:
            resuming.found.opened.confirm_unchanged(team)  # stock has read files of its own by now
        if not self.args.auto_find_batch_size:  # which resumes again at each size
            resuming.found.opened.release()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        resuming, path = self._tiedsave.resuming, as_path(resume_from_checkpoint)
        if resuming and resume_from_checkpoint == resuming.files:
            if self._tiedsave_restores_weights():
                return  # all of it is loaded at once, when the optimizer exists
            if resuming.found.state is None and self._tiedsave_load_stock_weights(path):
                return
        elif self._tiedsave_load_our_weights(path):
            return
        with self._tiedsave_for_stock(resume_from_checkpoint) as files, self._tiedsave_stock_reads():
            super()._load_from_checkpoint(files, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        resuming = self._tiedsave.resuming
        state = resuming.found.state if resuming and checkpoint else None
        if resuming and resuming.built is None:
            resuming.built = AsBuilt(self._tiedsave_run())
        if resuming is None or state is None:
            with self._tiedsave_stock_reads(), whole_optimizer_loads(trainer_module()):
                super()._load_optimizer_and_scheduler(checkpoint)
            return
        if self._tiedsave_restores_weights() or state.per_rank:
            self._tiedsave_restore_what_fits(resuming)
        if state.stock_loads_optimizers and not resuming.found.weights_only:
            with (
                self._tiedsave_stock_reads(),
                whole_optimizer_loads(trainer_module()),
                loading_more("the optimizer's or the scheduler's own file", "the weights"),
            ):
                super()._load_optimizer_and_scheduler(checkpoint)

    def _tiedsave_restore_what_fits(self, resuming: Resuming) -> None:
        """With no engine, stock resumes its DeepSpeed checkpoints from the weights alone, whatever the optimizer."""
        found, engine = resuming.found, engine_name(self.accelerator)
        state = found.translated.state if found.translated else None
        try:
            self._tiedsave_restore(resuming, weights_only=False)
        except MismatchError as error:
            if not (state and state.saved_through == "trainer" and "DeepSpeed" in state.engine and engine == PLAIN):
                raise
            if self.args.process_index == 0:
                logger.warning("The optimizer and the scheduler start anew, as they would in stock: %s", error)
            self._tiedsave_restore(resuming, weights_only=True, lenient=True)

    def _tiedsave_restore(self, resuming: Resuming, *, weights_only: bool, lenient: bool = False) -> None:
        saver, run = self._tiedsave.saver, self._tiedsave_run(weights_only=weights_only)
        # Without an engine, stock only warns of a buffer or a frozen weight that is new or gone. Where the optimizer
        # is loaded we can too, since its state refuses any such change among the weights that are trained.
        lenient |= run.engine == PLAIN and run.optimizers is not None and not resuming.found.weights_only
        with saver.exclusively(_CALL), saver.loading(_CALL, resuming.found.path) as team:
            restore(team, resuming.found, run, Path(resuming.files), _unpickle, strict=not lenient)
        resuming.is_restored = True

    def _load_scaler(self, checkpoint: str | None) -> None:
        # A checkpoint from fp16 has a scaler's file, and a run in bf16 or under DeepSpeed has no scaler to take it.
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if "rng" in self._tiedsave.saver.policy.fresh:
            return
        with arrays_of_either_release():
            self._tiedsave_load_rng_state(checkpoint)

    def _tiedsave_load_rng_state(self, checkpoint: str | None) -> None:
        resuming, rank, ranks = self._tiedsave.resuming, self.args.process_index, self.args.world_size
        state = resuming.found.state if resuming else None
        if checkpoint is None or state is None or state.only_model or state.thinned:
            super()._load_rng_state(checkpoint)
        elif rank >= state.ranks:
            seed_new_rank(Path(checkpoint, rng_file(0, state.ranks)), rank)
        else:
            # The file has another name on one process than on several.
            saved = Path(checkpoint, rng_file(rank, state.ranks))
            with tempfile.TemporaryDirectory() as scratch:
                local.link(Path(scratch, rng_file(rank, ranks)), to=saved)
                super()._load_rng_state(scratch)
            restore_own_generator(saved, CUDA_RNG_KEY, rank)

    def _load_best_model(self) -> None:
        path = as_path(self.state.best_model_checkpoint)
        if not self._tiedsave_load_our_weights(path):
            with (
                self._tiedsave_for_stock(self.state.best_model_checkpoint) as files,
                patched(self.state, best_model_checkpoint=files),
            ):
                super()._load_best_model()

    @contextmanager
    def _tiedsave_for_stock(self, folder: str) -> Iterator[str]:
        path = as_path(folder)
        with folder_for_stock("Trainer's load", path, self._tiedsave.saver.options.timeout) as files:
            yield folder if files == path else str(files)

    def _tiedsave_load_our_weights(self, path: Path) -> bool:
        """Loads the weights of one of our checkpoints. Returns False if they are not ours."""
        with self._tiedsave.saver.loading("Trainer's load", path) as team:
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
