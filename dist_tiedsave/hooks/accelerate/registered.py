"""The methods that `register` puts on an Accelerator."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.export import export
from dist_tiedsave.checkpoint.load import loading
from dist_tiedsave.checkpoint.resume import find
from dist_tiedsave.core.errors import RankError, TiedSaveError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks.accelerate.live import check_seams, series_of, users_hooks
from dist_tiedsave.hooks.accelerate.loading import load_ours, load_stock
from dist_tiedsave.hooks.accelerate.saving import save_state
from dist_tiedsave.hooks.handle import Handle, patched
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.storage.disk import as_path


def take_over(accelerator: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    check_seams(accelerator)
    handle = Handle(accelerator)
    ours = _Registered(accelerator, options, native, in_background)
    for name in ("save_state", "load_state", "save_model", "end_training"):
        handle.patch(accelerator, name, getattr(ours, name))
    watch_prepare(handle, accelerator, options)
    return handle


@dataclass
class _Registered:
    accelerator: Any
    options: Options
    native: bool
    in_background: bool
    # Damaged checkpoints that load_state passed over, whose numbers may be used again.
    skipped: set[Path] = field(default_factory=set)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        background.wait()
        if not safe_serialization:
            logger.warning("safe_serialization=False: this save goes to the stock code, and is not atomic or portable.")
            with patched(accelerator, _save_model_state_pre_hook=users_hooks(accelerator, "save")):
                return Path(type(accelerator).save_state(accelerator, output_dir, False, **kwargs))
        path = self._given(output_dir, "save_state") if not project.automatic_checkpoint_naming else None
        may_overwrite = path is not None
        path = path or series_of(accelerator).path(project.iteration)
        if not accelerator.sync_gradients:
            warn_once("save_state was called between two optimizer steps. The gradients so far are not saved.")
        if kwargs.get("client_state") and not self.native:
            warn_once("client_state= goes only into DeepSpeed's own files. Use register_for_checkpointing.")
        options = (
            replace(self.options, trainable_only=True) if kwargs.get("exclude_frozen_parameters") else self.options
        )
        try:
            save_state(
                accelerator,
                path,
                options,
                kwargs,
                native=self.native,
                in_background=self.in_background,
                may_overwrite=may_overwrite or path in self.skipped,
            )
        except TiedSaveError as error:
            # A save that began uses up its number: it may have been committed, and other ranks have counted it.
            project.iteration += not isinstance(error, (UsageError, RankError))
            raise
        self.skipped.discard(path)
        project.iteration += 1
        return path

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        automatic, series = project.automatic_checkpoint_naming, series_of(accelerator)
        path = None if automatic and input_dir is None else self._given(input_dir, "load_state")
        kwargs["load_kwargs"] = load_kwargs
        with loading("load_state", path or series.parent, self.options.timeout) as team:
            found = find(team, path, series)
            if found.state is not None:
                load_ours(accelerator, team, found, kwargs)
            if team.lead(lambda: automatic and series.number(found.path) is not None):
                self.skipped = set(found.skipped)
                project.iteration = team.lead(lambda: series.next_number(found.skipped))
        if found.state is None:
            load_stock(accelerator, found, kwargs)

    def save_model(
        self,
        model: nn.Module,
        save_directory: str,
        max_shard_size: int | str | None = None,
        safe_serialization: bool = True,
    ) -> None:
        accelerator = self.accelerator
        if not safe_serialization:
            logger.warning("safe_serialization=False: this save goes to the stock code, which gathers the whole model.")
            type(accelerator).save_model(accelerator, model, save_directory, max_shard_size or "10GB", False)
            return
        options = replace(self.options, max_shard_size=max_shard_size or self.options.max_shard_size)
        leads_node = accelerator.is_local_main_process if accelerator.project_configuration.save_on_each_node else None
        export(model, as_path(save_directory), options, leads_node=leads_node)

    def end_training(self) -> None:
        try:
            background.wait()
        finally:
            type(self.accelerator).end_training(self.accelerator)

    @staticmethod
    def _given(folder: str | None, call: str) -> Path:
        if folder is None:
            raise UsageError(f"Give {call} a folder, or turn on automatic_checkpoint_naming.")
        return as_path(folder)
