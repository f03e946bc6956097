"""save_pretrained, on registered instances."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.checkpoint.export import export
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.model import describe, is_sharded
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.layouts import is_peft, is_transformers, layout_for
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.transfer.store import world

_PASSED_ON = ("max_shard_size", "variant", "save_original_format", "save_peft_format", "save_embedding_layers")
# Given a true value, these ask for files that only stock code writes.
_STOCK_ONLY = ("distributed_checkpoint", "path_initial_model_for_weight_conversion")


def take_over_save_pretrained(handle: Handle, model: nn.Module, options: Options) -> None:
    """Covers the models inside `model` too, such as the base that merge_and_unload() returns."""
    for module in model.modules():
        if (is_transformers(module) or is_peft(module)) and not _is_taken(module, options):
            handle.patch(module, "save_pretrained", SavePretrained(module, options))


def _is_taken(module: nn.Module, options: Options) -> bool:
    current = vars(module).get("save_pretrained")
    return isinstance(current, SavePretrained) and current.model is module and current.options is options


@dataclass(eq=False, repr=False)
class SavePretrained:
    """An object and not a closure, so that a deepcopy or a pickle of the model saves its own weights."""

    model: Any
    options: Options

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        stock = type(self.model).save_pretrained
        signature = inspect.signature(stock)
        given = dict(signature.bind(self.model, *args, **kwargs).arguments)
        given |= given.pop("kwargs", {})
        if reason := self._stock_only(given, signature):
            logger.warning("This save_pretrained call goes to the stock code, which may drop tied weights: %s.", reason)
            stock(self.model, *args, **kwargs)
            return

        rank, size = world()
        writes = given.get("is_main_process", rank == 0)
        state_dict = given.get("state_dict")
        if state_dict is None and size > 1 and is_sharded(self.model):
            if rank or not writes:
                return
            state_dict = self._gathered()
        values = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
        if given.get("selected_adapters") is not None:
            values["selected_adapters"] = tuple(given["selected_adapters"])
        path = as_path(given["save_directory"])
        options = replace(self.options, trainable_only=False, **values)
        # FSDP gives the other ranks an empty dict, and scripts pass is_main_process=True on all of them.
        writes = writes and not (rank and state_dict is not None and not state_dict)
        report = export(self.model, path, options, state_dict, writes=writes)
        if given.get("push_to_hub") and writes:
            _push(path, report.files, given)

    def _stock_only(self, given: dict[str, Any], signature: inspect.Signature) -> str | None:
        if given.get("safe_serialization") is False and "safe_serialization" in signature.parameters:
            return "safe_serialization=False was given"
        if name := next((name for name in _STOCK_ONLY if given.get(name)), None):
            return f"{name} was given"
        return (
            None
            if vars(self.model).get("hf_quantizer") is None
            else layout_for(describe(self.model).skeleton()).refusal()
        )

    def _gathered(self) -> dict[str, Any]:
        """The weights, where the caller has gathered them, as in deepspeed.zero.GatheredParameters."""
        model = describe(self.model)
        values = model.bare.state_dict()
        sharded = ((values[name], tensor) for name, tensor in model.tensors.items() if tensor.sharding)
        if any(value.is_meta or is_dtensor(value) or value.numel() != tensor.numel for value, tensor in sharded):
            raise UsageError(
                "save_pretrained cannot gather a sharded model, because it cannot know whether the other ranks will "
                "call it. Call dist_tiedsave.save_model(model, path) on every rank, or pass "
                "state_dict=accelerator.get_state_dict(model)."
            )
        return values


def _push(folder: Path, files: tuple[str, ...], given: dict[str, Any]) -> None:
    from huggingface_hub import HfApi

    api = HfApi(token=given.get("token"))
    repo = api.create_repo(given.get("repo_id", folder.name), private=given.get("private"), exist_ok=True)
    api.upload_folder(
        repo_id=repo.repo_id,
        folder_path=folder,
        allow_patterns=list(files),
        # A single file from an earlier push would hide new shards.
        delete_patterns=["model*.safetensors", "model.safetensors.index.json"] if not given.get("variant") else None,
        commit_message=given.get("commit_message"),
        create_pr=given.get("create_pr", False),
    )
