"""Takes over the checkpoints of one transformers Trainer, which never calls save_state.

The instance gets a class with `_Ours` between its own class and Trainer. A subclass's overrides
therefore run as before, and their calls to super() reach us.
"""

from __future__ import annotations

import inspect
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.afterwards import copy_and_prune
from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.export import export, load_model
from dist_tiedsave.checkpoint.load import loading
from dist_tiedsave.checkpoint.resume import Found, check_native, find, restore, seed_new_rank
from dist_tiedsave.checkpoint.save import save
from dist_tiedsave.checkpoint.schedulers import Schedule
from dist_tiedsave.checkpoint.state import Run, State, describe_run
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.hooks.handle import Handle, patched
from dist_tiedsave.hooks.native import engine_name, write_errors_deferred
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.storage.series import Series
from dist_tiedsave.transfer.team import Team

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = transformers.Trainer

# The private methods that we replace or call, with their parameters after self.
_SEAMS = {
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_get_output_dir": ["trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
}
_PREFIX, _TRAINER_STATE = "checkpoint-", "trainer_state.json"
_STOCK_FILES = re.compile(
    r"optimizer\.(pt|bin)|optimizer_0|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|latest|zero_to_\w+\.py|global_step\d+"
    r"|pytorch_model_fsdp(_0|\.bin)"
)


def take_over(trainer: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    _check_seams()
    handle = Handle(trainer)
    handle.patch(trainer, "_tiedsave", _Settings(handle, options, native, in_background))
    original = type(trainer)
    bases = (_Ours,) if original is transformers.Trainer else (original, _Ours)
    trainer.__class__ = type(original.__name__, bases, {"__module__": original.__module__})
    handle.on_remove(lambda: setattr(trainer, "__class__", original))
    take_over_save_pretrained(handle, trainer.model, options)
    watch_prepare(handle, trainer.accelerator, options)
    return handle


def _check_seams() -> None:
    changed = [
        f"Trainer.{name}"
        for name, parameters in _SEAMS.items()
        if not hasattr(transformers.Trainer, name)
        or list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:] != parameters
    ]
    if not hasattr(sys.modules["transformers.trainer"], "deepspeed_load_checkpoint"):
        changed.append("deepspeed_load_checkpoint")
    if changed:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has changed {changed[0]}, which dist-tiedsave relies on. "
            "Upgrade dist-tiedsave, or install a version of transformers that it supports."
        )


@dataclass
class _Saving:
    draft: Draft
    state: State
    # Where our weights go. A subclass that saves the model in its own way keeps the root.
    folder: str = "model_0"


@dataclass
class _Settings:
    handle: Handle
    options: Options
    native: bool
    in_background: bool
    saving: _Saving | None = None
    resuming: Found | None = None


class _Ours(_Trainer):
    _tiedsave: _Settings

    def _tiedsave_series(self, trial: Any = None) -> Series:
        return Series(as_path(self._get_output_dir(trial=trial)), _PREFIX, _TRAINER_STATE)

    def _tiedsave_run(self, *, weights_only: bool = False) -> Run:
        engine = engine_name(self.accelerator)
        if weights_only:
            return Run([self.model_wrapped], None, None, engine)
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        schedules = [] if scheduler is None else [Schedule("scheduler.pt", scheduler)]
        return Run([self.model_wrapped], [self.optimizer], schedules, engine, None, self.accelerator.scaler)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        settings, series = self._tiedsave, self._tiedsave_series(trial)
        path, timeout = series.path(self.state.global_step), settings.options.timeout
        best: list[Path] = []

        def compose(draft: Draft) -> Contents:
            contents = self._tiedsave_compose(draft, model, trial, series)
            best.extend([as_path(self.state.best_model_checkpoint)] if self.state.best_model_checkpoint else [])
            return contents

        def then(team: Team) -> None:
            leads_node = self.args.should_save if self.args.save_on_each_node else None
            copy_and_prune(team, path, timeout, leads_node, series, max(self.args.save_total_limit or 0, 0), best)

        save(
            "Trainer's checkpoint",
            path,
            settings.options,
            compose,
            alone=False,
            in_background=settings.in_background,
            then=then,
        )
        if self.args.push_to_hub:
            background.wait()
            self._push_from_checkpoint(str(path))

    def _tiedsave_compose(self, draft: Draft, model: Any, trial: Any, series: Series) -> Contents:
        """Lets the stock method write its small files, into a run folder that holds only the draft."""
        settings, team, only_model = self._tiedsave, draft.team, self.args.save_only_model
        run = self._tiedsave_run(weights_only=only_model)
        state = describe_run(run, settings.options, native=settings.native and not only_model)
        state.settle(team)
        folder, saving = draft.folder, _Saving(draft, state)
        best = self.state.best_model_checkpoint
        with (
            draft.foreign_writes(),
            patched(settings, saving=saving),
            patched(self, _get_output_dir=lambda trial: str(folder.parent), _push_from_checkpoint=lambda folder: None),
            write_errors_deferred(run.models),
        ):
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self.state.best_model_checkpoint = best
        # Stock looked for the best checkpoint beside the draft.
        step = self.state.best_global_step
        if step and team.lead(lambda: step == self.state.global_step or series.path(step).exists()):
            self.state.best_model_checkpoint = str(Path(self._get_output_dir(trial=trial), f"{_PREFIX}{step}"))
        team.barrier()
        if team.rank == 0:
            self.state.save_to_json(str(folder / _TRAINER_STATE))
        contents = state.contents(team, {}, [saving.folder])
        contents.add_state(only_model=only_model)
        contents.replaces = _STOCK_FILES
        return contents

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        settings = self._tiedsave
        take_over_save_pretrained(settings.handle, self.model, settings.options)
        if type(self)._save is not _Ours._save or not getattr(self.args, "save_safetensors", True):
            if not getattr(self.args, "save_safetensors", True):
                logger.warning("save_safetensors=False: the model goes to the stock code, which gathers all of it.")
            super().save_model(output_dir, _internal_call=True)
        else:
            self._save(output_dir)
        if settings.saving:
            # Stock goes on to a barrier of the job's, which no rank should enter unless all will.
            settings.saving.draft.team.barrier()
        elif self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        settings, path = self._tiedsave, as_path(output_dir or self.args.output_dir)
        saving = settings.saving
        if not getattr(self.args, "save_safetensors", True):
            super()._save(output_dir, state_dict)
        elif saving and state_dict is None and path == saving.draft.folder and self._tiedsave_is_whole_model():
            saving.folder = ""
            if saving.draft.team.rank == 0:
                self._tiedsave_side_files(path)
        else:
            model = self.model_wrapped if self._tiedsave_is_whole_model() else self.model
            leads_node = self.args.should_save if self.args.save_on_each_node else None
            export(
                model, path, settings.options, state_dict, leads_node=leads_node, add_files=self._tiedsave_side_files
            )

    def _tiedsave_is_whole_model(self) -> bool:
        """Some subclasses point `model` at one part of what they train while they save."""
        return unwrap(self.model) is unwrap(self.model_wrapped)

    def _tiedsave_side_files(self, folder: Path) -> None:
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(str(folder))
        torch.save(self.args, folder / "training_args.bin")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        saving = self._tiedsave.saving
        if saving is None or saving.state.native:
            super()._save_optimizer_and_scheduler(output_dir)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not resume_from_checkpoint:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        with self._tiedsave_opened(None if resume_from_checkpoint is True else resume_from_checkpoint) as files:
            return super().train(str(files), *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        found = self._tiedsave.resuming
        if found and found.state and not self.args.auto_find_batch_size:
            # transformers 4 takes the saved size per device, which is another global batch on other ranks.
            batch_size = self.args.train_batch_size
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    @contextmanager
    def _tiedsave_opened(self, checkpoint: Any) -> Iterator[Path]:
        """Verifies a checkpoint, and gives a folder in which this rank finds its small files."""
        settings, series = self._tiedsave, self._tiedsave_series()
        path = None if checkpoint is None else as_path(checkpoint)
        with tempfile.TemporaryDirectory() as scratch:
            with loading("resume_from_checkpoint", path or series.parent, settings.options.timeout) as team:
                found = find(team, path, series)
                files = found.path
                if found.state is not None:
                    files = found.opened.local_files(team, Path(scratch), lambda name: not found.in_a_set(name))
                    if found.state["native"]:
                        check_native(found, self._tiedsave_run(weights_only=True), team.size)
            module = sys.modules["transformers.trainer"]
            ours = found.state is not None and not (found.state["native"] and self.is_deepspeed_enabled)
            load = (lambda *args, **kwargs: None) if ours else module.deepspeed_load_checkpoint
            with patched(settings, resuming=found), patched(module, deepspeed_load_checkpoint=load):
                yield files

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        found, path = self._tiedsave.resuming, as_path(resume_from_checkpoint)
        if found and found.state is not None and not (found.state["native"] and self.is_fsdp_enabled):
            return  # all of it is loaded at once, when the optimizer exists
        if found is None and self._tiedsave_load_weights(path):
            return
        if found and not self.is_fsdp_enabled and is_transformers(self.model) and open_folder(path).has_set("model"):
            # Stock would skip every weight that transformers holds under another name than its file does.
            load_model(self.model, path, strict=False, timeout=self._tiedsave.options.timeout)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        found = self._tiedsave.resuming
        state = found.state if found and checkpoint else None
        if found and state and checkpoint and (not state["native"] or state["engine"] == "plain"):
            only_model = bool(state.get("only_model"))
            with loading("resume_from_checkpoint", found.path, self._tiedsave.options.timeout) as team:
                if only_model and team.rank == 0:
                    logger.warning(
                        "%s was saved with save_only_model: the optimizer and scheduler start anew.", found.path
                    )
                restore(team, found, self._tiedsave_run(weights_only=only_model), Path(checkpoint))
        if state is None or state["native"]:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        found, rank, ranks = self._tiedsave.resuming, self.args.process_index, self.args.world_size
        state = found.state if found else None
        if checkpoint is None or state is None or state.get("only_model") or state["ranks"] == ranks:
            super()._load_rng_state(checkpoint)
        elif rank >= state["ranks"]:
            seed_new_rank(Path(checkpoint, _rng_file(0, state["ranks"])), rank)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, _rng_file(rank, ranks)).symlink_to(Path(checkpoint, _rng_file(rank, state["ranks"])))
                super()._load_rng_state(scratch)

    def _load_best_model(self) -> None:
        if not self._tiedsave_load_weights(as_path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _tiedsave_load_weights(self, path: Path) -> bool:
        """Loads the weights of one of our checkpoints. Returns False if it is not ours, or has none."""
        with loading("Trainer's load", path, self._tiedsave.options.timeout) as team:
            manifest = team.lead(lambda: open_folder(path).manifest)
            if manifest is None or manifest.state is None or manifest.state.get("models") == [None]:
                return False
            found = find(team, path, self._tiedsave_series())
            restore(team, found, self._tiedsave_run(weights_only=True), path)
        return True

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        background.wait()  # stock deletes checkpoints here
        return super()._finalize_training(*args, **kwargs)

    def _sorted_checkpoints(self, *args: Any, **kwargs: Any) -> Any:
        if self._tiedsave.saving is None:
            background.wait()  # the same, in transformers 4
        return super()._sorted_checkpoints(*args, **kwargs)


def _rng_file(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"
