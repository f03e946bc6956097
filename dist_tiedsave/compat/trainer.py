"""The private methods of transformers' Trainer that our mixins override or call."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from dist_tiedsave.compat.base import VersionError, need

# The entry of an rng_state file that has the CUDA generators.
CUDA_RNG_KEY = "cuda"

# Each with its parameters after self.
_METHODS = {
    "_inner_training_loop": ["batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"],
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_get_output_dir": ["trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
}


def trainer_module() -> Any:
    """Trainer calls `deepspeed_load_checkpoint` through this module's globals."""
    return sys.modules["transformers.trainer"]


def is_trainer(value: object) -> bool:
    """Imports nothing: where Trainer's module has not been imported, there is no Trainer."""
    return "transformers.trainer" in sys.modules and isinstance(value, trainer_module().Trainer)


def check() -> None:
    trainer, version = trainer_module().Trainer, sys.modules["transformers"].__version__
    need(trainer_module(), "deepspeed_load_checkpoint", library="transformers")
    need(trainer_module(), "load_fsdp_optimizer", library="transformers")
    # One of these runs before stock deletes checkpoints at the end of training. The first went in transformers 5.
    if not hasattr(trainer, "_sorted_checkpoints"):
        need(trainer, "_finalize_training", library="transformers")
    for name, parameters in _METHODS.items():
        if list(inspect.signature(need(trainer, name, library="transformers")).parameters)[1:] != parameters:
            raise VersionError(
                f"transformers {version} has changed Trainer.{name}, which dist-tiedsave relies on. "
                "Upgrade dist-tiedsave, or install a version of transformers that it supports."
            )


def uses_safetensors(arguments: Any) -> bool:
    """transformers 5 writes nothing else, and has no such argument."""
    return bool(need(arguments, "save_safetensors", library="transformers")) if _is_version_4() else True


def rng_file(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


def _is_version_4() -> bool:
    return bool(sys.modules["transformers"].__version__.startswith("4."))
