"""Trainer's step checkpoints, and their rehearsal."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.trainer import jit_callback, rng_file, trainer_module, will_push
from dist_tiedsave.core.errors import UnsupportedError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN, TRAINER_STATE
from dist_tiedsave.hooks.device_rng import note_device
from dist_tiedsave.hooks.trainer.base import Checkpointing, Exposed
from dist_tiedsave.hooks.trainer.exports import ExportMixin
from dist_tiedsave.hooks.trainer.hub import renew_manifest
from dist_tiedsave.hooks.trainer.on_save import LateCallbacks, overrides_of, unknown_readers
from dist_tiedsave.pipeline.export.stock_weights import check_stock_weights
from dist_tiedsave.pipeline.save.after_commit import AfterCommit, prune
from dist_tiedsave.pipeline.save.phases import begin_save
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.pruning import delete_checkpoint, own_checkpoints
from dist_tiedsave.storage.series import Series, checkpoint_at, in_order_of_choice
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.save.fallback import SaveFormat
from dist_tiedsave.training.save.rewritten import AsCommitted, mend, mending_for
from dist_tiedsave.training.save.saver import FrameworkFiles
from dist_tiedsave.transfer.team import Team

_CALL = "Trainer's checkpoint"
# These are given the staging folder.
_WRITING_METHODS = ("save_model", "_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")
_STOCK_FILES = re.compile(
    r"optimizer\.(pt|bin)|optimizer_0|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|latest|zero_to_\w+\.py|global_step\d+"
    r"|pytorch_model_fsdp(_0|\.bin)"
)


class CheckpointMixin(ExportMixin):
    def _tiedsave_dry_run(self, trial: Any) -> None:
        if self.args.save_strategy == "no" and not self._tiedsave.saver.policy.has_triggers and not jit_callback(self):
            return
        saver, folder = self._tiedsave.saver, self._tiedsave_series(trial).parent
        with saver.exclusively(_CALL):
            run = self._tiedsave_run(weights_only=self.args.save_only_model)
            self._tiedsave_foresee(saver.dry_run(f"the rehearsal of {_CALL}", folder, run, self._tiedsave_options()))

    def _tiedsave_foresee(self, save_format: SaveFormat) -> None:
        """Raises now what the stock save would raise at the first checkpoint, where that can be told."""
        described = save_format.described
        if save_format.stock_weights is None or described.run.engine != PLAIN or self._tiedsave_saves_in_own_way():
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

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        settings, saver, series = self._tiedsave, self._tiedsave.saver, self._tiedsave_series(trial)
        settings.late_callbacks.run(saver)  # before their checkpoint can be pruned
        settings.exposed, step = None, self.state.global_step
        path, neighbours = series.path(step), None
        if overrides_of(self, *_WRITING_METHODS) or self._tiedsave_saves_in_own_way():
            neighbours = self._tiedsave_stock_output_dir(trial)
        with saver.exclusively(_CALL):
            run = self._tiedsave_run(weights_only=self.args.save_only_model)
            described = saver.describe_on_all(_CALL, path, run, self._tiedsave_options())
            with saver.begin(_CALL, path, described, neighbours=neighbours) as (staged, save_format):
                is_read = self._tiedsave_has_unknown_readers(staged.team)
                may_be_rewritten = is_read and settings.in_train and disk.traits(path).has_real_paths
                host, after_commit = (
                    self._tiedsave_host_files(model, trial, staged, save_format),
                    self._tiedsave_after_commit(series),
                )
                now = _sparing_the_last(after_commit) if may_be_rewritten else after_commit
                report = saver.finish(staged, save_format, host, now, waits=is_read or self.args.push_to_hub)
        settings.was_withheld = is_read and not report.files
        if may_be_rewritten and report.files:
            committed = AsCommitted.of(path) if self.args.process_index == 0 else None
            settings.exposed = Exposed(path, step, committed, after_commit)
        if self.args.push_to_hub and report.files:
            self._tiedsave_push(path)

    def _tiedsave_has_unknown_readers(self, team: Team) -> bool:
        """On any rank, since a script may add a callback on one alone. Collective."""
        readers = team.decide(unknown_readers(self), lambda of_ranks: next(filter(None, of_ranks), []))
        if readers and self._tiedsave.saver.in_background and team.rank == 0:
            warn_once(f"Training waits for each checkpoint, because {abbreviate(readers)} may open its files.")
        return bool(readers)

    def _tiedsave_after_commit(self, series: Series) -> AfterCommit:
        best, limit = self.state.best_model_checkpoint, max(self.args.save_total_limit or 0, 0)
        keep, keep_state = [as_path(best)] if best else [], self._tiedsave.saver.policy.keep_state
        return AfterCommit(self._tiedsave_leads_node(), series, limit, keep, keep_state=keep_state)

    def _tiedsave_push(self, path: Path) -> None:
        if disk.traits(path).has_real_paths:
            if will_push(self):
                renew_manifest(as_path(self.args.output_dir), path)
            self._push_from_checkpoint(str(path))
        elif self.args.hub_strategy != "end":
            warn_once("Checkpoints in a bucket are not pushed to the hub. save_model and push_to_hub still push.")

    def _tiedsave_on_save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for the callback handler's method."""
        settings = self._tiedsave
        callbacks, was_withheld, settings.was_withheld = self.callback_handler.callbacks, settings.was_withheld, False
        if was_withheld:
            # The folder holds an earlier checkpoint, which they would take for this step's.
            with LateCallbacks().collecting(callbacks):
                return stock(*args, **kwargs)
        with nullcontext() if settings.saver.has_succeeded() else settings.late_callbacks.collecting(callbacks):
            control = stock(*args, **kwargs)
        self._tiedsave_after_callbacks()
        return control

    def _tiedsave_after_callbacks(self) -> None:
        """Mends the checkpoint if they have rewritten it, and then ends the pruning. Collective."""
        saver, exposed = self._tiedsave.saver, self._tiedsave.exposed
        self._tiedsave.exposed = None
        if exposed is None or exposed.step != self.state.global_step:
            return
        path, options, leads_node = exposed.path, self._tiedsave_options(), exposed.after_commit.leads_node
        with saver.exclusively(_CALL), begin_save(_CALL, path, options, alone=False) as save:
            with save.team.waiting_for_disk():
                mending = save.team.lead(lambda: exposed.committed and mending_for(path, exposed.committed))
            if mending:
                mend(save, mending, saver.describe(self._tiedsave_run(weights_only=True), options), leads_node)
            if exposed.after_commit != _sparing_the_last(exposed.after_commit):
                prune(save.team, path, options.timeout, exposed.after_commit)

    def _tiedsave_host_files(
        self, model: Any, trial: Any, staged: StagedSave, save_format: SaveFormat
    ) -> FrameworkFiles:
        """Lets the stock method write its small files, into a run folder that holds only the draft."""
        team, checkpointing = staged.team, Checkpointing(staged, save_format)
        best = self.state.best_model_checkpoint
        with (
            staged.foreign_writes() as folder,
            patched(self._tiedsave, checkpointing=checkpointing),
            patched(self, _get_output_dir=lambda trial: str(folder.parent), _push_from_checkpoint=lambda folder: None),
        ):
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self.state.best_model_checkpoint = best
        if save_format.stock_weights:
            check_stock_weights(
                staged, {"model": next(iter(save_format.described.models), None)}, save_format.stock_weights
            )

        # Stock looked for the best checkpoint beside the draft.
        step, series = self.state.best_global_step, self._tiedsave_series(trial)
        if step and team.lead(lambda: step == self.state.global_step or disk.exists(series.path(step))):
            self.state.best_model_checkpoint = self._tiedsave_as_stock_names(series.path(step), trial)
        weights_folder = team.decide(checkpointing.folder, lambda folders: folders[0])
        if team.rank == 0:
            self.state.save_to_json(str(folder / TRAINER_STATE))
        following = self._tiedsave.following
        return FrameworkFiles(
            [weights_folder],
            stock_names=_STOCK_FILES,
            only_model=bool(self.args.save_only_model),
            global_step=self.state.global_step,
            pacing=following.course.record_at(self.state.global_step) if following else None,
        )

    def _tiedsave_as_stock_names(self, path: Path, trial: Any) -> str:
        """Under output_dir as the user wrote it, which may be relative."""
        if not disk.traits(path).has_real_paths:
            return str(path)
        return str(Path(self._get_output_dir(trial=trial), path.name))

    def _tiedsave_keep_only_best(self, trial: Any) -> None:
        """Stock does this at the end of training, but finds no checkpoints in a bucket."""
        series, best = self._tiedsave_series(trial), self.state.best_model_checkpoint
        if best and self.args.save_total_limit == 1 and not disk.traits(series.parent).has_real_paths:
            with self._tiedsave.saver.loading("the end of training", series.parent) as team:
                for path in self._tiedsave_may_delete(series) if team.rank == 0 else ():
                    if path != as_path(best):
                        delete_checkpoint(path, team.tick)

    def _tiedsave_may_delete(self, series: Series) -> list[Path]:
        """The checkpoints of this run. Empty if the best one that would be left is not finite or not there."""
        lineage, best = self._tiedsave.saver.lineage, self.state.best_model_checkpoint
        left = checkpoint_at(as_path(best)) if best else None
        if lineage is None or (best and (left is None or left.is_non_finite)):
            return []
        own = own_checkpoints(series, lineage)
        if left and left.is_state_dropped:
            own = [c for c in own if c not in in_order_of_choice(own)[:1]]  # one has to be left to resume from
        return [checkpoint.path for checkpoint in own]

    def _tiedsave_only_own(self, stock: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        """Stands in for the function that lists checkpoints for stock to delete."""
        listed = stock(*args, **kwargs)
        if not listed or self.args.save_total_limit is None:
            return listed
        own = self._tiedsave_may_delete(replace(self._tiedsave_series(), parent=as_path(listed[0]).parent))
        return [name for name in listed if as_path(name) in own]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpointing = self._tiedsave.checkpointing
        if checkpointing is None:
            super()._save_optimizer_and_scheduler(output_dir)
        elif checkpointing.save_format.stock_saves_optimizers:
            with engines_writing([self.model_wrapped], checkpointing.save_format.described.run.engine):
                super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        note_device(Path(output_dir, rng_file(self.args.process_index, self.args.world_size)))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """Stock deletes checkpoints here."""
        self._tiedsave.late_callbacks.run(self._tiedsave.saver)
        module = trainer_module()
        with patched(module, sort_checkpoints=functools.partial(self._tiedsave_only_own, module.sort_checkpoints)):
            return super()._finalize_training(*args, **kwargs)

    def _sorted_checkpoints(self, *args: Any, **kwargs: Any) -> Any:
        """The same, in transformers 4."""
        if self._tiedsave.checkpointing:
            return []
        self._tiedsave.late_callbacks.run(self._tiedsave.saver)
        return self._tiedsave_only_own(super()._sorted_checkpoints, *args, **kwargs)


def _sparing_the_last(after_commit: AfterCommit) -> AfterCommit:
    """A kill while a callback rewrites the new checkpoint must leave another to resume from."""
    limit = after_commit.limit and max(after_commit.limit, 2)
    return replace(after_commit, limit=limit, keep_state=after_commit.keep_state and max(after_commit.keep_state, 2))
