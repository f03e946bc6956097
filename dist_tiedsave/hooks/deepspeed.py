"""Takes over save_checkpoint, load_checkpoint and save_16bit_model of one DeepSpeed engine."""

from __future__ import annotations

import functools
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat import checkpoint_writers
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.options import ANY_SIZE
from dist_tiedsave.foreign.stock_folder import deepspeed_tag, front_end_of
from dist_tiedsave.foreign.zero import ZeroFiles, client_state_in
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.hooks.stock_load import deepspeed_setup
from dist_tiedsave.pipeline.export.beside_adapter import refuse_wrong_pair
from dist_tiedsave.pipeline.export.weights import choose_export, model_contents
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock_save, real_folder
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.pipeline.save.after_commit import LATEST, AfterCommit
from dist_tiedsave.pipeline.save.phases import begin_save, finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training import roles
from dist_tiedsave.training.resume.from_stock import StockLoad, as_portable
from dist_tiedsave.training.resume.restore import check_native, restore, saved_progress, warn_if_weights_only
from dist_tiedsave.training.resume.search import Resumable, find
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.save.fallback import choose_format
from dist_tiedsave.training.save.live_values import note_infinite_weights
from dist_tiedsave.training.save.saver import FrameworkFiles, Saver
from dist_tiedsave.training.state.stateful import CLIENT_STATE, ClientState
from dist_tiedsave.transfer.team import Team

_WEIGHTS_FILE = "pytorch_model.bin"
# The tag under which stock save_state has the engine save. Scripts load it to get their client_state.
_ACCELERATES_TAG = "pytorch_model"
_STOCK_FILES = re.compile(r".*_(model|optim)_states\.pt")
_unpickle = functools.partial(torch.load, map_location="cpu", weights_only=False)


def take_over(engine: Any, saver: Saver) -> Handle:
    handle, ours = Handle(engine, saver), _Registered(engine, saver)
    for name in ("save_checkpoint", "load_checkpoint", "save_16bit_model"):
        handle.patch(engine, name, getattr(ours, name))
    take_over_save_pretrained(handle, engine, saver.options)
    note_infinite_weights([engine])
    return handle


@dataclass
class _Registered:
    """A checkpoint is the folder of one tag. As in stock, it holds no RNG state."""

    engine: Any
    saver: Saver

    def save_checkpoint(
        self,
        save_dir: str,
        tag: object = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        engine, saver = self.engine, self.saver
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        root, client = as_path(save_dir), ClientState({} if client_state is None else client_state)
        options = replace(saver.options, trainable_only=True) if exclude_frozen_parameters else saver.options
        path = as_path(root / tag)
        with saver.exclusively("save_checkpoint"):
            described = saver.describe_on_all("save_checkpoint", path, self._run({CLIENT_STATE: client}), options)
            if reason := checkpoint_writers.state_of_its_own(engine):
                described = replace(described, native=described.native or reason)
            with saver.begin("save_checkpoint", path, described) as (staged, save_format):
                if save_format.native:
                    staged.team.barrier()  # no rank should enter the engine's collectives unless all will
                    with staged.foreign_writes() as folder, engines_writing([engine], described.run.engine):
                        type(engine).save_checkpoint(
                            engine, str(folder.parent), folder.name, client.values, False, exclude_frozen_parameters
                        )
                leads_node = engine.local_rank == 0 if engine.use_node_local_storage() else None
                after_commit = AfterCommit(leads_node, latest=(root / LATEST, tag) if save_latest else None)
                host = FrameworkFiles(stock_names=_STOCK_FILES, global_step=engine.global_steps)
                saver.finish(staged, save_format, host, after_commit)
        return True

    def load_checkpoint(
        self,
        load_dir: str,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, Any]:
        engine, root = self.engine, as_path(load_dir)
        flags = (load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn)
        with self.saver.exclusively("load_checkpoint"), self.saver.loading("load_checkpoint", root) as team:
            found = self._find(team, root, tag, only_weights=load_module_only, has_own_loader=bool(custom_load_fn))
            if found is None and not disk.traits(root).has_real_paths:
                return self._stock_load_from_copy(team, root, tag, flags)
            if found is None:
                with team.foreign_reads():
                    return _stock_load(engine, load_dir, tag, flags)
            assert found.state
            client = ClientState(team.lead(lambda: _stock_client_state(found.path)) if found.translated else {})
            run = self._run({CLIENT_STATE: client} if CLIENT_STATE in (found.state.objects or ()) else {})
            check_native(found, run, team.size)
            warn_if_weights_only(team, found)
            with tempfile.TemporaryDirectory() as scratch:
                files = found.local_files(team, Path(scratch))
                if found.stock_loads_weights:
                    team.barrier()
                    with team.foreign_reads():
                        loaded = _stock_load(engine, str(files.parent), files.name, flags)
                    found.opened.confirm_unchanged(team)
                    self.saver.begin_run(run, found)
                    is_copy = not disk.traits(root).has_real_paths
                    return (str(found.path), loaded[1]) if loaded[0] and is_copy else loaded
                if custom_load_fn is not None:
                    raise UsageError(
                        f"custom_load_fn needs DeepSpeed's own files, and {found.path} is portable. "
                        "Save with register(engine, native=True), or use load_module_strict=False."
                    )
                # Stock takes the master weights also where it leaves out the rest of the optimizer's state.
                masters_of = [] if load_module_only else run.real_optimizers()
                if load_module_only or not load_optimizer_states:
                    run = replace(run, optimizers=None)
                if load_module_only or not load_lr_scheduler_states:
                    run = replace(run, schedules=None)
                restored = restore(team, found, run, files, _unpickle, strict=load_module_strict, masters_of=masters_of)
                restored.load_objects()
                steps, samples = saved_progress(found, files)
                found.opened.confirm_unchanged(team)
            self.saver.begin_run(run, found)
            if not load_module_only:  # also where the optimizer state is left out
                engine.global_steps, engine.global_samples = steps, samples or engine.global_samples
            return str(found.path), {"global_samples": engine.global_samples, **client.values}

    def _stock_load_from_copy(
        self, team: Team, root: Path, tag: object, flags: tuple[Any, ...]
    ) -> tuple[str | None, Any]:
        """Where there is no such tag, stock is left to say so in its own way. Collective."""
        latest = root / ("latest_universal" if self.engine.load_universal_checkpoint() else LATEST)
        name = team.lead(lambda: _tag_in(latest) if tag is None else str(tag))
        folder = None if name is None else root / name
        with tempfile.TemporaryDirectory() as scratch:
            if folder and team.lead(functools.partial(disk.is_folder, folder)):
                name = real_folder(team, folder, Path(scratch)).name
            with team.foreign_reads():
                path, client_state = _stock_load(self.engine, scratch, name, flags)
        return path and path.replace(scratch, str(root), 1), client_state

    def _find(
        self, team: Team, root: Path, tag: object, *, only_weights: bool, has_own_loader: bool
    ) -> Resumable | None:
        """None if it is for the stock code to find or miss. Collective."""
        if self.engine.load_universal_checkpoint():
            return None
        name = team.lead(lambda: _checkpoint_in(root, tag, stock_too=not has_own_loader))
        if name is None:
            return None
        stock = StockLoad(deepspeed_setup(self.engine.config, "deepspeed", team.size), only_weights=only_weights)
        found = as_portable(team, find(team, root / name, Series(root, "global_step", MANIFEST)), stock)
        return found if found.state else None

    def save_16bit_model(
        self, save_dir: str, save_filename: str = _WEIGHTS_FILE, exclude_frozen_parameters: bool = False
    ) -> bool:
        """Scripts go on to torch.load the file that stock writes, so that is written too, wherever stock can."""
        engine, path = self.engine, as_path(save_dir)
        stock = functools.partial(
            type(engine).save_16bit_model, engine, exclude_frozen_parameters=exclude_frozen_parameters
        )

        def leave_to_stock() -> bool:
            with folder_for_stock_save(save_dir, self.saver.options) as folder:
                return bool(stock(str(folder), save_filename))

        if save_filename not in (_WEIGHTS_FILE, "model.safetensors"):
            return leave_to_stock()  # ours would replace the model that the folder is of
        options = replace(self.saver.options, trainable_only=exclude_frozen_parameters)
        if save_filename != _WEIGHTS_FILE:
            options = replace(options, for_stock_loader=True, one_file_up_to=ANY_SIZE)
        described = self.saver.describe(replace(self._run({}), optimizers=None, schedules=None), options)
        with begin_save("save_16bit_model", path, options, alone=False) as save:
            reason = choose_format(save.team, described).stock_weights
            if reason is None:
                weights = choose_export(described.models[0], options)
                contents = model_contents(save.team, weights, options)
                refuse_wrong_pair(save.team, weights, path)
                staged = begin_staging(save)
                if save_filename == _WEIGHTS_FILE:
                    with staged.foreign_writes() as folder, engines_writing([engine], described.run.engine):
                        stock(str(folder))
                finish(plan_files(staged, contents), AfterCommit())
                return True
        warn_once(f"save_16bit_model goes to the stock code, because {reason}.")
        return leave_to_stock()

    def _run(self, objects: dict[str, Any]) -> Run:
        return replace(roles.run_of({"model": self.engine}, "deepspeed"), objects=objects, names=None)


def _checkpoint_in(root: Path, tag: object, *, stock_too: bool) -> str | None:
    """Where the checkpoint is, relative to `root`. One of another front end has no tag, so it may be `root` itself."""
    tag = _tag_in(root / LATEST) if tag is None else tag
    name = "." if tag is None else str(tag)
    if name == _ACCELERATES_TAG and not disk.is_folder(root / name):
        name = "."
    if not disk.is_folder(root / name):
        return None
    if open_folder(root / name).has_run_state:
        return name
    if not stock_too:
        return None
    # Trainer and Accelerate keep the scheduler beside the folder of the tag.
    if front_end_of(root) in ("trainer", "accelerate") and (tag is None or deepspeed_tag(root) == root / name):
        return "."
    return name if tag is not None and deepspeed_tag(root / name) == root / name else None


def _tag_in(latest: Path) -> str | None:
    return disk.read_bytes(latest).decode("utf-8-sig").strip() if disk.is_file(latest) else None


def _stock_client_state(path: Path) -> dict[str, Any]:
    """It is unpickled in full, as in stock."""
    tag = deepspeed_tag(path)
    if tag is None:
        return {}
    with local.copy_of(ZeroFiles(tag).first) as real_path:
        return client_state_in(_unpickle(real_path, mmap=True))


def _stock_load(engine: Any, load_dir: str, tag: object, flags: tuple[Any, ...]) -> tuple[str | None, Any]:
    with users_code():
        loaded: tuple[str | None, Any] = type(engine).load_checkpoint(engine, load_dir, tag, *flags)
    return loaded
