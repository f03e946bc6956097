"""Trainer's step checkpoints, and their dry run."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.trainer import jit_callback, will_push
from dist_tiedsave.core.errors import UnsupportedError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN, StateKind
from dist_tiedsave.hooks.device_rng import note_device
from dist_tiedsave.hooks.trainer import exports, trl_state
from dist_tiedsave.hooks.trainer.hub import renew_manifest
from dist_tiedsave.hooks.trainer.on_save import LateCallbacks, overrides_of, unknown_readers
from dist_tiedsave.hooks.trainer.shared import Checkpointing, Exposed, Hooked
from dist_tiedsave.hosts.trainer import TRAINER_STATE, rng_file
from dist_tiedsave.pipeline.export.stock_weights import check_stock_weights
from dist_tiedsave.pipeline.save.after_commit import AfterCommit, prune
from dist_tiedsave.pipeline.save.phases import begin_save
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.save.fallback import SaveFormat
from dist_tiedsave.training.save.rewritten import AsCommitted, apply_repair, repair_for
from dist_tiedsave.training.save.saver import FrameworkFiles
from dist_tiedsave.transfer.team import Team

_CALL = "Trainer's checkpoint"
# These are given the staging folder.
_WRITING_METHODS = ("save_model", "_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")


def dry_run(ours: Hooked, trial: Any) -> None:
    if ours.args.save_strategy == "no" and not ours.saver.policy.has_triggers and not jit_callback(ours.trainer):
        return
    saver, folder = ours.saver, ours.series(trial).parent
    with saver.exclusively(_CALL):
        run = _run_to_save(ours)
        _refuse_what_stock_would(ours, saver.dry_run(f"the dry run of {_CALL}", folder, run, ours.options()))


def _run_to_save(ours: Hooked) -> Run:
    if ours.args.save_only_model:
        return ours.run(weights_only=True)
    return replace(ours.run(), objects=trl_state.objects_of(ours.trainer))


def _refuse_what_stock_would(ours: Hooked, save_format: SaveFormat) -> None:
    """Raises now what the stock save would raise at the first checkpoint, where that can be told."""
    described = save_format.described
    if save_format.has_our_weights or described.run.engine != PLAIN or exports.saves_in_own_way(ours):
        return
    values = {name: value for model in described.models for name, value in model.bare.state_dict().items()}
    if "peft_config" in dir(ours.trainer.model):
        return  # stock writes only the adapter
    for name, value in values.items():
        if value is not None and (not isinstance(value, torch.Tensor) or value.is_sparse):
            raise UnsupportedError(
                f"The first checkpoint would fail, with or without dist_tiedsave: {name} is not a dense tensor, "
                'and safetensors holds only those. Encode it as one, or set save_strategy="no".'
            )


def save_checkpoint(ours: Hooked, model: Any, trial: Any) -> None:
    shared, saver, series = ours.shared, ours.saver, ours.series(trial)
    since = time.monotonic()
    shared.late_callbacks.run(saver)  # before their checkpoint can be pruned
    shared.exposed, step = None, ours.trainer.state.global_step
    path, neighbours = series.path(step), None
    if overrides_of(ours.trainer, *_WRITING_METHODS) or exports.saves_in_own_way(ours):
        neighbours = ours.stock_output_dir(trial)
    with saver.exclusively(_CALL, since=since):
        described = saver.describe_on_all(_CALL, path, _run_to_save(ours), ours.options())
        with saver.begin(_CALL, path, described, neighbours=neighbours) as (staged, save_format):
            is_read = _has_unknown_readers(ours, staged.team)
            may_be_rewritten = is_read and shared.in_train and disk.traits(path).has_real_paths
            files = _write_stock_files(ours, model, trial, Checkpointing(staged, save_format))
            after_commit = _after_commit(ours, series)
            now = _sparing_the_last(after_commit) if may_be_rewritten else after_commit
            report = saver.finish(staged, save_format, files, now, waits=is_read or ours.args.push_to_hub)
    shared.was_withheld = is_read and not report.files
    if may_be_rewritten and report.files:
        committed = AsCommitted.of(path) if ours.args.process_index == 0 else None
        shared.exposed = Exposed(path, step, committed, after_commit)
    if ours.args.push_to_hub and report.files:
        _push(ours, path)


def _has_unknown_readers(ours: Hooked, team: Team) -> bool:
    """On any rank, since a script may add a callback on one alone. Collective."""
    readers = team.decide(unknown_readers(ours.trainer), lambda of_ranks: next(filter(None, of_ranks), []))
    if readers and ours.saver.in_background and team.rank == 0:
        warn_once(f"Training waits for each checkpoint, because {abbreviate(readers)} may open its files.")
    return bool(readers)


def _after_commit(ours: Hooked, series: Series) -> AfterCommit:
    best, limit = ours.trainer.state.best_model_checkpoint, max(ours.args.save_total_limit or 0, 0)
    return replace(ours.saver.after_commit(series, limit, ours.leads_node()), keep=[as_path(best)] if best else [])


def _push(ours: Hooked, path: Path) -> None:
    if disk.traits(path).has_real_paths:
        if will_push(ours.trainer):
            renew_manifest(as_path(ours.args.output_dir), path)
        ours.trainer._push_from_checkpoint(str(path))
    elif ours.args.hub_strategy != "end":
        warn_once("Checkpoints in a bucket are not pushed to the hub. save_model and push_to_hub still push.")


def on_save(ours: Hooked, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the callback handler's method."""
    shared = ours.shared
    callbacks, was_withheld, shared.was_withheld = ours.trainer.callback_handler.callbacks, shared.was_withheld, False
    if was_withheld:
        # The folder holds an earlier checkpoint, which they would take for this step's.
        with LateCallbacks().collecting(callbacks):
            return stock(*args, **kwargs)
    with nullcontext() if ours.saver.has_succeeded() else shared.late_callbacks.collecting(callbacks):
        control = stock(*args, **kwargs)
    _after_callbacks(ours)
    return control


def _after_callbacks(ours: Hooked) -> None:
    """Repairs the checkpoint if they have rewritten it, and then ends the pruning. Collective."""
    saver, exposed = ours.saver, ours.shared.exposed
    ours.shared.exposed = None
    if exposed is None or exposed.step != ours.trainer.state.global_step:
        return
    path, options, leads_node = exposed.path, ours.options(), exposed.after_commit.leads_node
    with saver.exclusively(_CALL), begin_save(_CALL, path, options, alone=False) as save:
        with save.team.waiting_for_disk():
            repair = save.team.lead(lambda: exposed.committed and repair_for(path, exposed.committed))
        if repair:
            apply_repair(save, repair, saver.describe(ours.run(weights_only=True), options), leads_node)
        if exposed.after_commit != _sparing_the_last(exposed.after_commit):
            prune(save.team, path, options.timeout, exposed.after_commit)


def _write_stock_files(ours: Hooked, model: Any, trial: Any, checkpointing: Checkpointing) -> FrameworkFiles:
    """Lets the stock method write its small files, into a run folder that holds only the staging folder."""
    staged, save_format, state = checkpointing.staged, checkpointing.save_format, ours.trainer.state
    team, best = staged.team, state.best_model_checkpoint
    with (
        staged.foreign_writes() as folder,
        patched(ours.shared, checkpointing=checkpointing),
        patched(ours.trainer, _get_output_dir=lambda trial: str(folder.parent)),
        patched(ours.trainer, _push_from_checkpoint=lambda folder: None),
    ):
        try:
            ours.stock._save_checkpoint(model, trial)
        finally:
            state.best_model_checkpoint = best
    if reason := save_format.why_stock_weights:
        check_stock_weights(staged, {"model": next(iter(save_format.described.models), None)}, reason)

    # Stock looked for the best checkpoint beside the staging folder.
    step, series = state.best_global_step, ours.series(trial)
    if step and team.lead(lambda: step == state.global_step or disk.exists(series.path(step))):
        state.best_model_checkpoint = _as_stock_names(ours, series.path(step), trial)
    weights_folder = team.decide(checkpointing.folder, lambda folders: folders[0])
    if team.rank == 0:
        state.save_to_json(str(folder / TRAINER_STATE))
    following = ours.shared.following
    return FrameworkFiles(
        [weights_folder],
        only_model=bool(ours.args.save_only_model),
        global_step=state.global_step,
        pacing=following.course.record_at(state.global_step) if following else None,
    )


def _as_stock_names(ours: Hooked, path: Path, trial: Any) -> str:
    """Under output_dir as the user wrote it, which may be relative."""
    if not disk.traits(path).has_real_paths:
        return str(path)
    return str(Path(ours.trainer._get_output_dir(trial=trial), path.name))


def save_optimizer_and_scheduler(ours: Hooked, output_dir: str) -> None:
    checkpointing = ours.shared.checkpointing
    if checkpointing is None:
        ours.stock._save_optimizer_and_scheduler(output_dir)
    elif checkpointing.save_format.kind is StateKind.STOCK:
        with engines_writing([ours.trainer.model_wrapped], checkpointing.save_format.described.run.engine):
            ours.stock._save_optimizer_and_scheduler(output_dir)


def save_rng_state(ours: Hooked, output_dir: str) -> None:
    ours.stock._save_rng_state(output_dir)
    note_device(Path(output_dir, rng_file(ours.args.process_index, ours.args.world_size)))


def _sparing_the_last(after_commit: AfterCommit) -> AfterCommit:
    """A kill while a callback rewrites the new checkpoint must leave another to resume from."""
    limit = after_commit.limit and max(after_commit.limit, 2)
    return replace(after_commit, limit=limit, keep_state=after_commit.keep_state and max(after_commit.keep_state, 2))
