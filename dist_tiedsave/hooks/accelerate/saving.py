"""save_state into one folder."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

from dist_tiedsave.checkpoint.afterwards import copy_and_prune
from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.save import save
from dist_tiedsave.checkpoint.state import Run, State, default_folders, describe_run
from dist_tiedsave.core.errors import UsageError, our_errors
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.live import run_of, series_of, users_hooks
from dist_tiedsave.hooks.handle import patched
from dist_tiedsave.hooks.native import write_errors_deferred
from dist_tiedsave.storage.series import RANK_FILES
from dist_tiedsave.transfer.team import Team, meet

# What stock save_state writes. Left beside a newer checkpoint, a stock load would mix the two.
_STOCK_FILES = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|model_\d+\.safetensors|scaler\.pt|latest|zero_to_\w+\.py"
    r"|pytorch_model(_fsdp)?(_\d+)?|pytorch_model_fsdp(_\d+)?\.bin|optimizer_\d+"
    r"|(custom_checkpoint|random_states)_\d+\.pkl|tiedsave\.rank\d+\.json"
)
_SMALL_FILES_ONLY = ("_models", "_optimizers", "_schedulers")


def save_state(
    accelerator: Any,
    path: Path,
    options: Options,
    engine_kwargs: dict[str, Any],
    *,
    native: bool,
    in_background: bool,
    may_overwrite: bool,
) -> None:
    project, run, series = accelerator.project_configuration, run_of(accelerator), series_of(accelerator)
    try:
        with our_errors():
            state = describe_run(run, options, native=native)
    except Exception:
        with meet("save_state", path.name, options.timeout, alone=run.engine == "plain"):
            raise
    each_node = project.save_on_each_node and accelerator.num_processes > 1
    alone = not (state.needs_all_ranks or each_node)

    def is_taken() -> bool:
        return not may_overwrite and series.fault(path) is None

    if alone and not accelerator.is_main_process:
        # Rank 0 may have committed this very save already. Only an earlier one has this rank's file too.
        if not ((path / rank_files.rng_file(accelerator.process_index)).exists() and is_taken()):
            _add_rank_files(accelerator, path, run)
        return

    def compose(draft: Draft) -> Contents:
        if draft.team.rank == 0 and is_taken():
            raise UsageError(
                f"{path} already exists. Call load_state() first, which goes on from the newest checkpoint, "
                "or set accelerator.project_configuration.iteration."
            )
        contents = _compose(accelerator, draft, state, engine_kwargs)
        contents.add_state(step=accelerator.step, stamp=rank_files.stamp(run) if alone else None)
        contents.replaces = _STOCK_FILES
        contents.spares = RANK_FILES if alone and accelerator.num_processes > 1 else None
        return contents

    rotation = series if project.automatic_checkpoint_naming else None
    leads_node, limit = accelerator.is_local_main_process if each_node else None, project.total_limit

    def then(team: Team) -> None:
        copy_and_prune(team, path, options.timeout, leads_node, rotation, limit)

    save("save_state", path, options, compose, alone=alone, in_background=in_background, then=then)


def _compose(accelerator: Any, draft: Draft, state: State, engine_kwargs: dict[str, Any]) -> Contents:
    state.settle(draft.team)
    hidden = _SMALL_FILES_ONLY if state.native is None else ("_models",) if state.run.engine == "plain" else ()
    with draft.foreign_writes() as folder:
        with write_errors_deferred(state.run.models):
            _call_stock(accelerator, folder, hidden, {} if hidden else engine_kwargs)
        draft.team.barrier()  # a hook may start a collective, which no rank should enter unless all will
        folders, state_dicts = _run_hooks(accelerator, folder, state.run)
    return state.contents(draft.team, state_dicts, folders)


def _add_rank_files(accelerator: Any, path: Path, run: Run) -> None:
    with our_errors(), tempfile.TemporaryDirectory() as scratch:
        _call_stock(accelerator, Path(scratch), _SMALL_FILES_ONLY, {})
        rank_files.add(Path(scratch), path, accelerator.process_index, rank_files.stamp(run))
        _run_hooks(accelerator, path, run)


def _call_stock(accelerator: Any, folder: Path, hidden: tuple[str, ...], kwargs: dict[str, Any]) -> None:
    """Has stock save_state write into `folder`, and delete, count and call nothing."""
    project = accelerator.project_configuration
    with (
        patched(accelerator, _save_model_state_pre_hook={}, **{name: [] for name in hidden}),
        patched(project, automatic_checkpoint_naming=False, save_on_each_node=False, iteration=project.iteration),
    ):
        type(accelerator).save_state(accelerator, str(folder), **kwargs)


def _run_hooks(accelerator: Any, folder: Path, run: Run) -> tuple[list[str | None], dict[int, Any]]:
    """Calls the user's hooks as stock does. Returns where each model goes, and the weights that they changed."""
    folders: list[str | None] = [*default_folders(len(run.models))]
    hooks = users_hooks(accelerator, "save").values()
    given = [model.state_dict() for model in run.models] if hooks and run.engine == "plain" else []
    weights, before = list(given), [dict(state_dict) for state_dict in given]
    for hook in hooks:
        hook(accelerator._models, weights, str(folder))
    changed = {}
    for index, state_dict in enumerate(given):
        now = next((other for other in weights if other is state_dict), None)
        if now is None and index < len(weights) and not any(weights[index] is other for other in given):
            now = weights[index]
        if now is None:
            folders[index] = None
        elif now.keys() != before[index].keys() or any(now[name] is not before[index][name] for name in now):
            changed[index] = now
    return folders, changed
