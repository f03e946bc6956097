"""The bare hooks: consolidated weights inside an otherwise stock save_state and load_state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dist_tiedsave.api import load_model
from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.options import Options
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.training.run import model_folders
from dist_tiedsave.transfer.team import meet

_OPTIONS = ("max_shard_size", "ties", "writers", "trainable_only", "timeout", "progress", "dtype")


@dataclass(frozen=True)
class SaveHook:
    accelerator: Any
    options: Options

    def __call__(self, models: list[Any], weights: list[Any], output_dir: str) -> None:
        each_node = self.accelerator.project_configuration.save_on_each_node
        for model, folder in zip(models, model_folders(len(models)), strict=True):
            leads_node = self.accelerator.is_local_main_process if each_node else None
            export(model, as_path(output_dir) / folder, self.options, leads_node=leads_node)
        weights.clear()  # or Accelerate would write its own file over ours


@dataclass(frozen=True)
class LoadHook:
    accelerator: Any

    def __call__(self, models: list[Any], input_dir: str) -> None:
        """Under DeepSpeed and FSDP `models` is empty: the engine has loaded its own files already."""
        if not models:
            return
        path = as_path(input_dir)
        with meet("load_state", path.name, Options().timeout, alone=False) as team:
            ours = team.lead(lambda: open_folder(path).manifest is not None)
        if ours:
            prepared = held(self.accelerator, "models")
            for model, folder in zip(prepared, model_folders(len(prepared)), strict=True):
                if any(model is waiting for waiting in models):
                    load_model(model, path / folder)
            models.clear()


def save_hook(accelerator: Any, **options: Any) -> SaveHook:
    """A hook for `accelerator.register_save_state_pre_hook`. It takes the options of `save_model`."""
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise UsageError(f"save_hook has no option {unknown[0]}. It takes {', '.join(_OPTIONS)}.")
    return SaveHook(accelerator, Options(**options, for_stock_loader=True))


def load_hook(accelerator: Any) -> LoadHook:
    """A hook for `accelerator.register_load_state_pre_hook`, to load what `save_hook` wrote."""
    return LoadHook(accelerator)
