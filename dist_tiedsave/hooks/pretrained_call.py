"""One call of a registered model's save_pretrained: whether we or the stock code write, and on which ranks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.compat.sentence_transformers import write_model_card
from dist_tiedsave.compat.transformers import has_distributed_config, quantizer, tensor_parallel_size
from dist_tiedsave.core.errors import UnsupportedError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.names import DIFFUSION, index_file, model_names_for, single_file
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, Options
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import describe, is_sharded
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.hooks.deferred import DeferredExport
from dist_tiedsave.hooks.overrides import (
    overrides_save_pretrained,
    stock_file_size,
    stock_method,
)
from dist_tiedsave.layouts import has_adapters, is_diffusers, is_sentence_model, layout_for
from dist_tiedsave.layouts.plain import LayoutError
from dist_tiedsave.layouts.sentence_transformers import SentenceLayout
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.pipeline.open.stand_in_folders import folder_for_stock_save
from dist_tiedsave.pipeline.save.background import wait_for_all
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.overwrite import stock_overwrites
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.transfer.arrival import NestedExport, Who, defer, who_saves
from dist_tiedsave.transfer.job_store import world

_PASSED_ON = ("max_shard_size", "variant", "save_original_format", "save_peft_format", "save_embedding_layers")
# Given a true value, these ask for files that only stock code writes.
_STOCK_ONLY = ("distributed_checkpoint", "path_initial_model_for_weight_conversion", "use_flashpack")


def call_with_real_folder(
    save: Callable[..., Any], options: Options, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls a method that opens files by itself. If its folder is in a bucket, it is given a temporary one."""
    keyword = next((name for name in ("save_directory", "path") if name in kwargs), None)
    directory = kwargs[keyword] if keyword else next(iter(args), None)
    if not (directory and isinstance(directory, (str, Path))):
        return save(*args, **kwargs)
    if who_saves(NestedExport()).who is Who.ALL_RANKS_LATER:
        disk.real_path(as_path(directory))  # refuses a store that needs an upload: the weights would come after it
    with folder_for_stock_save(directory, options) as folder:
        return save(*args, **{**kwargs, keyword: folder}) if keyword else save(folder, *args[1:], **kwargs)


def write(model: nn.Module, options: Options, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for the stock method, and takes its arguments."""
    stock = stock_method(model)
    signature = inspect.signature(stock)
    given = dict(signature.bind(model, *args, **kwargs).arguments)
    given |= given.pop("kwargs", {})
    directory = given["path" if is_sentence_model(model) else "save_directory"]
    if directory is None and is_sentence_model(model):
        return  # as in stock
    path = as_path(directory)
    if given.get("push_to_hub") and not disk.traits(path).has_real_paths:
        call_with_real_folder(functools.partial(write, model, options), options, args, kwargs)
        return
    if is_diffusers(model) and options.max_shard_size == DEFAULT_SHARD_SIZE:
        # Many of the tools that take a diffusers model read only a single file.
        options = replace(options, max_shard_size=signature.parameters["max_shard_size"].default)
    options = replace(options, one_file_up_to=stock_file_size(model))
    try:
        reason = _reason_for_stock(model, options, given, signature)
        if reason is None:
            _export(model, path, _with_arguments(options, given), given)
            return
    except UnsupportedError as error:
        if not isinstance(error, LayoutError) and _takes_state_dict(model):
            raise
        if is_sharded(model) and not _stock_is_collective(model) and not _is_whole(model, given.get("state_dict")):
            raise  # the stock code would write placeholders, or one rank's shards
        reason = str(error).rstrip(".")
    logger.warning("This save_pretrained call goes to the stock code, which may drop tied weights: %s.", reason)
    wait_for_all()  # a save in flight may be to the same folder
    writes = given.get("is_main_process", True) and world()[0] == 0
    with stock_overwrites(path) if writes else nullcontext():
        call_with_real_folder(functools.partial(stock, model), options, args, kwargs)


def _takes_state_dict(model: nn.Module) -> bool:
    """If its stock method takes none, a script cannot give it the gathered weights of a sharded model."""
    return not (is_diffusers(model) or is_sentence_model(model))


def _reason_for_stock(
    model: nn.Module, options: Options, given: dict[str, Any], signature: inspect.Signature
) -> str | None:
    """Why this call has to go to the stock code, if it has to."""
    argument = _stock_argument(given, signature)
    if argument and _only_we_can_gather(model, options):
        logger.warning("%s, but only our writer can gather a sharded model, and it writes safetensors.", argument)
        argument = None
    return argument or why_only_stock(model)


def _only_we_can_gather(model: nn.Module, options: Options) -> bool:
    if _takes_state_dict(model) or not is_sharded(model):
        return False
    return any(value is None for value in _needed_values(model, options, None).values())


def why_only_stock(model: nn.Module) -> str | None:
    """Why only the stock method can write this model's files, whatever its arguments are."""
    if is_sentence_model(model):
        inside = (module for module in model.modules() if unwrap(module) is not unwrap(model))
        if inner := next((type(unwrap(module)) for module in inside if overrides_save_pretrained(module)), None):
            if not is_sharded(model):
                return f"{inner.__name__} has a save_pretrained of its own"
            warn_once(f"{inner.__name__}'s own save_pretrained does not run, because the model around it is sharded.")
        return SentenceLayout(describe(model).skeleton(), layout_for).obstacle()
    if quantizer(model) is None:
        return None
    if is_diffusers(model) and not is_sharded(model):
        return "diffusers has quantized the model"  # and only it knows which of its quantizers can be saved
    return layout_for(describe(model).skeleton()).refusal()


def _stock_argument(given: dict[str, Any], signature: inspect.Signature) -> str | None:
    if given.get("safe_serialization") is False and "safe_serialization" in signature.parameters:
        return "safe_serialization=False was given"
    if name := next((name for name in _STOCK_ONLY if given.get(name)), None):
        return f"{name} was given"
    return None


def _with_arguments(options: Options, given: dict[str, Any]) -> Options:
    values = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
    if given.get("selected_adapters") is not None:
        values["selected_adapters"] = tuple(given["selected_adapters"])
    return replace(options, trainable_only=False, **values)


def _export(model: nn.Module, path: Path, options: Options, given: dict[str, Any]) -> None:
    """Writes the files. If the model is sharded and no state dict is given, the first row that holds says who does.

    this rank has all that the files need   rank 0, as inside GatheredParameters
    inside deferred_exports()               nobody yet
    stock's call is collective too          all ranks
    stock's call takes no state dict        all ranks, since there is no other way to make that call work
    otherwise                               nobody: rank 0 raises
    """
    rank, size = world()
    writes, state_dict = given.get("is_main_process", rank == 0), given.get("state_dict")
    add_files = _model_card_writer(model, given)
    call = NestedExport(may_run_now=state_dict is not None or _stock_is_collective(model))
    is_deferred = who_saves(call).who is Who.ALL_RANKS_LATER
    may_need_other_ranks = is_deferred or (state_dict is None and size > 1)
    if may_need_other_ranks and is_sharded(model):
        values = _needed_values(model, options, state_dict)
        if values and all(value is not None for value in values.values()):
            # Only rank 0 is sure to have them, and scripts leave is_main_process at True on all ranks.
            state_dict, writes = values, writes and (rank == 0 or state_dict is not None)
        elif is_deferred:
            if writes:
                disk.make_folder(path)
                if add_files:
                    add_files(path)
                defer(DeferredExport(model, path, options))
            return
        elif _stock_is_collective(model):
            writes = rank == 0
        elif not _takes_state_dict(model):
            # The script may call it on the main process only. Then it is told so, and does not wait as long as the job.
            writes, options = rank == 0, replace(options, timeout=float(options.timeout))
        elif rank == 0 and writes:
            raise UsageError(
                "save_pretrained cannot gather a sharded model, because it cannot know whether the other ranks will "
                "call it. Call dist_tiedsave.save_model(model, path) on every rank, or pass "
                "state_dict=accelerator.get_state_dict(model)."
            )
        else:
            return
    # FSDP gives the other ranks an empty dict, and scripts pass is_main_process=True on all of them.
    if rank and state_dict is not None and not state_dict:
        writes = False
    report = export(model, path, options, state_dict, writes=writes, add_files=add_files)
    if given.get("push_to_hub") and writes:
        _push(path, report.files, DIFFUSION if is_diffusers(model) else "model", given)


def _model_card_writer(model: nn.Module, given: dict[str, Any]) -> Callable[[Path], None] | None:
    if not is_sentence_model(model) or not given.get("create_model_card", True):
        return None
    return functools.partial(write_model_card, model, name=given.get("model_name"), may_run=not is_sharded(model))


def _stock_is_collective(model: Any) -> bool:
    """Scripts call save_pretrained on every rank where it gathers: PEFT any DTensor, transformers its own shards."""
    if not _takes_state_dict(model):
        return False
    if has_adapters(model):
        return any(map(is_dtensor, model.parameters()))
    return has_distributed_config(model) or tensor_parallel_size(model) > 1


def _needed_values(model: nn.Module, options: Options, state_dict: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries that the files are made from, with None for each that this rank does not have whole.

    With no `state_dict` they are the model's own, which the caller may have gathered.
    """
    described = describe(model)
    if state_dict is None and described.is_split_over_ranks:
        return dict.fromkeys(described.tensors)
    values = described.bare.state_dict() if state_dict is None else state_dict
    names = model_names_for(values, described.tensors)
    unread = described.tensors.keys() - layout_for(described.skeleton()).reads(described.tensors, options)
    return {
        name: None if _is_part(value, described.tensors.get(names[name])) else value
        for name, value in values.items()
        if names[name] not in unread
    }


def _is_whole(model: nn.Module, state_dict: Mapping[str, Any] | None) -> bool:
    if not state_dict:
        return False
    tensors = describe(model).tensors
    names = model_names_for(state_dict, tensors)
    return not any(_is_part(value, tensors.get(names[name])) for name, value in state_dict.items())


def _is_part(value: Any, tensor: TensorSpec | None) -> bool:
    """Whether `value` is a shard of `tensor`, or a placeholder for it."""
    if is_dtensor(value):
        return True
    if tensor is None or not tensor.is_parameter:
        return False
    return bool(value.is_meta or value.numel() != tensor.numel)


def _push(folder: Path, files: tuple[str, ...], stem: str, given: dict[str, Any]) -> None:
    from huggingface_hub import HfApi

    api = HfApi(token=given.get("token"))
    repo = api.create_repo(given.get("repo_id", folder.name), private=given.get("private"), exist_ok=True)
    api.upload_folder(
        repo_id=repo.repo_id,
        folder_path=folder,
        allow_patterns=list(files),
        # A single file from an earlier push would hide new shards.
        delete_patterns=None
        if given.get("variant")
        else [single_file(stem), f"{stem}-*.safetensors", index_file(stem)],
        commit_message=given.get("commit_message"),
        create_pr=given.get("create_pr", False),
    )
