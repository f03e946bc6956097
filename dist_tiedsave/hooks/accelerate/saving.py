"""save_state into one folder."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.stock_weights import check_stock_weights
from dist_tiedsave.compat.accelerate import as_attributes, held
from dist_tiedsave.core.errors import UsageError, as_ours, our_errors
from dist_tiedsave.core.names import numbered
from dist_tiedsave.engines.model import Model
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.live import series_of, users_hooks
from dist_tiedsave.hooks.device_rng import note_device
from dist_tiedsave.hooks.handle import patched
from dist_tiedsave.hooks.native import engines_writing
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit import Staging
from dist_tiedsave.storage.manifest import MANIFEST
from dist_tiedsave.storage.run_state import PLAIN
from dist_tiedsave.training.run import Run, model_folders
from dist_tiedsave.training.rungs import DescribedRun, Rung
from dist_tiedsave.training.saver import HostFiles, Saver, Target
from dist_tiedsave.transfer.guests import Invitation, Occasion, find_invitation
from dist_tiedsave.transfer.team import meet

_STOCK_FILES = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|model_\d+\.safetensors|scaler\.pt|latest|zero_to_\w+\.py"
    r"|pytorch_model(_fsdp)?(_\d+)?|pytorch_model_fsdp(_\d+)?\.bin|optimizer_\d+"
    r"|(custom_checkpoint|random_states)_\d+\.pkl|tiedsave\.rank\d+\.json"
)
_SMALL_FILES_ONLY = ("models", "optimizers", "schedulers")


@dataclass(frozen=True)
class Request:
    """One call of save_state."""

    accelerator: Any
    path: Path
    described: DescribedRun
    # For DeepSpeed's save_checkpoint.
    engine_kwargs: dict[str, Any]
    may_overwrite: bool


def save_together(saver: Saver, request: Request) -> None:
    """Collective."""
    saver.save(_target(request), request.described, functools.partial(_write_host_files, request, None))


def save_on_rank_0(saver: Saver, request: Request) -> None:
    """Where rank 0 holds everything. The other ranks need not call it, and if they do they add their own files."""
    accelerator, timeout = request.accelerator, request.described.options.timeout
    occasion = None
    if accelerator.num_processes > 1:
        occasion = Occasion.now(request.path.name, rank_files.stamp(request.described.run))
    if occasion and not accelerator.is_main_process:
        with our_errors():
            _visit(request, occasion)
        return
    invitation = Invitation(occasion, timeout) if occasion else None
    write_host_files = functools.partial(_write_host_files, request, invitation)
    ended = invitation.end if invitation else None
    saver.save(_target(request), request.described, write_host_files, alone=True, ended=ended)


def _target(request: Request) -> Target:
    accelerator = request.accelerator
    project = accelerator.project_configuration
    series = series_of(accelerator) if project.automatic_checkpoint_naming else None
    each_node = project.save_on_each_node and accelerator.num_processes > 1
    leads_node = accelerator.is_local_main_process if each_node else None
    return Target("save_state", request.path, series, project.total_limit, leads_node)


def _write_host_files(request: Request, invitation: Invitation | None, draft: Draft, rung: Rung) -> HostFiles:
    accelerator, run = request.accelerator, request.described.run
    if draft.team.rank == 0 and not request.may_overwrite and series_of(accelerator).fault(request.path) is None:
        raise UsageError(
            f"{request.path} already exists. Call load_state() first, which goes on from the newest checkpoint, "
            "or set accelerator.project_configuration.iteration."
        )
    hooks = _Hooks(accelerator, run, draft, invitation)
    if rung.stock_weights and run.engine == PLAIN:
        # Stock takes the weights that it writes from the hooks' hands, so they run in the middle of its call.
        with draft.foreign_writes() as folder:
            _call_stock(accelerator, folder, _hidden(rung), {}, hook=hooks.call)
    else:
        with draft.foreign_writes() as folder:
            with engines_writing(run.models):
                _call_stock(accelerator, folder, _hidden(rung), request.engine_kwargs)
            hooks.call(held(accelerator, "models"), _weights_for_hooks(accelerator, run), str(folder))
    if rung.stock_weights:
        models: Sequence[Model | None] = request.described.models or [None for _ in run.models]
        kept = [model for model, folder in zip(models, hooks.folders, strict=True) if folder is not None]
        by_stem = {numbered("model", index): model for index, model in enumerate(kept)}
        check_stock_weights(draft, by_stem, rung.stock_weights)

    stamp = None
    if invitation:
        rng_states = invitation.close()
        for rank, data in rng_states.items():
            (draft.folder / rank_files.rng_file(rank)).write_bytes(data)
        if len(rng_states) < accelerator.num_processes - 1:
            stamp = rank_files.stamp(run)
    return HostFiles(hooks.folders, hooks.changed, _STOCK_FILES, step=accelerator.step, stamp=stamp)


def _hidden(rung: Rung) -> tuple[str, ...]:
    """The Accelerator's lists that the stock method must find empty, because we save what is in them."""
    stock_saves_weights = rung.stock_weights or (rung.native and rung.described.run.engine != PLAIN)
    models = () if stock_saves_weights else ("models",)
    return models if rung.stock_saves_optimizers else (*models, "optimizers", "schedulers")


def _visit(request: Request, occasion: Occasion) -> None:
    """Adds this rank's RNG state, and what its hooks write, to rank 0's save."""
    accelerator, path, rank = request.accelerator, request.path, request.accelerator.process_index
    timeout = request.described.options.timeout
    background.wait()
    with tempfile.TemporaryDirectory() as scratch:
        _call_stock(accelerator, Path(scratch), _SMALL_FILES_ONLY, {})
        rng_state = Path(scratch, rank_files.rng_file(rank)).read_bytes()
    visit = find_invitation(occasion, timeout)
    place = visit.enter() if visit else None
    if visit and place:
        try:
            _run_hooks_as_guest(request, _draft_folder(path, place))
        except BaseException as error:
            visit.fail(str(as_ours(error)))
            raise
        visit.leave(rng_state)
    elif visit.was_committed() if visit else not (path / MANIFEST).exists():
        rank_files.add(rng_state, path, rank, occasion.stamp)
        _run_hooks_as_guest(request, path)


def _draft_folder(path: Path, place: list[str]) -> Path:
    """Rank 0's draft if this rank sees it. On a disk of its own, its files stay on this node, as in stock."""
    target, save_id = place
    for staging in (Staging(path, save_id), Staging(Path(target), save_id)):
        if staging.probe.exists():
            return staging.folder
    return path


def _run_hooks_as_guest(request: Request, folder: Path) -> None:
    accelerator, run = request.accelerator, request.described.run
    hooks = users_hooks(accelerator, "save_hooks").values()
    if not hooks:
        return
    folder.mkdir(parents=True, exist_ok=True)
    weights = _weights_for_hooks(accelerator, run)
    with (
        meet("save_state", folder.name, request.described.options.timeout, alone=True) as team,
        team.ticking_while(lambda: disk.size_under(folder)),
    ):
        for hook in hooks:
            hook(held(accelerator, "models"), weights, str(folder))


def _weights_for_hooks(accelerator: Any, run: Run) -> list[Any]:
    """Under DeepSpeed and FSDP, stock gives hooks an empty list."""
    if run.engine != PLAIN or not users_hooks(accelerator, "save_hooks"):
        return []
    return [model.state_dict() for model in run.models]


def _call_stock(accelerator: Any, folder: Path, hidden: tuple[str, ...], kwargs: Any, hook: Any = None) -> None:
    """Has stock save_state write into `folder`, and delete and count nothing. It calls no hook but `hook`."""
    project = accelerator.project_configuration
    with (
        patched(accelerator, **as_attributes(save_hooks={0: hook} if hook else {}, **{kind: [] for kind in hidden})),
        patched(project, automatic_checkpoint_naming=False, save_on_each_node=False, iteration=project.iteration),
    ):
        type(accelerator).save_state(accelerator, str(folder), **kwargs)
    note_device(folder / rank_files.rng_file(accelerator.process_index))


class _Hooks:
    """Calls the user's hooks as stock does, and notes what they did to the weights."""

    def __init__(self, accelerator: Any, run: Run, draft: Draft, invitation: Invitation | None) -> None:
        self._hooks = list(users_hooks(accelerator, "save_hooks").values())
        self._draft, self._invitation = draft, invitation
        # Where each model goes. None for one that a hook has taken.
        self.folders: list[str | None] = [*model_folders(len(run.models))]
        self.changed: dict[int, Any] = {}

    def call(self, models: list[Any], weights: list[Any], folder: str) -> None:
        # A hook may start a collective, which no rank should enter unless all will.
        self._draft.team.barrier()
        if self._invitation:
            self._invitation.admit([str(self._draft.staging.target), self._draft.staging.id])
        given, before = list(weights), [dict(state_dict) for state_dict in weights]
        for hook in self._hooks:
            hook(models, weights, folder)
        for index, state_dict in enumerate(given):
            now = next((other for other in weights if other is state_dict), None)
            if now is None and index < len(weights) and not any(weights[index] is other for other in given):
                now = weights[index]
            if now is None:
                self.folders[index] = None
            elif now.keys() != before[index].keys() or any(now[name] is not before[index][name] for name in now):
                self.changed[index] = now
