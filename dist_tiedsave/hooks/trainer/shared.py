"""What we keep for one Trainer between its calls, and how our functions reach it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.options import ANY_SIZE, Options
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.hooks.deferred import DeferredExport
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.overrides import stock_file_size
from dist_tiedsave.hooks.setup import engine_name
from dist_tiedsave.hooks.trainer.course import Course
from dist_tiedsave.hooks.trainer.on_save import LateCallbacks, overrides_of
from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.resume_copy import RESUME_COPY
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.resume.decisions import Loader
from dist_tiedsave.training.resume.phases import Resume
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.fallback import SaveFormat
from dist_tiedsave.training.save.rewritten import AsCommitted
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.training.state.schedulers import Schedule


@dataclass
class Checkpointing:
    """A step checkpoint that the stock method is writing its files for."""

    staged: StagedSave
    save_format: SaveFormat
    # Where our weights go. A subclass that saves the model in its own way keeps the root.
    folder: str = RESUME_COPY


@dataclass(frozen=True)
class Exposed:
    """A committed checkpoint that unknown code is about to see."""

    path: Path
    step: int
    # On rank 0.
    committed: AsCommitted | None
    # The pruning that has to wait until the checkpoint is known to have survived.
    after_commit: AfterCommit


@dataclass
class Resuming:
    """The resume that one call of train() makes."""

    resume: Resume
    # The Trainer's other stateful objects that the checkpoint has.
    objects: dict[str, Any]
    is_filled: bool = False
    has_set_generators: bool = False
    # Stock's load of the weights, while it waits until the place in the data can no longer be refused.
    postponed: Callable[[], None] | None = None
    has_place: bool = False
    # Runs the evaluation that follows the checkpoint in an uninterrupted run, if one does.
    evaluate: Callable[[], object] | None = None
    # Holds our stand-in for transformers' deepspeed_load_checkpoint, from the start of train() until its call.
    patch: ExitStack = field(default_factory=ExitStack)

    @property
    def folder(self) -> str:
        """What the stock methods are given as the checkpoint."""
        return str(self.resume.files)

    @property
    def weights_are_ours(self) -> bool:
        """If so, they are loaded along with all the rest, once the optimizer exists."""
        return self.resume.found.loaders.weights is Loader.OURS


@dataclass
class Following:
    """The training data, for the length of one call of train()."""

    follower: Follower
    # Where the call begins, and how it goes on.
    place: Place
    course: Course
    # Whether that place is the checkpoint's. Otherwise it is the one that stock works out from the step.
    is_recorded: bool
    # What makes stock go to the right epoch and batch, and how many batches it then has to expect there.
    shown_step: int
    batches_in_epoch: int | None
    has_ended_epoch: bool = False
    # What is undone at the end of the call, and within that after its first step.
    patches: ExitStack = field(default_factory=ExitStack)
    first_epoch: ExitStack = field(default_factory=ExitStack)


@dataclass
class Shared:
    """Kept on the Trainer as `_tiedsave`."""

    handle: Handle
    saver: Saver
    folder: Path | None
    # What the handle's resume() and due() go to.
    loop: object
    # The option `resume` of `dist-tiedsave run` and the plugins.
    resumes_by_default: bool = False
    # What resume() has opened, for the next train().
    opened: Resume | None = None
    # From a checkpoint to the end of its `on_save`, or to the commit in the background.
    exposed: Exposed | None = None
    was_withheld: bool = False
    late_callbacks: LateCallbacks = field(default_factory=LateCallbacks)
    # The last checkpoint whose figures have gone into a log.
    logged: Report | None = None
    # Each of these is set for the length of one call.
    checkpointing: Checkpointing | None = None
    in_train: bool = False
    resuming: Resuming | None = None
    following: Following | None = None
    # While stock save_model runs a subclass's code: the exports that need all ranks.
    deferred: list[DeferredExport] | None = None
    stock_saves_weights: bool = False


@dataclass(frozen=True)
class Hooked:
    """A registered Trainer, as our functions see it for the length of one call."""

    trainer: Any
    # Our class among its bases.
    subclass: Any

    @property
    def stock(self) -> Any:
        """transformers' own methods, bound to the Trainer."""
        return super(self.subclass, self.trainer)

    @property
    def shared(self) -> Shared:
        shared: Shared = self.trainer._tiedsave
        return shared

    @property
    def saver(self) -> Saver:
        return self.shared.saver

    @property
    def args(self) -> Any:
        return self.trainer.args

    def output_dir(self, trial: Any) -> Any:
        """Where the checkpoints go. A search for hyperparameters has a folder inside it for each trial."""
        stock, folder = self.stock._get_output_dir(trial), self.shared.folder
        return stock if folder is None else str(folder / Path(stock).relative_to(self.args.output_dir))

    def stock_output_dir(self, trial: Any) -> Path:
        """Where stock would keep the checkpoints, whatever `folder` says."""
        return as_path(self.stock._get_output_dir(trial))

    def options(self) -> Options:
        """Trainer writes any model but transformers' own as one file. A push leaves out names with an underscore."""
        model = unwrap(self.trainer.model)
        one_file_up_to = stock_file_size(model) if is_transformers(model) else ANY_SIZE
        prefix = "_" if self.args.push_to_hub else "."
        return replace(self.saver.options, one_file_up_to=one_file_up_to, staging_prefix=prefix)

    def series(self, trial: Any = None) -> Series:
        return Series(as_path(self.trainer._get_output_dir(trial=trial)), TRAINER)

    def run(self, *, weights_only: bool = False) -> Run:
        trainer, policy, following = self.trainer, self.saver.policy, self.shared.following
        run = Run(TRAINER, [trainer.model_wrapped], None, None, engine_name(trainer.accelerator))
        run = replace(run, fresh=policy.fresh, strict=policy.strict)
        if following and following.follower.is_following:
            run = replace(run, loaders=[following.follower])
        if weights_only:
            return run
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        schedules = [] if scheduler is None else [Schedule(scheduler)]
        run = replace(run, has_own_unpickling=bool(overrides_of(trainer, "_load_optimizer_and_scheduler")))
        return replace(run, optimizers=[trainer.optimizer], schedules=schedules, scaler=trainer.accelerator.scaler)

    def leads_node(self) -> bool | None:
        return bool(self.args.should_save) if self.args.save_on_each_node else None
