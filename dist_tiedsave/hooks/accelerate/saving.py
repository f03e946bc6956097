"""save_state into one folder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.core.errors import StateDictError, TiedSaveError, UsageError, our_errors
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.model import DescribedModel, is_sharded
from dist_tiedsave.format.run_state import PLAIN, StateKind
from dist_tiedsave.hooks.accelerate import other_ranks, rank_files
from dist_tiedsave.hooks.accelerate.live import users_hooks
from dist_tiedsave.hooks.accelerate.stock import Hooks, call_stock, weights_for_hooks
from dist_tiedsave.hooks.deferred import listed_by_rank_0
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.pipeline.export.stock_weights import check_stock_weights
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.new_manifest import export_in
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.resume_copy import RESUME_COPY
from dist_tiedsave.storage.series import Series
from dist_tiedsave.storage.stock import holds_weights_of
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.save.fallback import DescribedRun, SaveFormat
from dist_tiedsave.training.save.saver import FrameworkFiles, Saver
from dist_tiedsave.training.state.stateful import CLIENT_STATE
from dist_tiedsave.transfer.arrival import Collector, Participants, ReplicatedSave, Who, deferred_exports, who_saves

# Scripts read Accelerate's pickles of their objects by name, so those are written too where they are small.
_SMALL_OBJECTS = 1 << 20


@dataclass(frozen=True)
class Request:
    """One call of save_state."""

    accelerator: Any
    path: Path
    described: DescribedRun
    # For DeepSpeed's save_checkpoint.
    engine_kwargs: dict[str, Any]
    may_overwrite: bool
    # The numbered checkpoints, if this is one of them.
    series: Series | None
    optimizer_steps: int | None


def describe_for_save(saver: Saver, accelerator: Any, path: Path, run: Run, options: Options) -> DescribedRun:
    """Describes the run. That is local unless it fails, and then the ranks that make this save hear of the error."""
    try:
        return saver.describe(run, options)
    except TiedSaveError as error:
        is_whole = not run.engine.may_shard and not any(map(is_sharded, run.models))
        each_node = accelerator.project_configuration.save_on_each_node
        if not is_whole or accelerator.num_processes == 1 or each_node:
            saver.fail_on_all(error, "save_state", path, options)
        call = ReplicatedSave(path.name, options.timeout, rank_files.stamp(run), failure=str(error))
        if who_saves(call).who is not Who.ALL_RANKS:
            raise
        saver.fail_on_all(StateDictError(str(error)), "save_state", path, options)


def save_state(saver: Saver, request: Request, *, together: bool) -> None:
    """Collective if `together`. Otherwise the save and its errors are rank 0's, and other ranks join if they call."""
    accelerator, described = request.accelerator, request.described
    if together or accelerator.num_processes == 1:
        _save(saver, request, Participants(Who.ALL_RANKS if together else Who.THIS_RANK))
        return
    path, timeout = request.path, described.options.timeout
    signature = other_ranks.signature(accelerator, path, described, in_background=saver.in_background)
    call = ReplicatedSave(path.name, timeout, rank_files.stamp(described.run), signature, wait_for_last_save=saver.wait)
    if accelerator.is_main_process:
        _save(saver, request, who_saves(call))
        return
    with our_errors():
        rng = other_ranks.rng_state(accelerator, timeout)
        participants = who_saves(call)
        if participants.contributor:
            other_ranks.contribute(participants.contributor, accelerator, path, described, rng, call.stamp)
            return
    try:
        _save(saver, request, participants, reports=False)
    except StateDictError:
        raise
    except TiedSaveError:
        pass  # rank 0 raises it


def _save(saver: Saver, request: Request, participants: Participants, *, reports: bool = True) -> None:
    accelerator, described = request.accelerator, request.described
    neighbours = request.path.parent if users_hooks(accelerator, "save_hooks") else None
    is_alone, collector = participants.who is Who.THIS_RANK, participants.collector
    beginning = saver.begin(
        "save_state", request.path, described, alone=is_alone, within=participants.in_progress, neighbours=neighbours
    )
    with beginning as (staged, save_format):
        if staged.team.rank == 0:
            _check_number(request, is_first=saver.lineage is None)
        hooks = _write_framework_files(request, staged, save_format, collector)
        stamp = None
        if collector and other_ranks.collect_files(collector, staged) < accelerator.num_processes - 1:
            stamp = rank_files.stamp(described.run)
        keeps_export = staged.team.lead(lambda: _stock_keeps_export(request.path, save_format))
        if keeps_export and hooks.folders[:1] == [""]:
            hooks.folders[0] = RESUME_COPY
        files = FrameworkFiles(
            hooks.folders,
            hooks.changed,
            keeps_export=keeps_export,
            step=accelerator.step,
            stamp=stamp,
            global_step=request.optimizer_steps,
        )
        saver.finish(staged, save_format, files, _after_commit(saver, accelerator, request.series), reports=reports)


def _stock_keeps_export(path: Path, save_format: SaveFormat) -> bool:
    """With an engine, stock writes no weights at the root. With none, it writes model.safetensors."""
    export = export_in(open_leniently(path))
    if save_format.described.run.engine != PLAIN:
        return bool(export)
    return bool(export) and save_format.is_portable and not any(holds_weights_of("model", name) for name in export)


def _after_commit(saver: Saver, accelerator: Any, series: Series | None) -> AfterCommit:
    project = accelerator.project_configuration
    each_node = project.save_on_each_node and accelerator.num_processes > 1
    leads_node = accelerator.is_local_main_process if each_node else None
    return saver.after_commit(series, project.total_limit, leads_node)


def _check_number(request: Request, *, is_first: bool) -> None:
    if request.series is None or request.may_overwrite:
        return
    if request.accelerator.project_configuration.total_limit and not is_first:
        return  # a second run has reached the number of an earlier one's checkpoint, which stock would have pruned
    if request.series.fault(request.path) is None:
        raise UsageError(
            f"{request.path} already exists. Call load_state() or the handle's resume() first, which go on from the "
            "newest checkpoint, or set accelerator.project_configuration.iteration."
        )


def _write_framework_files(
    request: Request, staged: StagedSave, save_format: SaveFormat, collector: Collector | None
) -> Hooks:
    """Has the stock save_state and the user's hooks write into the staging folder. Collective."""
    accelerator, run = request.accelerator, request.described.run

    def let_other_ranks_begin() -> None:
        if collector:
            other_ranks.request_files(collector, staged, request.described)

    hooks, hidden = Hooks(accelerator, run, staged, let_other_ranks_begin), _hidden(save_format)
    if staged.team.rank > 0:
        hidden = (*hidden, "loaders")  # stock has every rank write a stateful loader's state to one and the same file
    with staged.foreign_writes() as folder:
        if not save_format.has_our_weights and run.engine == PLAIN:
            # Stock writes the weights as the hooks leave them, so the hooks run in the middle of its call.
            call_stock(accelerator, folder, hidden, {}, hook=hooks.call)
        else:
            with nullcontext() if save_format.is_portable else engines_writing(run.models, run.engine):
                call_stock(accelerator, folder, hidden, request.engine_kwargs)
            with _exports_by_all_ranks(accelerator, staged):
                hooks.call(held(accelerator, "models"), weights_for_hooks(accelerator, run), str(folder))
        if staged.team.rank == 0:
            _write_stock_pickles(save_format, folder)
    if save_format.why_stock_weights:
        models: Sequence[DescribedModel | None] = request.described.models or [None for _ in run.models]
        kept = [model for model, place in zip(models, hooks.folders, strict=True) if place is not None]
        check_stock_weights(
            staged, {numbered("model", i): model for i, model in enumerate(kept)}, save_format.why_stock_weights
        )
    return hooks


@contextmanager
def _exports_by_all_ranks(accelerator: Any, staged: StagedSave) -> Iterator[None]:
    """Around the user's hooks. Those of diffusers' scripts call save_pretrained on the main process only."""
    models = list(held(accelerator, "models"))  # a hook may pop them
    # Whether this rank has hooks says nothing of the others: a script may register them on one alone.
    if staged.team.size == 1 or not any(map(is_sharded, models)):
        yield
        return
    with deferred_exports(takes_all=False) as deferred:
        yield
    staged.team.barrier()  # an export is a collective of its own, which no rank should enter unless all will
    for module, path, options in listed_by_rank_0(staged.team, deferred, models):
        export(module, path, options)


def _write_stock_pickles(save_format: SaveFormat, folder: Path) -> None:
    """Writes Accelerate's pickles of the registered objects: all or none, since the stock load counts them.

    A checkpoint in the engine's own format always has them, because it has to load without this package.
    """
    objects = [captured for captured in save_format.described.objects if captured.name != CLIENT_STATE]
    is_small = sum(tensor.nbytes for captured in objects for tensor in captured.tensors.values()) <= _SMALL_OBJECTS
    if not save_format.is_portable or (is_small and not any(captured.is_sharded for captured in objects)):
        for captured in objects:
            torch.save(captured.state, disk.real_path(folder / f"custom_checkpoint_{captured.name}.pkl"))


def _hidden(save_format: SaveFormat) -> tuple[str, ...]:
    """The Accelerator's lists that the stock method must find empty, because we save what is in them."""
    engine_saves_weights = not save_format.is_portable and save_format.described.run.engine != PLAIN
    models = ("models",) if save_format.has_our_weights and not engine_saves_weights else ()
    return models if save_format.kind is StateKind.STOCK else (*models, "optimizers", "schedulers")
