"""Trainer's save_model, called by the user or from within a checkpoint."""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed import gathers_its_slices
from dist_tiedsave.compat.sentence_transformers import is_stock_method, write_model_card
from dist_tiedsave.compat.trainer import uses_safetensors
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.model import is_sharded
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.engines.zero import parallelism
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.deferred import DeferredExport, listed_by_rank_0
from dist_tiedsave.hooks.overrides import overrides_save_pretrained
from dist_tiedsave.hooks.pretrained import stock_save_pretrained, take_over_save_pretrained
from dist_tiedsave.hooks.pretrained_call import why_only_stock
from dist_tiedsave.hooks.setup import engine_name
from dist_tiedsave.hooks.trainer.on_save import overrides_of
from dist_tiedsave.hooks.trainer.shared import Hooked
from dist_tiedsave.hosts.trainer import TRAINING_ARGUMENTS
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


def save_model(ours: Hooked, output_dir: str | None = None, _internal_call: bool = False) -> None:
    shared, path = ours.shared, as_path(output_dir or ours.args.output_dir)
    checkpointing = shared.checkpointing
    take_over_save_pretrained(shared.handle, ours.trainer.model, ours.saver.options)
    if checkpointing and not checkpointing.save_format.has_our_weights:
        _stock_save_model(ours, path, is_all_there_is=ours.args.save_only_model)
    elif _stock_skips_save(ours) and not checkpointing:
        _export(ours, ours.trainer.model_wrapped, path, None)
    elif _writes_sentence_model(ours):
        save(ours, output_dir)
    elif saves_in_own_way(ours):
        with folder_for_stock_save(path, ours.saver.options) as folder:
            _own_save_model(ours, Path(folder))
    else:
        ours.trainer._save(output_dir)
    if checkpointing:
        # Stock goes on to a barrier of the job's, which no rank should enter unless all will.
        checkpointing.staged.team.barrier()
    elif ours.args.push_to_hub and not _internal_call:
        ours.trainer.push_to_hub(commit_message="Model save", revision=ours.args.hub_revision)


def save(ours: Hooked, output_dir: str | None = None, state_dict: Any = None) -> None:
    """Trainer's _save.

    it is called                                                 the weights are written
    for weights that only stock can write                        by stock
    for a checkpoint's root, from a subclass's save_model        now, since the subclass may open the files next
    for a checkpoint's root, and nobody needs the files yet      with the rest of the checkpoint
    on all ranks                                                 now
    from stock's save_model, which only some ranks get through   now if this rank has them all, or else by all later
    """
    shared, path = ours.shared, as_path(output_dir or ours.args.output_dir)
    checkpointing, is_whole = shared.checkpointing, _is_whole_model(ours)
    model = ours.trainer.model_wrapped if is_whole else ours.trainer.model
    if shared.stock_saves_weights or not uses_safetensors(ours.args) or overrides_save_pretrained(model):
        ours.stock._save(output_dir, state_dict)
        return

    if checkpointing and is_whole and path == checkpointing.staged.folder:
        if shared.deferred is None and overrides_of(ours.trainer, "save_model"):
            _write_model(ours, model, checkpointing.staged.folder_of_rank_0, state_dict)
            return
        # A subclass's _save may open the files as soon as this one returns.
        is_wanted_now = state_dict or (shared.deferred is not None and not is_sharded(model))
        if not is_wanted_now:
            checkpointing.folder = ""
            if checkpointing.staged.team.rank == 0:
                _write_side_files(ours, path)
            return

    if shared.deferred is None:
        _export(ours, model, path, state_dict)
    elif ours.args.should_save and (state_dict or not is_sharded(model)):
        _write_model(ours, model, path, state_dict or None, writes=True)
    elif ours.args.should_save:
        disk.make_folder(path)
        _write_side_files(ours, path)
        shared.deferred.append(DeferredExport(model, path, ours.options()))


def _write_model(ours: Hooked, model: Any, path: Path, state_dict: Any, **who: Any) -> None:
    export(model, path, _export_options(ours), state_dict, add_files=functools.partial(_write_side_files, ours), **who)


def _export_options(ours: Hooked) -> Options:
    """transformers' Trainer writes any model that is not its own as model.safetensors, by the names in memory."""
    return replace(ours.options(), for_stock_loader=not is_stock_method(ours.trainer, "_load_from_checkpoint"))


def _export(ours: Hooked, model: Any, path: Path, state_dict: Any) -> None:
    try:
        _write_model(ours, model, path, state_dict, leads_node=ours.leads_node())
    except TiedSaveError as error:
        if state_dict is not None:
            raise
        write = functools.partial(_stock_save_model, ours, is_all_there_is=True)
        fall_back_to_stock(error, model, path, _export_options(ours), write, writes=ours.args.should_save)


def _stock_save_model(ours: Hooked, folder: Path, *, is_all_there_is: bool) -> None:
    """The last fallback. Unless it `is_all_there_is`, the engine's own files are written afterwards."""
    engine = ours.trainer.model_wrapped if ours.trainer.is_deepspeed_enabled else None
    is_autotp = engine is not None and gathers_its_slices(engine)
    with ExitStack() as stack:
        stack.enter_context(engines_writing([ours.trainer.model_wrapped], engine_name(ours.trainer.accelerator)))
        if engine is not None and parallelism(engine) and not is_autotp:
            # Stock would write rank 0's experts, stage or slices as if they were the model.
            if is_all_there_is:
                engine.save_checkpoint(str(folder))
            if ours.args.should_save:
                _write_side_files(ours, folder)
            return
        if is_autotp and is_all_there_is:
            stack.enter_context(patched(engine, zero_gather_16bit_weights_on_model_save=lambda: True))
        elif engine is not None and not is_all_there_is:
            stack.enter_context(patched(engine, save_checkpoint=_save_nothing))
        stack.enter_context(patched(ours.shared, stock_saves_weights=True))
        stack.enter_context(stock_save_pretrained(ours.trainer.model))
        ours.stock.save_model(str(folder), _internal_call=True)


def _own_save_model(ours: Hooked, path: Path) -> None:
    """Runs the stock method, so that the user's code gets what it expects, and then fills in what it lacked."""
    shared = ours.shared
    with ExitStack() as stack:
        if not uses_safetensors(ours.args):
            logger.warning("save_safetensors=False: the model goes to the stock code, which gathers all of it.")
            stack.enter_context(stock_overwrites(path) if ours.args.should_save else nullcontext())
        if shared.checkpointing and ours.trainer.is_deepspeed_enabled:
            # Where stock cannot gather, it writes DeepSpeed's own checkpoint. Ours has all of that.
            stack.enter_context(patched(ours.trainer.model_wrapped, save_checkpoint=_save_nothing))
        deferred = stack.enter_context(deferred_exports())
        stack.enter_context(patched(shared, deferred=deferred))
        ours.stock.save_model(str(path), _internal_call=True)
    if deferred or is_sharded(ours.trainer.model_wrapped):
        _run_deferred(ours, deferred, path)


def _run_deferred(ours: Hooked, deferred: list[DeferredExport], path: Path) -> None:
    """Every rank makes the exports that rank 0 has listed. Collective."""
    checkpointing, models = ours.shared.checkpointing, [ours.trainer.model_wrapped]
    if checkpointing:
        exports = listed_by_rank_0(checkpointing.staged.team, deferred, models)
    else:
        with meet("save_model", path.name, ours.saver.options.timeout, alone=False) as team:
            exports = listed_by_rank_0(team, deferred, models)
    for module, target, options in exports:
        is_whole = unwrap(module) is unwrap(ours.trainer.model_wrapped)
        if checkpointing and is_whole and target == checkpointing.staged.folder_of_rank_0:
            checkpointing.folder = ""
        else:
            export(module, target, options)


def _stock_skips_save(ours: Hooked) -> bool:
    """With FSDP's sharded state dicts, stock save_model writes nothing, and never calls a subclass's _save."""
    if not ours.trainer.is_fsdp_enabled:
        return False
    return "FULL_STATE_DICT" not in str(ours.trainer.accelerator.state.fsdp_plugin.state_dict_type)


def saves_in_own_way(ours: Hooked) -> bool:
    has_own_save = inspect.unwrap(type(ours.trainer)._save) is not ours.subclass._save
    return has_own_save or overrides_save_pretrained(ours.trainer.model) or not uses_safetensors(ours.args)


def _writes_sentence_model(ours: Hooked) -> bool:
    """Whether we can write all that a sentence-transformers Trainer's own _save would. That needs whole weights."""
    trainer, checkpointing = ours.trainer, ours.shared.checkpointing
    model = unwrap(trainer.model)
    if not (is_sentence_model(model) and is_stock_method(trainer, "_save") and uses_safetensors(ours.args)):
        return False
    if checkpointing and not checkpointing.save_format.is_portable and engine_name(trainer.accelerator) == PLAIN:
        return False  # our weights have the names in memory, and so cannot be the ones at the root
    if not _is_whole_model(ours) or not is_stock_method(model, "save_pretrained"):
        return False
    return not overrides_save_pretrained(model) and why_only_stock(model) is None


def _is_whole_model(ours: Hooked) -> bool:
    """Some subclasses point `model` at one part of what they train while they save."""
    return unwrap(ours.trainer.model) is unwrap(ours.trainer.model_wrapped)


def _write_side_files(ours: Hooked, folder: Path) -> None:
    processor = ours.trainer.processing_class
    if processor is None:
        processor = getattr(ours.trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(str(folder))
    if is_sentence_model(model := unwrap(ours.trainer.model)) and is_stock_method(ours.trainer, "_save"):
        write_model_card(model, disk.real_path(folder), None, may_run=not is_sharded(ours.trainer.model_wrapped))
    torch.save(ours.args, disk.real_path(folder / TRAINING_ARGUMENTS))


def _save_nothing(save_dir: str, exclude_frozen_parameters: bool = False) -> None:
    """Trainer reads this signature to learn whether DeepSpeed can leave out frozen parameters."""
