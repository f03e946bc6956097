"""Trainer's save_model, called by the user or from within a checkpoint."""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.checkpoint_writers import gathers_its_slices
from dist_tiedsave.compat.sentence_transformers import is_stock_method, write_model_card
from dist_tiedsave.compat.trainer import uses_safetensors
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.model import is_sharded
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.engines.zero import parallelism
from dist_tiedsave.hooks.deferred import DeferredExport, listed_by_rank_0
from dist_tiedsave.hooks.native import engine_name
from dist_tiedsave.hooks.overrides import overrides_save_pretrained
from dist_tiedsave.hooks.pretrained import stock_save_pretrained, take_over_save_pretrained
from dist_tiedsave.hooks.trainer.on_save import overrides_of
from dist_tiedsave.hooks.trainer.sentence_transformers import SentenceMixin
from dist_tiedsave.layouts import is_sentence_model
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.pipeline.export.stock_weights import fall_back_to_stock
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock_save
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.overwrite import stock_overwrites
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.transfer.arrival import deferred_exports
from dist_tiedsave.transfer.team import meet


class ExportMixin(SentenceMixin):
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        settings, path = self._tiedsave, as_path(output_dir or self.args.output_dir)
        checkpointing = settings.checkpointing
        take_over_save_pretrained(settings.handle, self.model, settings.saver.options)
        if checkpointing and checkpointing.save_format.stock_weights:
            self._tiedsave_stock_save_model(path, is_all_there_is=self.args.save_only_model)
        elif self._tiedsave_stock_skips_save() and not checkpointing:
            self._tiedsave_export(self.model_wrapped, path, None)
        elif self._tiedsave_writes_sentence_model():
            ExportMixin._save(self, output_dir)
        elif self._tiedsave_saves_in_own_way():
            with folder_for_stock_save(path, settings.saver.options) as folder:
                self._tiedsave_own_save_model(Path(folder))
        else:
            self._save(output_dir)
        if checkpointing:
            # Stock goes on to a barrier of the job's, which no rank should enter unless all will.
            checkpointing.staged.team.barrier()
        elif self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        settings, path = self._tiedsave, as_path(output_dir or self.args.output_dir)
        checkpointing, is_whole = settings.checkpointing, self._tiedsave_is_whole_model()
        model = self.model_wrapped if is_whole else self.model
        is_root = checkpointing is not None and path == checkpointing.staged.folder
        # A subclass's _save may open the files as soon as this one returns.
        is_wanted_now = state_dict or (settings.deferred is not None and not is_sharded(model))
        if settings.stock_saves_weights or not uses_safetensors(self.args) or overrides_save_pretrained(model):
            super()._save(output_dir, state_dict)
        elif checkpointing and settings.deferred is None and overrides_of(self, "save_model") and is_whole and is_root:
            # All ranks are here, and the subclass may open the files next.
            target, options = checkpointing.staged.folder_of_rank_0, self._tiedsave_export_options()
            export(model, target, options, state_dict, add_files=self._tiedsave_side_files)
        elif checkpointing and not is_wanted_now and is_root and is_whole:
            checkpointing.folder = ""
            if checkpointing.staged.team.rank == 0:
                self._tiedsave_side_files(path)
        elif settings.deferred is None:
            self._tiedsave_export(model, path, state_dict)
        elif self.args.should_save:
            # Stock calls the subclass's _save on this rank alone, or with weights that only this rank has.
            if state_dict or not is_sharded(model):
                options = self._tiedsave_export_options()
                export(model, path, options, state_dict or None, writes=True, add_files=self._tiedsave_side_files)
            else:
                disk.make_folder(path)
                self._tiedsave_side_files(path)
                settings.deferred.append(DeferredExport(model, path, self._tiedsave_options()))

    def _tiedsave_export_options(self) -> Options:
        """transformers' Trainer writes any model that is not its own as model.safetensors, by the names in memory."""
        return replace(self._tiedsave_options(), for_stock_loader=not is_stock_method(self, "_load_from_checkpoint"))

    def _tiedsave_export(self, model: Any, path: Path, state_dict: Any) -> None:
        options, leads_node = self._tiedsave_export_options(), self._tiedsave_leads_node()
        try:
            export(model, path, options, state_dict, leads_node=leads_node, add_files=self._tiedsave_side_files)
        except TiedSaveError as error:
            if state_dict is not None:
                raise
            write = functools.partial(self._tiedsave_stock_save_model, is_all_there_is=True)
            fall_back_to_stock(error, model, path, options, write, writes=self.args.should_save)

    def _tiedsave_stock_save_model(self, folder: Path, *, is_all_there_is: bool) -> None:
        """The last rung. Unless it `is_all_there_is`, the engine's own files are written afterwards."""
        engine = self.model_wrapped if self.is_deepspeed_enabled else None
        is_autotp = engine is not None and gathers_its_slices(engine)
        with ExitStack() as stack:
            stack.enter_context(engines_writing([self.model_wrapped], engine_name(self.accelerator)))
            if engine is not None and parallelism(engine) and not is_autotp:
                # Stock would write rank 0's experts, stage or slices as if they were the model.
                if is_all_there_is:
                    engine.save_checkpoint(str(folder))
                if self.args.should_save:
                    self._tiedsave_side_files(folder)
                return
            if is_autotp and is_all_there_is:
                stack.enter_context(patched(engine, zero_gather_16bit_weights_on_model_save=lambda: True))
            elif engine is not None and not is_all_there_is:
                stack.enter_context(patched(engine, save_checkpoint=_save_nothing))
            stack.enter_context(patched(self._tiedsave, stock_saves_weights=True))
            stack.enter_context(stock_save_pretrained(self.model))
            super().save_model(str(folder), _internal_call=True)

    def _tiedsave_own_save_model(self, path: Path) -> None:
        """Runs the stock method, so that the user's code gets what it expects, and then fills in what it lacked."""
        settings = self._tiedsave
        with ExitStack() as stack:
            if not uses_safetensors(self.args):
                logger.warning("save_safetensors=False: the model goes to the stock code, which gathers all of it.")
                stack.enter_context(stock_overwrites(path) if self.args.should_save else nullcontext())
            if settings.checkpointing and self.is_deepspeed_enabled:
                # Where stock cannot gather, it writes DeepSpeed's own checkpoint. Ours has all of that.
                stack.enter_context(patched(self.model_wrapped, save_checkpoint=_save_nothing))
            deferred = stack.enter_context(deferred_exports())
            stack.enter_context(patched(settings, deferred=deferred))
            super().save_model(str(path), _internal_call=True)
        if deferred or is_sharded(self.model_wrapped):
            self._tiedsave_run_deferred(deferred, path)

    def _tiedsave_run_deferred(self, deferred: list[DeferredExport], path: Path) -> None:
        """Every rank makes the exports that rank 0 has listed. Collective."""
        checkpointing, models = self._tiedsave.checkpointing, [self.model_wrapped]
        if checkpointing:
            exports = listed_by_rank_0(checkpointing.staged.team, deferred, models)
        else:
            with meet("save_model", path.name, self._tiedsave.saver.options.timeout, alone=False) as team:
                exports = listed_by_rank_0(team, deferred, models)
        for module, target, options in exports:
            is_whole = unwrap(module) is unwrap(self.model_wrapped)
            if checkpointing and is_whole and target == checkpointing.staged.folder_of_rank_0:
                checkpointing.folder = ""
            else:
                export(module, target, options)

    def _tiedsave_stock_skips_save(self) -> bool:
        """With FSDP's sharded state dicts, stock save_model writes nothing, and never calls a subclass's _save."""
        if not self.is_fsdp_enabled:
            return False
        return "FULL_STATE_DICT" not in str(self.accelerator.state.fsdp_plugin.state_dict_type)

    def _tiedsave_saves_in_own_way(self) -> bool:
        has_own_save = inspect.unwrap(type(self)._save) is not ExportMixin._save
        return has_own_save or overrides_save_pretrained(self.model) or not uses_safetensors(self.args)

    def _tiedsave_is_whole_model(self) -> bool:
        """Some subclasses point `model` at one part of what they train while they save."""
        return unwrap(self.model) is unwrap(self.model_wrapped)

    def _tiedsave_side_files(self, folder: Path) -> None:
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(str(folder))
        if is_sentence_model(model := unwrap(self.model)) and is_stock_method(self, "_save"):
            write_model_card(model, disk.real_path(folder), None, may_run=not is_sharded(self.model_wrapped))
        torch.save(self.args, disk.real_path(folder / "training_args.bin"))


def _save_nothing(save_dir: str, exclude_frozen_parameters: bool = False) -> None:
    """Trainer reads this signature to learn whether DeepSpeed can leave out frozen parameters."""
