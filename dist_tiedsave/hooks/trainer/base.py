"""What the mixins share."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import transformers

from dist_tiedsave.format.run_state import TRAINER_STATE
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.native import engine_name
from dist_tiedsave.hooks.pretrained import DeferredExport
from dist_tiedsave.pipeline.draft import Draft
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.finding import Resumable
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.rungs import Rung
from dist_tiedsave.training.saver import Saver
from dist_tiedsave.training.schedulers import Schedule

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = transformers.Trainer


@dataclass
class Checkpointing:
    """A step checkpoint that the stock method is writing its files for."""

    draft: Draft
    rung: Rung
    # Where our weights go. A subclass that saves the model in its own way keeps the root.
    folder: str = "model_0"


@dataclass
class Resuming:
    found: Resumable
    # The folder that the stock methods are given.
    files: str
    is_restored: bool = False
    # Holds our stand-in for transformers' deepspeed_load_checkpoint, from the start of train() until its call.
    patch: ExitStack = field(default_factory=ExitStack)


@dataclass
class Settings:
    handle: Handle
    saver: Saver
    # Each of these is set for the length of one call.
    checkpointing: Checkpointing | None = None
    resuming: Resuming | None = None
    # While stock save_model runs a subclass's code: the exports that need all ranks.
    deferred: list[DeferredExport] | None = None
    stock_saves_weights: bool = False


class TrainerBase(Trainer):
    """Our names start with _tiedsave, so that they cannot meet a subclass's."""

    _tiedsave: Settings

    def _tiedsave_series(self, trial: Any = None) -> Series:
        return Series(as_path(self._get_output_dir(trial=trial)), "checkpoint-", TRAINER_STATE)

    def _tiedsave_run(self, *, weights_only: bool = False) -> Run:
        engine = engine_name(self.accelerator)
        if weights_only:
            return Run("trainer", [self.model_wrapped], None, None, engine)
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        schedules = [] if scheduler is None else [Schedule("scheduler.pt", scheduler)]
        return Run("trainer", [self.model_wrapped], [self.optimizer], schedules, engine, None, self.accelerator.scaler)

    def _tiedsave_leads_node(self) -> bool | None:
        return bool(self.args.should_save) if self.args.save_on_each_node else None
