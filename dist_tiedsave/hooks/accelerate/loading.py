"""load_state from a folder that has been found and verified."""

from __future__ import annotations

import functools
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import accelerate.accelerator
from accelerate.utils import load

from dist_tiedsave.compat.accelerate import CUDA_RNG_KEY, as_attributes, held
from dist_tiedsave.compat.fsdp_optimizer_files import whole_optimizer_loads
from dist_tiedsave.compat.numpy import arrays_of_either_release
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.rank_stamp import stamp_file
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.bare import LoadHook
from dist_tiedsave.hooks.accelerate.live import users_hooks
from dist_tiedsave.hooks.device_rng import restore_own_generator
from dist_tiedsave.hooks.stock_load import setup_of
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.staged import RANK_FILES
from dist_tiedsave.training.resume.from_stock import StockLoad
from dist_tiedsave.training.resume.position import Position, position_loaders, position_of
from dist_tiedsave.training.resume.restore import Restored, check_native, loading_more, restore, warn_if_weights_only
from dist_tiedsave.training.resume.search import Resumable
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state.rng import seed_new_rank
from dist_tiedsave.training.state.stateful import CLIENT_STATE
from dist_tiedsave.transfer.team import Team


def stock_load(accelerator: Any, run: Run, kwargs: dict[str, Any]) -> StockLoad:
    model = run.models[0] if run.models else None
    return StockLoad(setup_of(accelerator, "accelerate"), model, only_weights=bool(kwargs.get("load_module_only")))


def load_stock(accelerator: Any, found: Resumable, files: Path, kwargs: dict[str, Any]) -> None:
    """A folder of stock save_state, which `save_hook` may have had a hand in."""
    hooks = users_hooks(accelerator, "load_hooks") | ({-1: LoadHook(accelerator)} if found.opened.manifest else {})
    _call_stock(accelerator, files, {"load_hooks": hooks}, kwargs)


def load_ours(
    accelerator: Any, team: Team, found: Resumable, run: Run, kwargs: dict[str, Any], *, moves_loaders: bool
) -> Position:
    state = found.state
    assert state
    own = (rank_files.rng_file(team.rank), stamp_file(team.rank))

    def is_needed(name: str) -> bool:
        return name in own or not (found.is_read_by_pieces(name) or RANK_FILES.fullmatch(name))

    check_native(found, run, team.size)
    with tempfile.TemporaryDirectory() as scratch:
        files = found.opened.local_files(team, Path(scratch), is_needed)
        pickles = _count_custom_objects(accelerator, found, files, strict=run.strict)
        warn_if_weights_only(team, found)
        if state.objects is None:
            run = replace(run, objects={})  # the stock code loads its pickles of them
        team.barrier()  # a hook may start a collective, which no rank should enter unless all will
        # load_state leaves the loaders to the stock code, and reads no file of ours for them.
        restored = _restore(accelerator, team, found, run if moves_loaders else replace(run, loaders=()), files, kwargs)

        hidden: dict[str, Any] = {"load_hooks": users_hooks(accelerator, "load_hooks")}
        if not found.stock_loads_weights:
            hidden = {"load_hooks": {}, "models": []}
        if found.weights_only or not state.stock_loads_optimizers:
            hidden |= {"optimizers": [], "schedulers": []}
        # The stock code wants as many objects as there are pickles, whether or not we have use for them.
        customs = held(accelerator, "custom_objects") if state.objects is None else [None] * pickles
        hidden["custom_objects"] = [_StandIn(custom, restored.loaded) for custom in customs[:pickles]]
        if moves_loaders:
            position_loaders(found, files, run)
        if (moves_loaders and state.data) or "data" in run.fresh:
            hidden["loaders"] = []  # or stock would give a stateful loader one rank's state
        has_rng = rank_files.make_ready(found, files, team.rank)
        team.barrier()
        with team.foreign_reads(), loading_more("Accelerate's own files", f"some or all of {restored.loaded}"):
            _call_stock(accelerator, files, hidden, kwargs)
        if has_rng:
            restore_own_generator(files / rank_files.rng_file(team.rank), CUDA_RNG_KEY, team.rank)
        else:
            seed_new_rank(files / rank_files.rng_file(0), team.rank)
        restored.load_objects()
        position = position_of(found, files, run)
        found.opened.confirm_unchanged(team)
    accelerator.step = state.step
    return position


@dataclass(frozen=True)
class _StandIn:
    """Takes the stock pickle of an object from register_for_checkpointing. With no object, it drops it."""

    custom: Any
    loaded: str

    def load_state_dict(self, state: Any) -> None:
        if self.custom is not None:
            with loading_more(type(self.custom).__name__, self.loaded):
                self.custom.load_state_dict(state)


def _restore(accelerator: Any, team: Team, found: Resumable, run: Run, files: Path, kwargs: dict[str, Any]) -> Restored:
    taken = [] if found.stock_loads_weights else _run_hooks(accelerator, team, run, files)
    # The arguments of torch's load_state_dict and of DeepSpeed's load_checkpoint.
    strict = kwargs.get("strict", True) and kwargs.get("load_module_strict", True)
    masters_of = [] if kwargs.get("load_module_only") else run.real_optimizers()
    if kwargs.get("load_module_only") or not kwargs.get("load_optimizer_states", True):
        run = replace(run, optimizers=None)
    if kwargs.get("load_module_only") or not kwargs.get("load_lr_scheduler_states", True):
        run = replace(run, schedules=None)
    return restore(team, found, run, files, _unpickler(kwargs), skip=taken, strict=strict, masters_of=masters_of)


def _run_hooks(accelerator: Any, team: Team, run: Run, files: Path) -> list[int]:
    """Stock gives hooks the models only where it would load them itself. Returns the numbers of those they take."""
    offered = list(run.models) if run.engine == PLAIN else []
    left = list(offered)
    with team.foreign_reads(), users_code():
        for hook in users_hooks(accelerator, "load_hooks").values():
            hook(left, str(files))
    return [index for index, model in enumerate(offered) if not any(model is other for other in left)]


def _unpickler(kwargs: dict[str, Any]) -> Any:
    return functools.partial(load, **{"map_location": "cpu", **(kwargs.get("load_kwargs") or {})})


def _count_custom_objects(accelerator: Any, found: Resumable, files: Path, *, strict: bool) -> int:
    """Returns the number of stock pickles. Stock compares the counts only after it has changed everything else."""
    state = found.state
    assert state
    pickles = sum(bool(re.fullmatch(r"custom_checkpoint_\d+\.pkl", name)) for name in disk.names_in(files))
    saved = pickles if state.objects is None else len(set(state.objects) - {CLIENT_STATE})
    live = len(held(accelerator, "custom_objects"))
    if saved != live and state.saved_through == "accelerate" and (strict or state.objects is None):
        raise MismatchError(
            f"{found.path} has {saved} objects from register_for_checkpointing, and this run has "
            f"{live}. Nothing was loaded. Register the same ones."
        )
    return pickles


def _call_stock(accelerator: Any, folder: Path, hidden: dict[str, Any], kwargs: dict[str, Any]) -> None:
    # A run in fp16 has a scaler, and stock would fail on a checkpoint from one that had none.
    scaler = accelerator.scaler if disk.exists(folder / "scaler.pt") else None
    with (
        patched(accelerator, scaler=scaler, **as_attributes(**hidden)),
        users_code(),
        arrays_of_either_release(),
        whole_optimizer_loads(accelerate.accelerator),
    ):
        type(accelerator).load_state(accelerator, str(folder), **kwargs)
