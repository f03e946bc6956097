"""Trainer's resume_from_checkpoint and load_best_model_at_end.

Trainer makes its engine and its optimizer in the middle of train(), so the phases of a resume fall into its methods:

open, check    the start of train(). The handle's resume() opens earlier
(the place)    set_initial_training_values, where the data loader exists. It is the last that can be refused early
fill           _load_optimizer_and_scheduler
finish         on_train_begin. Stock asks for the generators only later, once it has reached its first batch
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from dist_tiedsave.api import load_model
from dist_tiedsave.compat.fsdp_optimizer_files import whole_optimizer_loads
from dist_tiedsave.compat.numpy import arrays_of_either_release
from dist_tiedsave.compat.trainer import trainer_module
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.adalora import has_pruned_ranks
from dist_tiedsave.foreign.stock_load import StockLoad
from dist_tiedsave.foreign.stock_optimizer import why_stock_loads_no_optimizer
from dist_tiedsave.format.run_state import PLAIN, EngineName, StateKind
from dist_tiedsave.hooks.device_rng import restore_own_generator
from dist_tiedsave.hooks.setup import engine_name, setup_of
from dist_tiedsave.hooks.trainer import data, trl_state
from dist_tiedsave.hooks.trainer.on_save import overrides_of
from dist_tiedsave.hooks.trainer.shared import Hooked, Resuming
from dist_tiedsave.hosts import saved_through
from dist_tiedsave.hosts.trainer import RNG_FILES, TRAINER, TRAINER_STATE, rng_file
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.training.data.saved_places import check_rank_file
from dist_tiedsave.training.resume.decisions import Loader
from dist_tiedsave.training.resume.lacking import refuse_lost_weights
from dist_tiedsave.training.resume.parts import Parts
from dist_tiedsave.training.resume.phases import OwnSteps, Resume
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.resume.restore import loading_more
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state import stock_pickles
from dist_tiedsave.training.state.rng import seed_new_rank
from dist_tiedsave.transfer.team import team_of_one

_CALL = "resume_from_checkpoint"
# A subclass with one of these may count on the weights being loaded when stock loads them.
_EXPECTING_WEIGHTS = ("_load_from_checkpoint", "_inner_training_loop", "set_initial_training_values")


def open_for_next_train(ours: Hooked, path: Path | None) -> Position:
    """The handle's resume(). Nothing can be loaded until train() has made the engine and the optimizer."""
    series, saver = ours.series(), ours.saver
    ours.shared.opened = None
    with saver.exclusively("resume"), saver.loading("resume", path or series.parent) as team:
        resume = ours.shared.opened = Resume.open_if_any(team, series, path, _stock_load(ours))
        if resume:
            resume.settle_fresh(saver)
        return team.lead(lambda: resume.position(ours.run(weights_only=True))) if resume else Position()


def _stock_load(ours: Hooked) -> StockLoad:
    setup = setup_of(ours.trainer.accelerator, TRAINER)
    return StockLoad(setup, settles_for_weights=setup.kind == "plain")


def open_and_check(ours: Hooked, path: Path | None, opened: Resume | None, during_train: ExitStack) -> Resuming:
    """At the start of train(). `opened` is what the handle's resume() has found. Collective."""
    series = ours.series()
    with ours.saver.loading(_CALL, path or series.parent) as team:
        if opened is None or path not in (None, opened.path):
            opened = Resume.open(team, series, path, _stock_load(ours))
            opened.settle_fresh(ours.saver)
        resume, run = during_train.enter_context(opened), ours.run(weights_only=True)
        resume.check(team, run)
        if resume.state is None and team.rank == 0:
            _check_stock_optimizer(ours, resume.path, run)
        if (resume.state is None or resume.found.translated) and team.rank == 0:
            _check_stock_weights(ours, resume, run)
        if resume.state and not run.fresh & {"data", "train"}:
            check_rank_file(resume.state, resume.files, ours.trainer.train_dataset)  # its loader is not made yet
        objects = trl_state.objects_to_load(team, ours.trainer, resume, run)
        team.barrier()  # stock may load the weights next, which no rank should do unless all will
        if _is_from_another_front_end(resume):
            resume.files = _with_trainer_state(ours, resume)
    resuming = Resuming(resume, objects)
    during_train.enter_context(patched(ours.shared, resuming=resuming))
    during_train.enter_context(resuming.patch)
    _stand_in_for_deepspeed(ours, resuming)
    return resuming


def _is_from_another_front_end(resume: Resume) -> bool:
    return resume.state is not None and saved_through(resume.state) is not TRAINER


def _with_trainer_state(ours: Hooked, resume: Resume) -> Path:
    """Another front end's checkpoint as Trainer needs it: with a state of its own, which tells it the step."""
    view = resume.scratch_folder()
    for name in disk.names_in(resume.files):
        local.link(view / name, to=resume.files / name)
    callbacks = [*ours.trainer.callback_handler.callbacks, ours.trainer.control]
    state = TrainerState(
        global_step=resume.steps_and_samples()[0],
        train_batch_size=ours.args.train_batch_size,
        stateful_callbacks=[callback for callback in callbacks if isinstance(callback, ExportableState)],
    )
    state.save_to_json(str(view / TRAINER_STATE))
    return view


def _check_stock_optimizer(ours: Hooked, path: Path, run: Run) -> None:
    """Stock looks only for its own engine's files. Unless it finds both, it silently loads neither."""
    own_ways = overrides_of(ours.trainer, "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
    if ours.trainer.is_deepspeed_enabled or own_ways:
        return
    cause = why_stock_loads_no_optimizer(path)
    if cause is None:
        return
    if run.strict and "optimizer" not in run.fresh:
        raise MismatchError(
            f"{path} {cause}, so this run cannot go on as it was. Nothing was loaded. Resume from a whole "
            'checkpoint, or give register fresh=["optimizer"] to go on from the weights alone.'
        )
    logger.warning("%s %s. The optimizer and the scheduler start anew, and so does the warm-up.", path, cause)


def _check_stock_weights(ours: Hooked, resume: Resume, run: Run) -> None:
    """An engine's load is strict. A subclass's own may find the rest elsewhere."""
    if run.strict and run.engine == PLAIN and not overrides_of(ours.trainer, "_load_from_checkpoint"):
        refuse_lost_weights(resume.found, ours.trainer.model)


def _stand_in_for_deepspeed(ours: Hooked, resuming: Resuming) -> None:
    """Under DeepSpeed, stock loads through a function of its module and not through a method."""
    resuming.patch.close()
    if not ours.trainer.is_deepspeed_enabled:
        return
    stock = trainer_module().deepspeed_load_checkpoint

    def load(engine: Any, *args: Any, **kwargs: Any) -> None:
        if engine is ours.trainer.model_wrapped:
            resuming.patch.close()
            resuming.resume.note_as_built(ours.run())
            if resuming.weights_are_ours:
                return
        with _stock_reads(ours):
            stock(engine, *args, **kwargs)

    resuming.patch.enter_context(patched(trainer_module(), deepspeed_load_checkpoint=load))


def _stock_reads(ours: Hooked) -> AbstractContextManager[None]:
    """A rank that is done waits at our next meeting, and must hear that this one is still reading."""
    return team_of_one(ours.saver.options.timeout).foreign_reads()


def inner_training_loop(ours: Hooked, batch_size: int | None, *args: Any, **kwargs: Any) -> Any:
    if resuming := ours.shared.resuming:
        if resuming.resume.state and not ours.args.auto_find_batch_size:
            # transformers 4 takes the saved size per device, which is another global batch on other ranks.
            batch_size = ours.args.train_batch_size
        trial, ignored_keys = kwargs.get("trial"), kwargs.get("ignore_keys_for_eval")
        resuming.evaluate = lambda: ours.trainer._evaluate(trial, ignored_keys)
        _stand_in_for_deepspeed(ours, resuming)  # auto_find_batch_size resumes again at each size
    return ours.stock._inner_training_loop(batch_size, *args, **kwargs)


def load_from_checkpoint(ours: Hooked, folder: str, model: Any) -> None:
    resuming, path = ours.shared.resuming, as_path(folder)
    if resuming and folder == resuming.folder:
        if not resuming.has_place and not overrides_of(ours.trainer, *_EXPECTING_WEIGHTS):
            resuming.postponed = functools.partial(load_from_checkpoint, ours, folder, model)
            return
        if resuming.weights_are_ours or (resuming.resume.state is None and _load_stock_weights(ours, path)):
            return
    elif _load_our_weights(ours, path):
        return
    with _for_stock(ours, folder) as files, _stock_reads(ours):
        ours.stock._load_from_checkpoint(files, model)


def load_postponed(ours: Hooked) -> None:
    """Once the place in the data is settled, and before the engine and the optimizer are made."""
    if resuming := ours.shared.resuming:
        load, resuming.postponed, resuming.has_place = resuming.postponed, None, True
        if load:
            load()


def load_sentence_model(ours: Hooked, checkpoint_path: str, model: Any = None) -> None:
    """Stands in for sentence-transformers' _load_from_checkpoint, which needs whole weights.

    That Trainer calls it for a resume, and for the best model at the end.
    """
    trainer, resuming = ours.trainer, ours.shared.resuming
    if resuming and checkpoint_path == resuming.folder and not resuming.is_filled:
        if resuming.weights_are_ours:
            return
    elif _load_our_weights(ours, as_path(checkpoint_path)):
        return
    with _for_stock(ours, checkpoint_path) as files, _stock_reads(ours):
        if trainer.is_fsdp_enabled:
            ours.stock._load_from_checkpoint(files, model)  # transformers' own, which reads FSDP's files
        else:
            type(trainer)._load_from_checkpoint(trainer, files)


def load_optimizer_and_scheduler(ours: Hooked, checkpoint: str | None) -> None:
    load_postponed(ours)  # a library may have replaced the loop with one that does not ask for the training values
    resuming = ours.shared.resuming
    if resuming:
        resuming.resume.note_as_built(ours.run())
    state = resuming.resume.state if resuming and checkpoint else None
    if resuming is None or state is None:
        with _stock_reads(ours), whole_optimizer_loads(trainer_module()):
            ours.stock._load_optimizer_and_scheduler(checkpoint)
        return
    if resuming.weights_are_ours or state.kind is StateKind.PER_RANK:
        _fill_what_fits(ours, resuming)
    if resuming.resume.found.loaders.optimizers is Loader.STOCK:
        with (
            _stock_reads(ours),
            whole_optimizer_loads(trainer_module()),
            stock_pickles.readable(ours.run(), resuming.resume.files),
            loading_more("the optimizer's or the scheduler's own file", "the weights"),
        ):
            ours.stock._load_optimizer_and_scheduler(checkpoint)


def _fill_what_fits(ours: Hooked, resuming: Resuming) -> None:
    found, is_plain = resuming.resume.found, engine_name(ours.trainer.accelerator) == PLAIN
    # Without an engine, stock passes over what has no match. `_check_stock_weights` has judged a stock checkpoint.
    is_lenient = is_plain and not found.weights_only
    parts = Parts(strict=not (is_lenient and found.translated), may_drop=is_lenient)
    try:
        _fill(ours, resuming, parts, weights_only=False)
    except MismatchError as error:
        # Without an engine, stock resumes its DeepSpeed checkpoints from the weights alone, whatever the optimizer.
        if ours.saver.policy.strict or not (is_plain and _is_stock_trainers_under_deepspeed(resuming.resume)):
            raise
        if ours.args.process_index == 0:
            logger.warning("With strict=False, the optimizer and the scheduler start anew: %s", error)
        _fill(ours, resuming, Parts(strict=False), weights_only=True)


def _is_stock_trainers_under_deepspeed(resume: Resume) -> bool:
    translated = resume.found.translated
    if translated is None:
        return False
    return saved_through(translated.state) is TRAINER and EngineName(translated.state.engine).is_deepspeed


def _fill(ours: Hooked, resuming: Resuming, parts: Parts, *, weights_only: bool) -> None:
    resume, saver = resuming.resume, ours.saver
    with saver.exclusively(_CALL), saver.loading(_CALL, resume.path) as team:
        run = replace(ours.run(weights_only=weights_only), objects=resuming.objects)
        resume.fill(team, run, parts)
    resuming.is_filled = True


def finish(ours: Hooked, resuming: Resuming) -> None:
    """Collective."""
    resume, state = resuming.resume, ours.trainer.state
    resuming.patch.close()
    if _is_from_another_front_end(resume):
        # Trainer takes how often to log, evaluate and save from the checkpoint, and this one does not say.
        state.compute_steps(ours.args, state.max_steps)
    if (resuming.weights_are_ours or resuming.objects) and not resuming.is_filled:
        # Stock or a subclass has loaded the optimizer, and these would have been loaded with it.
        _fill(ours, resuming, Parts(), weights_only=True)
    with ours.saver.loading(_CALL, resume.path) as team:
        own = OwnSteps(move_loaders=lambda: data.go_to_place(ours))
        resume.finish(team, ours.run(weights_only=True), ours.saver, own)
    if not ours.args.auto_find_batch_size:  # which resumes again at each size
        resume.found.opened.release()


def load_rng_state(ours: Hooked, checkpoint: str | None) -> None:
    if ours.shared.resuming:
        ours.shared.resuming.has_set_generators = True
    if "rng" in ours.saver.policy.fresh:
        return
    resuming, rank, ranks = ours.shared.resuming, ours.args.process_index, ours.args.world_size
    state = resuming.resume.state if resuming else None
    with arrays_of_either_release():
        if checkpoint is None or state is None or state.only_model or state.thinned:
            ours.stock._load_rng_state(checkpoint)
        elif rank >= state.ranks:
            seed_new_rank(Path(checkpoint, rng_file(0, state.ranks)), rank)
        else:
            # The file has another name on one process than on several.
            saved = Path(checkpoint, rng_file(rank, state.ranks))
            with tempfile.TemporaryDirectory() as scratch:
                local.link(Path(scratch, rng_file(rank, ranks)), to=saved)
                ours.stock._load_rng_state(scratch)
            restore_own_generator(saved, RNG_FILES.cuda_key, rank)


def evaluate_if_missed(ours: Hooked) -> None:
    """Trainer saves at an epoch's last step before it evaluates that epoch, and its resume begins with the next one.

    The evaluation draws random numbers, and may step a scheduler or a callback. Call this once the generators are set.
    """
    resuming, args, state = ours.shared.resuming, ours.args, ours.trainer.state
    if resuming is None or resuming.evaluate is None:
        return
    evaluate, resuming.evaluate = resuming.evaluate, None
    has_ended_epoch = bool(state.epoch) and float(state.epoch).is_integer()
    if (following := ours.shared.following) and following.is_recorded and not args.ignore_data_skip:
        # Trainer's own count of epochs knows nothing of a stream's end.
        has_ended_epoch |= following.place.record.epoch > 0 and not following.place.record.offset
    if args.eval_strategy != "epoch" or not has_ended_epoch or state.epoch < (args.eval_delay or 0):
        return
    logs = [log for log in state.log_history if log.get("step") == state.global_step]
    if not any(key.startswith("eval_") for log in logs for key in log):
        evaluate()


def load_best_model(ours: Hooked) -> None:
    state = ours.trainer.state
    if not _load_our_weights(ours, as_path(state.best_model_checkpoint)):
        with _for_stock(ours, state.best_model_checkpoint) as files, patched(state, best_model_checkpoint=files):
            ours.stock._load_best_model()


@contextmanager
def _for_stock(ours: Hooked, folder: str) -> Iterator[str]:
    path = as_path(folder)
    with folder_for_stock("Trainer's load", path, ours.saver.options.timeout) as files:
        yield folder if files == path else str(files)


def _load_our_weights(ours: Hooked, path: Path) -> bool:
    """Loads the weights of one of our checkpoints. Returns False if they are not ours."""
    with ours.saver.loading("Trainer's load", path) as team:
        resume = Resume.open_weights(team, path)
        if resume:
            resume.fill(team, ours.run(weights_only=True))
    return resume is not None


def _load_stock_weights(ours: Hooked, path: Path) -> bool:
    """Stock would skip every weight that transformers holds under another name than its file does.

    Nor can it take an AdaLoRA whose file has only the ranks that were kept.
    """
    model, folder = ours.trainer.model, open_folder(path)
    is_transformers_own = is_transformers(model) and vars(model).get("hf_quantizer") is None and folder.has_set("model")
    if ours.trainer.is_fsdp_enabled or not (is_transformers_own or has_pruned_ranks(model)):
        return False
    load_model(model, path, strict=False, timeout=ours.saver.options.timeout)
    return True
