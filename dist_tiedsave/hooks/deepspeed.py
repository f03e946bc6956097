"""Takes over save_checkpoint, load_checkpoint and save_16bit_model of one DeepSpeed engine."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dist_tiedsave.compat.deepspeed import state_of_its_own
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.options import ANY_SIZE
from dist_tiedsave.foreign.stock_folder import deepspeed_tag, front_end_of
from dist_tiedsave.foreign.stock_load import StockLoad
from dist_tiedsave.foreign.zero import ZeroFiles, client_state_in
from dist_tiedsave.format.engine_files import LATEST
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.hooks.setup import deepspeed_parts, deepspeed_setup
from dist_tiedsave.hosts.deepspeed import DEEPSPEED
from dist_tiedsave.pipeline.export.beside_adapter import refuse_wrong_pair
from dist_tiedsave.pipeline.export.weights import choose_export, model_contents
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock_save, real_folder
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.phases import begin_save, finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training import roles
from dist_tiedsave.training.resume.decisions import Loader
from dist_tiedsave.training.resume.phases import OwnSteps, Resume
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.save.fallback import choose_format
from dist_tiedsave.training.save.live_values import note_infinite_weights
from dist_tiedsave.training.save.saver import FrameworkFiles, Saver
from dist_tiedsave.training.state import rng
from dist_tiedsave.training.state.stateful import CLIENT_STATE, ClientState
from dist_tiedsave.transfer.team import Team

_WEIGHTS_FILE = "pytorch_model.bin"
# The tag under which stock save_state has the engine save. Scripts load it to get their client_state.
_ACCELERATES_TAG = "pytorch_model"
_unpickle = functools.partial(torch.load, map_location="cpu", weights_only=False)


class _Flags(NamedTuple):
    """The arguments of load_checkpoint after the tag, in their order."""

    load_module_strict: bool
    load_optimizer_states: bool
    load_lr_scheduler_states: bool
    load_module_only: bool
    custom_load_fn: Any


def take_over(engine: Any, saver: Saver) -> Handle:
    handle, ours = Handle(engine, saver), _Registered(engine, saver)
    for name in ("save_checkpoint", "load_checkpoint", "save_16bit_model"):
        handle.patch(engine, name, getattr(ours, name))
    take_over_save_pretrained(handle, engine, saver.options)
    note_infinite_weights([engine])
    return handle


@dataclass
class _Registered:
    """A checkpoint is the folder of one tag."""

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
            if reason := state_of_its_own(engine):
                described = replace(described, why_not_portable=described.why_not_portable or reason)
            with saver.begin("save_checkpoint", path, described) as (staged, save_format):
                if not save_format.is_portable:
                    staged.team.barrier()  # no rank should enter the engine's collectives unless all will
                    with staged.foreign_writes() as folder, engines_writing([engine], described.run.engine):
                        type(engine).save_checkpoint(
                            engine, str(folder.parent), folder.name, client.values, False, exclude_frozen_parameters
                        )
                staged.write(*rng.own_file())
                leads_node = engine.local_rank == 0 if engine.use_node_local_storage() else None
                after_commit = AfterCommit(leads_node, latest=(root / LATEST, tag) if save_latest else None)
                files = FrameworkFiles(global_step=engine.global_steps)
                saver.finish(staged, save_format, files, after_commit)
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
        root = as_path(load_dir)
        flags = _Flags(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        with self.saver.exclusively("load_checkpoint"), self.saver.loading("load_checkpoint", root) as team:
            resume = self._open(team, root, tag, flags)
            if resume is None or resume.state is None:
                return self._leave_to_stock(team, load_dir, tag, flags)
            with resume:
                return self._load(team, resume, resume.state, flags)

    def _open(self, team: Team, root: Path, tag: object, flags: _Flags) -> Resume | None:
        """None if it is for the stock code to find or miss. Collective."""
        if self.engine.load_universal_checkpoint():
            return None
        name = team.lead(lambda: _checkpoint_in(root, tag, stock_too=not flags.custom_load_fn))
        if name is None:
            return None
        setup = deepspeed_setup(self.engine.config, DEEPSPEED, team.size)
        stock = StockLoad(setup, only_weights=flags.load_module_only, reads_any_front_end=True)
        return Resume.open(team, Series(root, DEEPSPEED), root / name, stock)

    def _load(self, team: Team, resume: Resume, state: RunState, flags: _Flags) -> tuple[str | None, Any]:
        engine, path = self.engine, resume.path
        client = ClientState(team.lead(lambda: _stock_client_state(path)) if resume.found.translated else {})
        run = self._run({CLIENT_STATE: client} if CLIENT_STATE in (state.objects or ()) else {})
        if flags.load_module_only:
            run = replace(run, fresh=frozenset({"rng"}))
        parts = replace(deepspeed_parts(**flags._asdict()), step=False, exact=flags.load_module_strict)
        resume.check(team, run, parts)
        if resume.found.loaders.weights is Loader.STOCK:
            team.barrier()
            with team.foreign_reads():
                loaded, client_state = _stock_load(engine, str(resume.files.parent), resume.files.name, flags)
            resume.finish(team, run, self.saver, OwnSteps())
            return (loaded if disk.traits(path).has_real_paths else loaded and str(path)), client_state
        if flags.custom_load_fn is not None:
            raise UsageError(
                f"custom_load_fn needs DeepSpeed's own files, and {path} is portable. "
                "Save with register(engine, native=True), or use load_module_strict=False."
            )

        def count_from(position: Position) -> None:
            if not flags.load_module_only:  # also where the optimizer state is left out
                engine.global_steps = position.step
                engine.global_samples = resume.steps_and_samples()[1] or engine.global_samples

        resume.fill(team, run, parts, _unpickle)
        resume.finish(team, run, self.saver, OwnSteps(count_from=count_from))
        return str(path), {"global_samples": engine.global_samples, **client.values}

    def _leave_to_stock(self, team: Team, load_dir: str, tag: object, flags: _Flags) -> tuple[str | None, Any]:
        """It gets a copy of what it cannot open. Where there is no such tag, it says so in its own way. Collective."""
        root = as_path(load_dir)
        if disk.traits(root).has_real_paths:
            with team.foreign_reads():
                return _stock_load(self.engine, load_dir, tag, flags)
        latest = root / ("latest_universal" if self.engine.load_universal_checkpoint() else LATEST)
        name = team.lead(lambda: _tag_in(latest) if tag is None else str(tag))
        folder = None if name is None else root / name
        with tempfile.TemporaryDirectory() as scratch:
            if folder and team.lead(functools.partial(disk.is_folder, folder)):
                name = real_folder(team, folder, Path(scratch)).name
            with team.foreign_reads():
                path, client_state = _stock_load(self.engine, scratch, name, flags)
        return path and path.replace(scratch, str(root), 1), client_state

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
            reason = choose_format(save.team, described).why_stock_weights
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
        return replace(roles.run_of({"model": self.engine}, DEEPSPEED), objects=objects, names=None)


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
    if front_end_of(root) not in (None, DEEPSPEED) and (tag is None or deepspeed_tag(root) == root / name):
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


def _stock_load(engine: Any, load_dir: str, tag: object, flags: _Flags) -> tuple[str | None, Any]:
    with users_code():
        loaded: tuple[str | None, Any] = type(engine).load_checkpoint(engine, load_dir, tag, *flags)
    return loaded
