"""load_state from a folder that has been found and verified."""

from __future__ import annotations

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_tiedsave.checkpoint.resume import Found, check_native, restore, seed_new_rank
from dist_tiedsave.checkpoint.state import Run
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.bare import LoadHook
from dist_tiedsave.hooks.accelerate.live import run_of, users_hooks
from dist_tiedsave.hooks.handle import patched
from dist_tiedsave.storage.series import RANK_FILES
from dist_tiedsave.transfer.team import Team


def load_stock(accelerator: Any, found: Found, kwargs: dict[str, Any]) -> None:
    """A folder of stock save_state, which `save_hook` may have had a hand in."""
    hooks = users_hooks(accelerator, "load") | ({-1: LoadHook(accelerator)} if found.opened.manifest else {})
    _call_stock(accelerator, found.path, {"_load_model_state_pre_hook": hooks}, kwargs)


def load_ours(accelerator: Any, team: Team, found: Found, kwargs: dict[str, Any]) -> None:
    state, run = found.state, run_of(accelerator)
    assert state
    own = (rank_files.rng_file(team.rank), rank_files.stamp_file(team.rank))

    def is_needed(name: str) -> bool:
        return name in own or not (found.in_a_set(name) or RANK_FILES.fullmatch(name))

    if state["native"]:
        check_native(found, run, team.size)
    with tempfile.TemporaryDirectory() as scratch:
        files = found.opened.local_files(team, Path(scratch), is_needed)
        _check_custom_objects(accelerator, found, files)
        hidden: dict[str, Any] = {"_load_model_state_pre_hook": users_hooks(accelerator, "load")}
        if not state["native"] or run.engine == "plain":
            team.barrier()  # a hook may start a collective, which no rank should enter unless all will
            _restore(accelerator, team, found, run, files, kwargs)
            hidden = {"_load_model_state_pre_hook": {}, "_models": []}
        if not state["native"]:
            hidden |= {"_optimizers": [], "_schedulers": []}
        if not (files / "scaler.pt").exists():
            hidden["scaler"] = None
        has_rng = rank_files.make_ready(found, files, team.rank)
        team.barrier()
        _call_stock(accelerator, files, hidden, kwargs)
        if not has_rng:
            seed_new_rank(files / rank_files.rng_file(0), team.rank)
    accelerator.step = state.get("step", 0)


def _restore(accelerator: Any, team: Team, found: Found, run: Run, files: Path, kwargs: dict[str, Any]) -> None:
    # Stock gives hooks the models only where it would load them itself, and skips those that they take.
    offered = list(run.models) if run.engine == "plain" else []
    left = list(offered)
    for hook in users_hooks(accelerator, "load").values():
        hook(left, str(files))
    taken = [index for index, model in enumerate(offered) if not any(model is other for other in left)]
    # The arguments of torch's load_state_dict and of DeepSpeed's load_checkpoint.
    strict = kwargs.get("strict", True) and kwargs.get("load_module_strict", True)
    if kwargs.get("load_module_only") or not kwargs.get("load_optimizer_states", True):
        run = replace(run, optimizers=None)
    if kwargs.get("load_module_only") or not kwargs.get("load_lr_scheduler_states", True):
        run = replace(run, schedules=None)
    restore(team, found, run, files, skip=taken, strict=strict)


def _check_custom_objects(accelerator: Any, found: Found, files: Path) -> None:
    """Stock checks this only after it has changed everything else."""
    saved = sum(bool(re.fullmatch(r"custom_checkpoint_\d+\.pkl", path.name)) for path in files.iterdir())
    if saved != len(accelerator._custom_objects):
        raise MismatchError(
            f"{found.path} has {saved} objects from register_for_checkpointing, and this run has "
            f"{len(accelerator._custom_objects)}. Nothing was loaded. Register the same ones."
        )


def _call_stock(accelerator: Any, folder: Path, hidden: dict[str, Any], kwargs: dict[str, Any]) -> None:
    with patched(accelerator, **hidden):
        type(accelerator).load_state(accelerator, str(folder), **kwargs)
