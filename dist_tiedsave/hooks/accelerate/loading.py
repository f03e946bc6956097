"""Accelerate's part in a resume: the user's hooks, and the files that its own load_state reads."""

from __future__ import annotations

import functools
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import accelerate.accelerator
from accelerate.utils import load

from dist_tiedsave.compat.accelerate import as_attributes, held
from dist_tiedsave.compat.fsdp_optimizer_files import whole_optimizer_loads
from dist_tiedsave.compat.numpy import arrays_of_either_release
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.patches import patched
from dist_tiedsave.foreign.stock_load import StockLoad
from dist_tiedsave.format.run_state import PLAIN, RunState
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.bare import LoadHook
from dist_tiedsave.hooks.accelerate.live import users_hooks
from dist_tiedsave.hooks.accelerate.progress import Progress
from dist_tiedsave.hooks.accelerate.stock_schedules import match_schedules
from dist_tiedsave.hooks.device_rng import restore_own_generator
from dist_tiedsave.hooks.setup import deepspeed_parts, setup_of
from dist_tiedsave.hosts import saved_through
from dist_tiedsave.hosts.accelerate import ACCELERATE, RNG_FILES, rng_file
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.storage import disk
from dist_tiedsave.training.resume.decisions import Loader
from dist_tiedsave.training.resume.phases import OwnSteps, Resume
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.resume.restore import loading_more
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.training.state import rng, schedulers, stock_pickles
from dist_tiedsave.training.state.stateful import CLIENT_STATE
from dist_tiedsave.transfer.team import Team


def stock_load(accelerator: Any, run: Run, kwargs: dict[str, Any]) -> StockLoad:
    return StockLoad(
        setup_of(accelerator, ACCELERATE),
        model=run.models[0] if run.models else None,
        only_weights=bool(kwargs.get("load_module_only")),
        models=len(run.models),
    )


class Load:
    """One call of load_state, or of the handle's resume(), which also `moves_loaders`."""

    def __init__(
        self, resume: Resume, progress: Progress, run: Run, kwargs: dict[str, Any], *, moves_loaders: bool
    ) -> None:
        self._resume, self._progress, self._accelerator = resume, progress, progress.accelerator
        self._kwargs, self._moves_loaders = kwargs, moves_loaders
        if not moves_loaders:
            run = replace(run, loaders=(), waiting_places=None)  # load_state leaves them to the stock code
        if resume.state and resume.state.objects is None:
            run = replace(run, objects={})  # the stock code loads its pickles of them
        self._run = run
        # The generators as the stock code has set them from this rank's file.
        self._generators: dict[str, Any] | None = None
        self._is_new_rank = False
        # Of a stock checkpoint, the schedulers that are ours to load.
        self._repaced: list[schedulers.MatchedSchedule] = []

    def check_and_fill(self, team: Team) -> None:
        """Collective."""
        resume, kwargs = self._resume, self._kwargs
        parts = replace(deepspeed_parts(**kwargs), step=self._moves_loaders)
        resume.check(team, self._run, parts)
        if resume.state is None:
            self._repaced = match_schedules(team, self._run, resume.path, resume.files)
            return
        self._check_custom_objects(resume.state)
        team.barrier()  # a hook may start a collective, which no rank should enter unless all will
        taken = self._run_hooks(team) if resume.found.loaders.weights is Loader.OURS else []
        parts = replace(parts, strict=parts.strict and kwargs.get("strict", True), skipped_models=taken)
        unpickle = functools.partial(load, **{"map_location": "cpu", **(kwargs.get("load_kwargs") or {})})
        resume.fill(team, self._run, parts, unpickle)

    def load_stock_checkpoint(self) -> None:
        """Loads a folder of stock save_state, which `save_hook` may have had a hand in."""
        hooks = users_hooks(self._accelerator, "load_hooks")
        if self._resume.found.opened.manifest:
            hooks[-1] = LoadHook(self._accelerator)
        with ExitStack() as stack:
            for matched in self._repaced:
                stack.enter_context(patched(matched.schedule.wrapper, load_state_dict=lambda _: None))
            self._call_stock({"load_hooks": hooks, "loaders": []} if self._moves_loaders else {"load_hooks": hooks})
        self._generators = rng.all_states()

    def finish(self, team: Team, saver: Saver) -> Position:
        """Collective."""
        resume = self._resume
        own = OwnSteps(
            load_stock_files=functools.partial(self._load_stock_files if resume.state else self._repace, team),
            count_from=self._count_from,
            set_generators=functools.partial(self._set_generators, team.rank),
        )
        steps_in_stock = 0 if resume.state else self._progress.counter.own_steps()
        position = resume.finish(team, self._run, saver, own, steps_in_stock=steps_in_stock)
        if resume.state:
            self._accelerator.step = resume.state.step
        return position

    def _stock_pickles(self) -> int:
        """How many of the objects from register_for_checkpointing have a pickle of Accelerate's."""
        names = disk.names_in(self._resume.files)
        return sum(bool(re.fullmatch(r"custom_checkpoint_\d+\.pkl", name)) for name in names)

    def _check_custom_objects(self, state: RunState) -> None:
        """Stock compares the counts only after it has changed everything else."""
        saved = self._stock_pickles() if state.objects is None else len(set(state.objects) - {CLIENT_STATE})
        live = len(held(self._accelerator, "custom_objects"))
        if saved == live or saved_through(state) is not ACCELERATE:
            return
        if self._run.strict or state.objects is None:
            raise MismatchError(
                f"{self._resume.path} has {saved} objects from register_for_checkpointing, and this run has "
                f"{live}. Nothing was loaded. Register the same ones."
                + ("" if state.objects is None else " To leave the last ones out, give strict=False.")
            )

    def _run_hooks(self, team: Team) -> list[int]:
        """Stock gives hooks the models only where it would load them itself. Returns the numbers of those they take."""
        offered = list(self._run.models) if self._run.engine == PLAIN else []
        left = list(offered)
        with team.foreign_reads(), users_code():
            for hook in users_hooks(self._accelerator, "load_hooks").values():
                hook(left, str(self._resume.files))
        return [index for index, model in enumerate(offered) if not any(model is other for other in left)]

    def _load_stock_files(self, team: Team) -> None:
        resume = self._resume
        self._is_new_rank = not rank_files.make_ready(resume.found, resume.files, team.rank)
        team.barrier()
        with team.foreign_reads(), loading_more("Accelerate's own files", f"some or all of {resume.loaded_so_far()}"):
            self._call_stock(self._lists_for_stock())
        own_file = resume.files / rng_file(team.rank)
        if not self._is_new_rank and disk.exists(own_file):
            restore_own_generator(own_file, RNG_FILES.cuda_key, team.rank)
            self._generators = rng.all_states()

    def _lists_for_stock(self) -> dict[str, Any]:
        """What the stock code finds in place of the Accelerator's lists, so that it loads only what we do not."""
        accelerator, resume = self._accelerator, self._resume
        state, loaders, pickles = resume.state, resume.found.loaders, self._stock_pickles()
        assert state
        lists: dict[str, Any] = {"load_hooks": users_hooks(accelerator, "load_hooks")}
        if loaders.weights is not Loader.STOCK:
            lists = {"load_hooks": {}, "models": []}
        if loaders.optimizers is not Loader.STOCK:
            lists |= {"optimizers": [], "schedulers": []}
        # The stock code wants as many objects as there are pickles, whether or not we have use for them.
        customs = held(accelerator, "custom_objects") if state.objects is None else [None] * pickles
        lists["custom_objects"] = [_StandIn(custom, resume.loaded_so_far()) for custom in customs[:pickles]]
        if self._moves_loaders or "data" in self._run.fresh:
            lists["loaders"] = []  # or stock would give a stateful loader one rank's state
        return lists

    def _call_stock(self, lists: dict[str, Any]) -> None:
        accelerator, folder = self._accelerator, self._resume.files
        # A run in fp16 has a scaler, and stock would fail on a checkpoint from one that had none.
        scaler = accelerator.scaler if disk.exists(folder / "scaler.pt") else None
        with (
            patched(accelerator, scaler=scaler, **as_attributes(**lists)),
            users_code(),
            arrays_of_either_release(),
            whole_optimizer_loads(accelerate.accelerator),
            stock_pickles.readable(self._run, folder),
        ):
            type(accelerator).load_state(accelerator, str(folder), **self._kwargs)

    def _repace(self, team: Team) -> None:
        for matched in self._repaced:
            schedulers.restore(matched, say=team.rank == 0)

    def _count_from(self, position: Position) -> None:
        took_only_weights = self._resume.found.weights_only or self._kwargs.get("load_module_only")
        if self._moves_loaders or not took_only_weights:
            self._progress.counter.go_to(position.step)
            self._progress.knows_place = self._moves_loaders or position.step == 0 or "data" in self._run.fresh

    def _set_generators(self, rank: int) -> None:
        """Stock has set them along with its other files, and the steps since then may have drawn from them."""
        if self._is_new_rank:
            rng.seed_new_rank(self._resume.files / rng_file(0), rank)
        elif self._generators:
            rng.set_all_states(self._generators)


@dataclass(frozen=True)
class _StandIn:
    """Takes the stock pickle of an object from register_for_checkpointing. With no object, it drops it."""

    custom: Any
    loaded: str

    def load_state_dict(self, state: Any) -> None:
        if self.custom is not None:
            with loading_more(type(self.custom).__name__, self.loaded):
                self.custom.load_state_dict(state)
