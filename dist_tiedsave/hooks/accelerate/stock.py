"""Calls the stock save_state, and the user's save hooks as that does."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dist_tiedsave.compat.accelerate import as_attributes
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.accelerate.live import users_hooks
from dist_tiedsave.hooks.device_rng import note_device
from dist_tiedsave.hosts.accelerate import rng_file
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.training.run import Run, model_folders

# The Accelerator's lists whose contents are not among its small files.
ALL_STATE = ("models", "optimizers", "schedulers")


def weights_for_hooks(accelerator: Any, run: Run) -> list[Any]:
    """Under DeepSpeed and FSDP, stock gives hooks an empty list."""
    if run.engine != PLAIN or not users_hooks(accelerator, "save_hooks"):
        return []
    return [model.state_dict() for model in run.models]


def call_stock(accelerator: Any, folder: Path, hidden: tuple[str, ...], kwargs: Any, hook: Any = None) -> None:
    """Has stock save_state write into `folder`, and delete and count nothing. It calls no hook but `hook`."""
    project, emptied = accelerator.project_configuration, {kind: list[Any]() for kind in (*hidden, "custom_objects")}
    with (
        patched(accelerator, **as_attributes(save_hooks={0: hook} if hook else {}, **emptied)),
        patched(project, automatic_checkpoint_naming=False, save_on_each_node=False, iteration=project.iteration),
    ):
        type(accelerator).save_state(accelerator, str(disk.real_path(folder)), **kwargs)
    note_device(folder / rng_file(accelerator.process_index))


class Hooks:
    """Calls the user's hooks as stock does, and notes what they did to the weights."""

    def __init__(self, accelerator: Any, run: Run, staged: StagedSave, before_hooks: Callable[[], None]) -> None:
        self._hooks = list(users_hooks(accelerator, "save_hooks").values())
        self._staged, self._before_hooks = staged, before_hooks
        # Where each model goes. None for one that a hook has taken.
        self.folders: list[str | None] = [*model_folders(len(run.models))]
        self.changed: dict[int, Any] = {}

    def call(self, models: list[Any], weights: list[Any], folder: str) -> None:
        # A hook may start a collective, which no rank should enter unless all will.
        self._staged.team.barrier()
        self._before_hooks()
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
