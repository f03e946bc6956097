"""Takes over save_state, load_state and save_model of one Accelerator.

Accelerate's hooks cannot replace an engine's files or commit a folder, so the methods are wrapped.
The stock ones still write and read Accelerate's small files, with the models and optimizers hidden.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.export import export
from dist_tiedsave.checkpoint.load import loading
from dist_tiedsave.checkpoint.mirror import mirror
from dist_tiedsave.checkpoint.resume import Found, check_native, find, restore, seed_new_rank
from dist_tiedsave.checkpoint.save import save
from dist_tiedsave.checkpoint.schedulers import Schedule
from dist_tiedsave.checkpoint.state import Run, State, default_folders, describe_run
from dist_tiedsave.core.errors import MismatchError, UnsupportedError, UsageError, our_errors
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks import rank_files
from dist_tiedsave.hooks.bare import LoadHook, SaveHook
from dist_tiedsave.hooks.handle import Handle, patched
from dist_tiedsave.hooks.native import engine_name, write_errors_deferred
from dist_tiedsave.hooks.prepare import watch_prepare
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import RANK_FILES, Series
from dist_tiedsave.transfer.team import Team, meet

_SEAMS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "_save_model_state_pre_hook")
# What stock save_state writes. Left beside a newer checkpoint, a stock load would mix the two.
_STOCK_FILES = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|model_\d+\.safetensors|scaler\.pt|latest|zero_to_\w+\.py"
    r"|pytorch_model(_fsdp)?(_\d+)?|pytorch_model_fsdp(_\d+)?\.bin|optimizer_\d+"
    r"|(custom_checkpoint|random_states)_\d+\.pkl|tiedsave\.rank\d+\.json"
)


def take_over(accelerator: Any, options: Options, *, native: bool, in_background: bool) -> Handle:
    if absent := [name for name in _SEAMS if not hasattr(accelerator, name)]:
        raise UnsupportedError(f"This version of Accelerate has no Accelerator.{absent[0]}. Install a tested version.")
    if accelerator.distributed_type.value in ("MEGATRON_LM", "XLA"):
        raise UnsupportedError(f"{accelerator.distributed_type.value} is not supported. Use the stock save_state.")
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
            with patched(accelerator, _save_model_state_pre_hook=self._hooks("save")):
                return Path(type(accelerator).save_state(accelerator, output_dir, False, **kwargs))
        series = self._series()
        path = series.path(project.iteration) if project.automatic_checkpoint_naming else as_path(output_dir or "")
        if not accelerator.sync_gradients:
            warn_once("save_state was called between two optimizer steps. The gradients so far are not saved.")
        run = self._run()
        try:
            with our_errors():
                state = describe_run(run, self.options, native=self.native)
        except Exception:
            with meet("save_state", path.name, self.options.timeout, alone=run.engine == "plain"):
                raise
        each_node = project.save_on_each_node and accelerator.num_processes > 1
        alone = not (state.needs_all_ranks or each_node)

        def then(team: Team) -> None:
            if each_node:
                mirror(team, path, self.options.timeout, leads_node=accelerator.is_local_main_process)
            for turn in (team.rank == 0, team.rank > 0 and each_node and accelerator.is_local_main_process):
                if turn and project.automatic_checkpoint_naming:
                    series.prune(path, project.total_limit)
                team.barrier()

        if alone and not accelerator.is_main_process:
            self._add_rank_files(path, run)
        else:
            compose = lambda draft: self._compose(draft, state, alone, kwargs)  # noqa: E731
            save("save_state", path, self.options, compose, alone=alone, in_background=self.in_background, then=then)
        self.skipped.discard(path)
        project.iteration += 1
        return path

    def _compose(self, draft: Draft, state: State, alone: bool, kwargs: dict[str, Any]) -> Contents:
        accelerator, team = self.accelerator, draft.team
        if team.rank == 0 and self._is_taken(draft.path):
            raise UsageError(
                f"{draft.path} already exists. Call load_state() first, which goes on from the newest checkpoint, "
                "or set accelerator.project_configuration.iteration."
            )
        state.settle(team)
        folder = draft.folder
        hidden: dict[str, list[Any]] = {}
        if state.native is None:
            hidden = {"_models": [], "_optimizers": [], "_schedulers": []}
        elif state.run.engine == "plain":
            hidden = {"_models": []}
        with self._stock(_save_model_state_pre_hook={}, **hidden), write_errors_deferred(state.run.models):
            type(accelerator).save_state(accelerator, str(folder), **({} if hidden else kwargs))
        team.barrier()  # a hook may start a collective, which no rank should enter unless all will
        folders, state_dicts = self._run_save_hooks(folder, state.run)
        contents = state.contents(team, state_dicts, folders)
        assert contents.state is not None
        contents.state |= {"step": accelerator.step, "stamp": rank_files.stamp(state.run) if alone else None}
        contents.replaces = _STOCK_FILES
        contents.spares = RANK_FILES if alone and accelerator.num_processes > 1 else None
        return contents

    def _add_rank_files(self, path: Path, run: Run) -> None:
        accelerator = self.accelerator
        with our_errors(), tempfile.TemporaryDirectory() as scratch:
            with self._stock(_save_model_state_pre_hook={}, _models=[], _optimizers=[], _schedulers=[]):
                type(accelerator).save_state(accelerator, scratch)
            own = path / rank_files.rng_file(accelerator.process_index)
            if own.exists() and self._is_taken(path):
                return  # rank 0 refuses this save
            rank_files.add(Path(scratch), path, accelerator.process_index, rank_files.stamp(run))
            self._run_save_hooks(path, run)

    def _is_taken(self, path: Path) -> bool:
        automatic = self.accelerator.project_configuration.automatic_checkpoint_naming
        return automatic and path not in self.skipped and self._series().fault(path) is None

    def _run_save_hooks(self, folder: Path, run: Run) -> tuple[list[str | None], dict[int, Any]]:
        """Calls the user's hooks as stock does. Returns where each model goes, and the weights that they changed."""
        folders: list[str | None] = [*default_folders(len(run.models))]
        hooks = self._hooks("save").values()
        if not hooks:
            return folders, {}
        given = [model.state_dict() for model in run.models] if run.engine == "plain" else []
        weights, before = list(given), [dict(state_dict) for state_dict in given]
        for hook in hooks:
            hook(self.accelerator._models, weights, str(folder))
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

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        accelerator, project = self.accelerator, self.accelerator.project_configuration
        if input_dir is None and not project.automatic_checkpoint_naming:
            raise UsageError("Give load_state a folder, or turn on automatic_checkpoint_naming.")
        path, series = None if input_dir is None else as_path(input_dir), self._series()

        def stock(folder: Path, **hidden: Any) -> None:
            with patched(accelerator, **hidden):
                type(accelerator).load_state(accelerator, str(folder), load_kwargs, **kwargs)

        with loading("load_state", path or series.parent, self.options.timeout) as team:
            found = find(team, path, series)
            if found.state is not None:
                with tempfile.TemporaryDirectory() as scratch:
                    self._restore(team, found, Path(scratch), stock, strict=kwargs.get("strict", True))
            if project.automatic_checkpoint_naming and series.number(found.path) is not None:
                self.skipped = set(found.skipped)
                project.iteration = team.lead(lambda: series.next_number(found.skipped))
        if found.state is None:
            stock(found.path)

    def _restore(self, team: Team, found: Found, scratch: Path, stock: Callable[..., None], *, strict: bool) -> None:
        accelerator, state, run, rank = self.accelerator, found.state, self._run(), team.rank
        assert state
        own_files = (rank_files.rng_file(rank), rank_files.stamp_file(rank))
        files = found.opened.local_files(
            team, scratch, lambda name: name in own_files or not (found.in_a_set(name) or RANK_FILES.fullmatch(name))
        )
        customs = [path for path in files.iterdir() if re.fullmatch(r"custom_checkpoint_\d+\.pkl", path.name)]
        if len(customs) != len(accelerator._custom_objects):
            raise MismatchError(
                f"{found.path} has {len(customs)} objects from register_for_checkpointing, and this run has "
                f"{len(accelerator._custom_objects)}. Nothing was loaded. Register the same ones."
            )
        hidden: dict[str, Any] = {"_load_model_state_pre_hook": self._hooks("load")}
        if state["native"]:
            check_native(found, run, team.size)
        if not state["native"] or run.engine == "plain":
            models = list(run.models) if run.engine == "plain" else []
            for hook in self._hooks("load").values():
                hook(models, str(files))
            taken = [
                i for i, model in enumerate(run.models) if run.engine == "plain" and not any(model is m for m in models)
            ]
            restore(team, found, run, files, skip=taken, strict=strict)
            hidden = {"_load_model_state_pre_hook": {}, "_models": []}
        if not state["native"]:
            hidden |= {"_optimizers": [], "_schedulers": []}
        if not (files / "scaler.pt").exists():
            hidden["scaler"] = None
        team.barrier()
        has_rng = rank_files.make_ready(found, files, rank)
        stock(files, **hidden)
        if not has_rng:
            seed_new_rank(files / rank_files.rng_file(0), rank)
        accelerator.step = state.get("step", 0)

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
        each_node = accelerator.project_configuration.save_on_each_node
        export(
            model, as_path(save_directory), options, leads_node=accelerator.is_local_main_process if each_node else None
        )

    def end_training(self) -> None:
        try:
            background.wait()
        finally:
            type(self.accelerator).end_training(self.accelerator)

    def _series(self) -> Series:
        return Series(
            as_path(self.accelerator.project_dir or ".") / "checkpoints", "checkpoint_", rank_files.rng_file(0)
        )

    def _hooks(self, kind: str) -> dict[int, Any]:
        """The user's hooks. Ours would do again what `register` does."""
        hooks = getattr(self.accelerator, f"_{kind}_model_state_pre_hook")
        return {key: hook for key, hook in hooks.items() if not isinstance(hook, (SaveHook, LoadHook))}

    @contextmanager
    def _stock(self, **hidden: Any) -> Iterator[None]:
        """Has stock save_state write into the folder that it is given, and delete and count nothing."""
        project = self.accelerator.project_configuration
        with (
            patched(self.accelerator, **hidden),
            patched(project, automatic_checkpoint_naming=False, save_on_each_node=False, iteration=project.iteration),
        ):
            yield

    def _run(self) -> Run:
        accelerator = self.accelerator
        prepared = [(wrapper.scheduler, wrapper) for wrapper in accelerator._schedulers]
        # A scheduler from the DeepSpeed config is the engine's, whether or not Accelerate was told of it.
        own = (vars(model).get("lr_scheduler") for model in accelerator._models if hasattr(model, "global_samples"))
        prepared += [(s, None) for s in own if s is not None and not any(s is other for other, _ in prepared)]
        schedules = []
        for index, (scheduler, wrapper) in enumerate(prepared):
            per_process = type(wrapper).__name__ == "AcceleratedScheduler" and wrapper.step_with_optimizer
            paced = wrapper if per_process and not wrapper.split_batches else None
            schedules.append(
                Schedule(f"{numbered('scheduler', index)}.bin", scheduler, paced, accelerator.num_processes)
            )
        return Run(
            list(accelerator._models),
            list(accelerator._optimizers),
            schedules,
            engine_name(accelerator),
            self._batch_size(),
            accelerator.scaler,
        )

    def _batch_size(self) -> int | None:
        try:
            return int(self.accelerator._dataloaders[0].total_batch_size * self.accelerator.gradient_accumulation_steps)
        except (IndexError, AttributeError, TypeError):
            return None
