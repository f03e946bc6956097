"""The methods that `register` puts on an Accelerator."""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.accelerate import as_attributes, held
from dist_tiedsave.compat.deepspeed import gathers_its_slices
from dist_tiedsave.core.errors import RankError, TiedSaveError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import ANY_SIZE, Options, parse_size
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.zero import find_engines, parallelism
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.accelerate.live import check_supported, run_of, series_of, users_hooks
from dist_tiedsave.hooks.accelerate.loading import Load, stock_load
from dist_tiedsave.hooks.accelerate.progress import Progress, ThenWatch
from dist_tiedsave.hooks.accelerate.saving import Request, describe_for_save, save_state
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.hooks.setup import engine_name
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.pipeline.export.stock_weights import fall_back_to_stock
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock_save
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.overwrite import stock_overwrites
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.history import NO_FOLDER
from dist_tiedsave.training.resume.phases import Resume
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.fallback import needs_all_ranks
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.training.state import rng
from dist_tiedsave.training.state.stateful import CLIENT_STATE, ClientState
from dist_tiedsave.transfer.team import Team, team_of_one

_STOCK_SHARD_SIZE = "10GB"


def take_over(accelerator: Any, saver: Saver, folder: Path | None) -> Handle:
    check_supported(accelerator)
    if (saver.policy.keep_state or saver.policy.keep_every) and series_of(accelerator, folder) is None:
        option = "keep_state" if saver.policy.keep_state else "keep_every"
        raise UsageError(f"{option}= needs numbered checkpoints. Give folder=, or use automatic_checkpoint_naming.")
    handle, ours = Handle(accelerator, saver), _Methods(accelerator, saver, Progress(accelerator), folder)
    for name in ("save_state", "load_state", "save_model", "end_training"):
        handle.patch(accelerator, name, getattr(ours, name))
    handle.serve(ours)
    watch_prepare(handle, accelerator, saver.options)
    for name in ("prepare", "prepare_optimizer", "prepare_data_loader"):
        handle.patch(accelerator, name, ThenWatch(getattr(accelerator, name), ours.progress))
    ours.progress.watch()
    handle.on_remove(functools.partial(_stop_watching, weakref.ref(ours.progress)))
    saver.triggers.listener.listen()
    return handle


def _stop_watching(reference: weakref.ref[Progress]) -> None:
    if (progress := reference()) is not None:
        progress.stop()


@dataclass(eq=False)
class _Methods:
    accelerator: Any
    saver: Saver
    progress: Progress
    folder: Path | None = None
    # Damaged checkpoints that load_state passed over, whose numbers may be used again.
    skipped: set[Path] = field(default_factory=set)

    def _series(self, given: object) -> Series | None:
        """The numbered checkpoints, if a save with this path is one of them. Automatic naming ignores the path."""
        is_numbered = given is None or self.accelerator.project_configuration.automatic_checkpoint_naming
        return series_of(self.accelerator, self.folder) if is_numbered else None

    def _run(self) -> Run:
        policy, progress = self.saver.policy, self.progress
        return replace(
            run_of(self.accelerator),
            loaders=progress.loaders(),
            waiting_places=progress.followed.waiting,
            accumulation=self.accelerator.gradient_accumulation_steps,
            fresh=policy.fresh,
            strict=policy.strict,
        )

    def _options(self) -> Options:
        """With no engine, stock save_state writes the model as one file."""
        return replace(self.saver.options, one_file_up_to=ANY_SIZE if engine_name(self.accelerator) == PLAIN else 0)

    def due(self) -> bool:
        if is_due := self.saver.due(is_accumulating=self.progress.is_accumulating()):
            self.progress.followed.note_due()
        return is_due

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        with self.saver.exclusively("save_state"):
            series, number = self._series(output_dir), self.accelerator.project_configuration.iteration
            path = series.path(number) if series else _given(output_dir, "save_state")
            if safe_serialization:
                self._save(path, series, kwargs)
            else:
                self._save_with_stock(path, kwargs)
        self.saver.exit_if_signalled()
        return path

    def _save_with_stock(self, path: Path, kwargs: dict[str, Any]) -> None:
        accelerator = self.accelerator
        if not disk.traits(path).has_real_paths:
            raise UsageError(
                f"safe_serialization=False goes to the stock code, which cannot write {path}. Leave it out."
            )
        self.saver.wait()
        logger.warning("safe_serialization=False: this save goes to the stock code, and is not atomic or portable.")
        with ExitStack() as stack:
            stack.enter_context(self._overwriting(path))
            hooks = users_hooks(accelerator, "save_hooks")
            stack.enter_context(patched(accelerator, **as_attributes(save_hooks=hooks)))
            if self.folder:
                stack.enter_context(patched(accelerator.project_configuration, automatic_checkpoint_naming=False))
            type(accelerator).save_state(accelerator, str(disk.real_path(path)), False, **kwargs)
        self.saver.triggers.restart_clock()

    def _save(self, path: Path, series: Series | None, kwargs: dict[str, Any]) -> None:
        accelerator, project, saver = self.accelerator, self.accelerator.project_configuration, self.saver
        if not accelerator.sync_gradients:
            warn_once("save_state was called between two optimizer steps. The gradients so far are not saved.")
        self.progress.credit_unseen_steps()
        run, options = self._run(), self._options()
        if kwargs.get("exclude_frozen_parameters"):
            options = replace(options, trainable_only=True)
        if kwargs.get("client_state") and run.engine.is_deepspeed:
            run = replace(run, objects={**run.objects, CLIENT_STATE: ClientState(kwargs["client_state"])})
        if not self.progress.knows_place:
            run = replace(run, loaders=(), waiting_places=None)
        each_node = project.save_on_each_node and accelerator.num_processes > 1
        # A save that fails uses up its number too: it may have been committed, and other ranks have counted it.
        counts, together = True, each_node or run.engine.may_shard
        try:
            described = describe_for_save(saver, accelerator, path, run, options)
            together, steps = each_node or needs_all_ranks(described), self.progress.counter.steps()
            request = Request(accelerator, path, described, kwargs, path in self.skipped, series, steps)
            save_state(saver, request, together=together)
        except (UsageError, RankError):
            counts = not together and accelerator.num_processes > 1  # or it was refused on every rank that called it
            raise
        finally:
            if counts:
                project.iteration += 1
        self.skipped.discard(path)

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        path = None if input_dir is None and self._series(None) else _given(input_dir, "load_state")
        with self.saver.exclusively("load_state"):
            self._load("load_state", path, {**kwargs, "load_kwargs": load_kwargs}, is_resume=False)

    def resume(self, path: Path | None) -> Position:
        accelerator, saver, series = self.accelerator, self.saver, self._series(None)
        if not held(accelerator, "models"):
            raise UsageError("resume() found no model to load. Call it after accelerator.prepare().")
        folder = series.parent if series else _given(path, "resume").parent
        with saver.exclusively("resume"):
            position = self._load("resume", path, {"load_kwargs": None}, is_resume=True)
            if position is None:
                self.progress.knows_place = True
                self.progress.followed.start_anew()
            else:
                accelerator.step = 0  # the loaders go on from the first batch of a gradient accumulation
                self.progress.followed.note_resume()
            if series:
                # An object's state_dict() may change it. After a resume we know that it can be saved.
                run = replace(self._run(), loaders=(), waiting_places=None)
                saver.dry_run("resume", folder, replace(run, objects={}) if position else run, self._options())
        saver.triggers.restart_clock()
        return position or Position()

    def _load(self, call: str, path: Path | None, kwargs: dict[str, Any], *, is_resume: bool) -> Position | None:
        """Unlike load_state, resume() moves the data loaders, and returns None where there is no checkpoint."""
        saver, numbered, run = self.saver, self._series(None), self._run()
        series, stock = numbered or Series(NO_FOLDER, ACCELERATE), stock_load(self.accelerator, run, kwargs)

        def finish(team: Team, load: Load, found: Resumable) -> Position:
            position = load.finish(team, saver)
            self._go_on_numbering(team, numbered, found)
            return position

        with ExitStack() as stack:
            with saver.loading(call, path or series.parent) as team:
                resume = (Resume.open_if_any if is_resume else Resume.open)(team, series, path, stock)
                if resume is None:
                    saver.started_anew = True
                    self._go_on_numbering(team, numbered, None)
                    return None
                resume.settle_fresh(saver)
                run = replace(run, fresh=saver.policy.fresh)
                if "rng" in run.fresh:
                    stack.enter_context(rng.kept())  # the stock code sets the generators whatever we want
                load = Load(stack.enter_context(resume), self.progress, run, kwargs, moves_loaders=is_resume)
                load.check_and_fill(team)
                if resume.state:
                    return finish(team, load, resume.found)
            # Outside the team, so that the stock code's errors reach the script as they are.
            with team_of_one(saver.options.timeout).foreign_reads():
                load.load_stock_checkpoint()
            with saver.loading(call, resume.path) as team:
                return finish(team, load, resume.found)

    def _go_on_numbering(self, team: Team, series: Series | None, found: Resumable | None) -> None:
        """After a load from elsewhere, automatic naming counts on from where the script has it, as in stock."""
        project = self.accelerator.project_configuration
        if series is None:
            return
        if found is None:
            project.iteration = max(project.iteration, team.lead(lambda: series.next_number(())))
        elif team.lead(lambda: self.folder is not None or found.path.parent == series.parent):
            self.skipped = set(found.skipped)
            project.iteration = team.lead(lambda: series.next_number(found.skipped))

    def save_model(
        self,
        model: nn.Module,
        save_directory: str,
        max_shard_size: int | str | None = None,
        safe_serialization: bool = True,
    ) -> None:
        accelerator, path = self.accelerator, as_path(save_directory)
        stock = functools.partial(type(accelerator).save_model, accelerator, model)
        if not safe_serialization:
            logger.warning("safe_serialization=False: this save goes to the stock code, which gathers the whole model.")
            with self._overwriting(path), folder_for_stock_save(save_directory, self.saver.options) as folder:
                stock(folder, max_shard_size or _STOCK_SHARD_SIZE, False)
            return
        shard_size = max_shard_size or self.saver.options.max_shard_size
        options = replace(
            self.saver.options,
            max_shard_size=shard_size,
            for_stock_loader=True,
            one_file_up_to=parse_size(_STOCK_SHARD_SIZE),
        )
        leads_node = accelerator.is_local_main_process if accelerator.project_configuration.save_on_each_node else None
        try:
            export(model, path, options, leads_node=leads_node)
        except TiedSaveError as error:
            if any(parallelism(engine) and not gathers_its_slices(engine) for engine in find_engines(model)):
                raise  # stock would write rank 0's share as if it were the model
            write = functools.partial(stock, max_shard_size=max_shard_size or _STOCK_SHARD_SIZE)
            fall_back_to_stock(error, model, path, options, write, writes=accelerator.is_main_process)

    def _overwriting(self, path: Path) -> Any:
        accelerator = self.accelerator
        each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if each_node else accelerator.is_main_process
        return stock_overwrites(path) if writes else nullcontext()

    def end_training(self) -> None:
        try:
            self.saver.wait()
        finally:
            self.saver.triggers.stop()
            type(self.accelerator).end_training(self.accelerator)


def _given(folder: str | Path | None, call: str) -> Path:
    if folder is None:
        raise UsageError(f"Give {call} a folder, give register one as folder=, or turn on automatic_checkpoint_naming.")
    return as_path(folder)
