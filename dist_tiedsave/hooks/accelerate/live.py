"""What an Accelerator holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from dist_tiedsave.compat.accelerate import check, held, steps_once_per_process
from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.hooks.accelerate.bare import LoadHook, SaveHook
from dist_tiedsave.hooks.setup import engine_name
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state.schedulers import Schedule


def check_supported(accelerator: Any) -> None:
    check(accelerator)
    if accelerator.distributed_type.value in ("MEGATRON_LM", "XLA"):
        raise UnsupportedError(f"{accelerator.distributed_type.value} is not supported. Use the stock save_state.")


def series_of(accelerator: Any, folder: Path | None) -> Series | None:
    """None if the script has to name each checkpoint."""
    if folder is None and not accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    return Series(folder or as_path(accelerator.project_dir or ".") / ACCELERATE.subfolder, ACCELERATE)


def users_hooks(accelerator: Any, kind: Literal["save_hooks", "load_hooks"]) -> dict[int, Any]:
    """Our bare hooks are left out: they would do again what `register` does."""
    hooks = held(accelerator, kind)
    return {key: hook for key, hook in hooks.items() if not isinstance(hook, (SaveHook, LoadHook))}


def run_of(accelerator: Any) -> Run:
    models, optimizers = list(held(accelerator, "models")), list(held(accelerator, "optimizers"))
    prepared = [(wrapper.scheduler, wrapper) for wrapper in held(accelerator, "schedulers")]
    # A scheduler from the DeepSpeed config is the engine's, whether or not Accelerate was told of it.
    own = (model.lr_scheduler for model in models if isinstance(model, engine_classes()))
    prepared += [(s, None) for s in own if s is not None and not any(s is other for other, _ in prepared)]
    schedules = []
    for scheduler, wrapper in prepared:
        paced = wrapper if steps_once_per_process(wrapper) else None
        schedules.append(Schedule(scheduler, paced, accelerator.num_processes))
    objects = {str(index): custom for index, custom in enumerate(held(accelerator, "custom_objects"))}
    engine, batch_size = engine_name(accelerator), _batch_size(accelerator)
    return Run(ACCELERATE, models, optimizers, schedules, engine, batch_size, accelerator.scaler, objects)


def _batch_size(accelerator: Any) -> int | None:
    try:
        return int(held(accelerator, "loaders")[0].total_batch_size * accelerator.gradient_accumulation_steps)
    except (IndexError, AttributeError, TypeError):
        return None
