"""What an Accelerator keeps under private names."""

from __future__ import annotations

import gc
from typing import Any, Literal

from dist_tiedsave.compat.base import imported, loaded, need

Kind = Literal["models", "optimizers", "schedulers", "loaders", "custom_objects", "save_hooks", "load_hooks"]

_ATTRIBUTES: dict[str, str] = {
    "models": "_models",
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "loaders": "_dataloaders",
    "custom_objects": "_custom_objects",
    "save_hooks": "_save_model_state_pre_hook",
    "load_hooks": "_load_model_state_pre_hook",
}


def check(accelerator: Any) -> None:
    imported("accelerate.accelerator", "load_fsdp_optimizer")
    for attribute in _ATTRIBUTES.values():
        need(accelerator, attribute, library="accelerate")


def held(accelerator: Any, kind: Kind) -> Any:
    """The Accelerator's own list, or for hooks its dict. It is not a copy."""
    return need(accelerator, _ATTRIBUTES[kind], library="accelerate")


def as_attributes(**values: Any) -> dict[str, Any]:
    """Values by their `Kind`, under the names that the Accelerator reads them by."""
    return {_ATTRIBUTES[kind]: value for kind, value in values.items()}


def steps_once_per_process(wrapper: Any) -> bool:
    """Whether each step of a prepared scheduler steps the one inside as often as there are processes.

    DeepSpeed's wrapper is a subclass, and does nothing: there the engine steps the scheduler.
    """
    if type(wrapper) not in loaded("accelerate.scheduler", "AcceleratedScheduler"):
        return False
    return bool(wrapper.step_with_optimizer and not wrapper.split_batches)


def wrapper_that_steps(scheduler: Any) -> Any:
    """The prepared scheduler that steps this one once per process, or None. Nothing points from it to its wrapper."""
    classes = loaded("accelerate.scheduler", "AcceleratedScheduler")
    wrappers = [found for found in gc.get_objects() if type(found) in classes] if classes else []
    return next((w for w in wrappers if w.scheduler is scheduler and steps_once_per_process(w)), None)
