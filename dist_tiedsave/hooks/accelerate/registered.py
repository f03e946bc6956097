"""The methods that `register` puts on an Accelerator."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.accelerate import as_attributes
from dist_tiedsave.compat.checkpoint_writers import gathers_its_slices
from dist_tiedsave.core.errors import RankError, TiedSaveError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.zero import find_engines, parallelism
from dist_tiedsave.hooks.accelerate.live import check_supported, run_of, series_of, users_hooks
from dist_tiedsave.hooks.accelerate.loading import load_ours, load_stock
from dist_tiedsave.hooks.accelerate.saving import Request, save_state
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.pipeline.export import export
from dist_tiedsave.pipeline.stock_weights import step_down
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.overwrite import stock_overwrites
from dist_tiedsave.training.finding import find
from dist_tiedsave.training.rungs import needs_all_ranks
from dist_tiedsave.training.saver import Saver
from dist_tiedsave.transfer.team import team_of_one

_STOCK_SHARD_SIZE = "10GB"


def take_over(accelerator: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    check_supported(accelerator)
    saver = Saver(options, native, in_background)
    handle, ours = Handle(accelerator, saver), _Registered(accelerator, saver)
    for name in ("save_state", "load_state", "save_model", "end_training"):
        handle.patch(accelerator, name, getattr(ours, name))
    watch_prepare(handle, accelerator, options)
    return handle


@dataclass
class _Registered:
    accelerator: Any
    saver: Saver
    # Damaged checkpoints that load_state passed over, whose numbers may be used again.
    skipped: set[Path] = field(default_factory=set)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saver" not in state:  # pickled by release 0.1.0
            state["saver"] = Saver(state.pop("options"), state.pop("native"), state.pop("in_background"))
        vars(self).update(state)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        with self.saver.exclusively("save_state"):
            automatic = project.automatic_checkpoint_naming
            path = series_of(accelerator).path(project.iteration) if automatic else _given(output_dir, "save_state")
            if safe_serialization:
                self._save(path, kwargs)
                return path
            self.saver.wait()
            logger.warning("safe_serialization=False: this save goes to the stock code, and is not atomic or portable.")
            with (
                self._overwriting(path),
                patched(accelerator, **as_attributes(save_hooks=users_hooks(accelerator, "save_hooks"))),
            ):
                return Path(type(accelerator).save_state(accelerator, output_dir, False, **kwargs))

    def _save(self, path: Path, kwargs: dict[str, Any]) -> None:
        accelerator, project, saver = self.accelerator, self.accelerator.project_configuration, self.saver
        if not accelerator.sync_gradients:
            warn_once("save_state was called between two optimizer steps. The gradients so far are not saved.")
        if kwargs.get("client_state") and not saver.native:
            warn_once("client_state= goes only into DeepSpeed's own files. Use register_for_checkpointing.")
        options = saver.options
        if kwargs.get("exclude_frozen_parameters"):
            options = replace(options, trainable_only=True)
        described = saver.describe(run_of(accelerator), options)
        each_node = project.save_on_each_node and accelerator.num_processes > 1
        together = each_node or needs_all_ranks(described)
        may_overwrite = not project.automatic_checkpoint_naming or path in self.skipped
        request = Request(accelerator, path, described, kwargs, may_overwrite)

        # A save that fails uses up its number too: it may have been committed, and other ranks have counted it.
        counts = True
        try:
            save_state(saver, request, together=together)
        except (UsageError, RankError):
            counts = not together and accelerator.num_processes > 1  # or it was refused on every rank that called it
            raise
        finally:
            if counts:
                project.iteration += 1
        self.skipped.discard(path)

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        automatic, series = project.automatic_checkpoint_naming, series_of(accelerator)
        path = None if automatic and input_dir is None else _given(input_dir, "load_state")
        kwargs["load_kwargs"] = load_kwargs
        with self.saver.exclusively("load_state"):
            with self.saver.loading("load_state", path or series.parent) as team:
                found = find(team, path, series)
                if found.state is not None:
                    load_ours(accelerator, team, found, kwargs)
                if team.lead(lambda: automatic and series.number(found.path) is not None):
                    self.skipped = set(found.skipped)
                    project.iteration = team.lead(lambda: series.next_number(found.skipped))
            if found.state is None:
                with team_of_one(self.saver.options.timeout).foreign_reads():
                    load_stock(accelerator, found, kwargs)
                with self.saver.loading("load_state", found.path) as team:
                    found.opened.confirm_unchanged(team)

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
            with self._overwriting(path):
                stock(save_directory, max_shard_size or _STOCK_SHARD_SIZE, False)
            return
        options = replace(self.saver.options, max_shard_size=max_shard_size or self.saver.options.max_shard_size)
        leads_node = accelerator.is_local_main_process if accelerator.project_configuration.save_on_each_node else None
        try:
            export(model, path, options, leads_node=leads_node)
        except TiedSaveError as error:
            if any(parallelism(engine) and not gathers_its_slices(engine) for engine in find_engines(model)):
                raise  # stock would write rank 0's share as if it were the model
            write = functools.partial(stock, max_shard_size=max_shard_size or _STOCK_SHARD_SIZE)
            step_down(error, model, path, options, write, writes=accelerator.is_main_process)

    def _overwriting(self, path: Path) -> Any:
        accelerator = self.accelerator
        each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if each_node else accelerator.is_main_process
        return stock_overwrites(path) if writes else nullcontext()

    def end_training(self) -> None:
        try:
            self.saver.wait()
        finally:
            type(self.accelerator).end_training(self.accelerator)


def _given(folder: str | None, call: str) -> Path:
    if folder is None:
        raise UsageError(f"Give {call} a folder, or turn on automatic_checkpoint_naming.")
    return as_path(folder)
