"""save_pretrained, on registered instances."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.transformers import has_distributed_config, quantizer, tensor_parallel_size
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import model_names_for
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.model import describe, is_sharded
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.overrides import class_overrides, redirected, stock_method
from dist_tiedsave.layouts import has_adapters, is_peft, is_transformers, layout_for
from dist_tiedsave.layouts.plain import LayoutError
from dist_tiedsave.pipeline.background import wait_for_all
from dist_tiedsave.pipeline.export import export
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.overwrite import stock_overwrites
from dist_tiedsave.transfer.store import world

_METHOD = "save_pretrained"
_PASSED_ON = ("max_shard_size", "variant", "save_original_format", "save_peft_format", "save_embedding_layers")
# Given a true value, these ask for files that only stock code writes.
_STOCK_ONLY = ("distributed_checkpoint", "path_initial_model_for_weight_conversion")


@dataclass(frozen=True)
class DeferredExport:
    """A save_pretrained call that one rank could not serve. All ranks have to export `model` to `path`."""

    model: nn.Module
    path: Path
    options: Options


_deferred: ContextVar[list[DeferredExport] | None] = ContextVar("deferred_exports", default=None)


@contextmanager
def deferred_exports() -> Iterator[list[DeferredExport]]:
    """Inside, in this thread, a save_pretrained that needs the other ranks only makes its folder and is listed."""
    exports: list[DeferredExport] = []
    token = _deferred.set(exports)
    try:
        yield exports
    finally:
        _deferred.reset(token)


def overrides_save_pretrained(model: nn.Module) -> bool:
    """Whether a transformers or PEFT model, wrapped or bare, has a save_pretrained of its own."""
    model = unwrap(model)
    if not (is_transformers(model) or is_peft(model)):
        return False
    return class_overrides(model) or _users_method(vars(model).get(_METHOD)) is not None


def take_over_save_pretrained(handle: Handle, model: nn.Module, options: Options) -> None:
    """Covers the models inside `model` too, such as the base that merge_and_unload() returns."""
    for module in model.modules():
        if (is_transformers(module) or is_peft(module)) and not _is_taken(module, options):
            ours = SavePretrained(module, options, vars(module).get(_METHOD))
            vars(module)[_METHOD] = ours
            handle.on_remove(functools.partial(_give_back, weakref.ref(ours)))


def _is_taken(module: nn.Module, options: Options) -> bool:
    current = vars(module).get(_METHOD)
    return isinstance(current, SavePretrained) and current.model is module and current.options is options


def _give_back(reference: weakref.ref[SavePretrained]) -> None:
    ours = reference()
    if ours is None:
        return
    attributes = vars(ours.model)
    if attributes.get(_METHOD) is ours:
        replaced = attributes.pop(_METHOD).replaced
        if replaced is not None:
            attributes[_METHOD] = replaced


def _users_method(method: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """What the user or another library had put on the instance, beneath any of ours."""
    while isinstance(method, SavePretrained):
        method = method.replaced
    return method


class SavePretrained:
    """An object and not a closure, so that a deepcopy or a pickle of the model saves its own weights.

    It lives in the model's attributes, so a reference to the model would be a cycle, and `del model` would free no
    memory. A weak one is not enough either: in `deepcopy(model).save_pretrained(path)` the copy is dropped before the
    call. So it holds the model's attributes, and leaves them when the model goes, which ends that cycle.
    """

    __name__ = _METHOD

    def __init__(self, model: nn.Module, options: Options, replaced: Callable[..., Any] | None = None) -> None:
        attributes = vars(model)
        self.options, self.replaced = options, replaced
        self._class, self._attributes = type(model), attributes
        self._model = weakref.ref(model, lambda _: attributes.pop(_METHOD, None))

    @property
    def model(self) -> nn.Module:
        model = self._model()
        if model is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
        return model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For inspect.signature, by which scripts find out which arguments this release of transformers takes."""
        model: Any = self.model
        return _users_method(self.replaced) or types.MethodType(type(model).save_pretrained, model)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "options": self.options, "replaced": self.replaced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SavePretrained.__init__(self, **state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        writer = functools.partial(_write, model, self.options)
        override = _users_method(self.replaced)
        if override is None and class_overrides(model):
            override = functools.partial(type(model).save_pretrained, model)
        if override is None:
            return writer(*args, **kwargs)
        with redirected(model, writer):
            return override(*args, **kwargs)


def _write(model: nn.Module, options: Options, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for the stock method, and takes its arguments."""
    stock = stock_method(model)
    signature = inspect.signature(stock)
    given = dict(signature.bind(model, *args, **kwargs).arguments)
    given |= given.pop("kwargs", {})
    path = as_path(given["save_directory"])
    try:
        reason = _stock_only(model, given, signature)
        if reason is None:
            _export(model, path, _with_arguments(options, given), given)
            return
    except LayoutError as error:
        if is_sharded(model) and not _stock_is_collective(model) and not _is_whole(model, given.get("state_dict")):
            raise  # the stock code would write placeholders, or one rank's shards
        reason = str(error).rstrip(".")
    logger.warning("This save_pretrained call goes to the stock code, which may drop tied weights: %s.", reason)
    wait_for_all()  # a save in flight may be to the same folder
    writes = given.get("is_main_process", True) and world()[0] == 0
    with stock_overwrites(path) if writes else nullcontext():
        stock(model, *args, **kwargs)


def _stock_only(model: nn.Module, given: dict[str, Any], signature: inspect.Signature) -> str | None:
    if given.get("safe_serialization") is False and "safe_serialization" in signature.parameters:
        return "safe_serialization=False was given"
    if name := next((name for name in _STOCK_ONLY if given.get(name)), None):
        return f"{name} was given"
    if quantizer(model) is None:
        return None
    return layout_for(describe(model).skeleton()).refusal()


def _with_arguments(options: Options, given: dict[str, Any]) -> Options:
    values = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
    if given.get("selected_adapters") is not None:
        values["selected_adapters"] = tuple(given["selected_adapters"])
    return replace(options, trainable_only=False, **values)


def _export(model: nn.Module, path: Path, options: Options, given: dict[str, Any]) -> None:
    """Where the model is sharded and no state dict is given, the first row that holds says who writes.

    this rank has all that the files need   rank 0, as inside GatheredParameters
    inside deferred_exports()               nobody yet
    stock's call is collective too          all ranks
    otherwise                               nobody: rank 0 raises
    """
    rank, size = world()
    writes, state_dict = given.get("is_main_process", rank == 0), given.get("state_dict")
    deferred = _deferred.get()
    if is_sharded(model) and (deferred is not None or (state_dict is None and size > 1)):
        values = _needed_values(model, options, state_dict)
        if values and all(value is not None for value in values.values()):
            # Only rank 0 is sure to have them, and scripts leave is_main_process at True on all ranks.
            state_dict, writes = values, writes and (rank == 0 or state_dict is not None)
        elif deferred is not None:
            if writes:
                disk.make_folder(path)
                deferred.append(DeferredExport(model, path, options))
            return
        elif _stock_is_collective(model):
            writes = rank == 0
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
    report = export(model, path, options, state_dict, writes=writes)
    if given.get("push_to_hub") and writes:
        _push(path, report.files, given)


def _stock_is_collective(model: Any) -> bool:
    """Scripts call save_pretrained on every rank where it gathers: PEFT any DTensor, transformers its own shards."""
    if has_adapters(model):
        return any(map(is_dtensor, model.parameters()))
    return has_distributed_config(model) or tensor_parallel_size(model) > 1


def _needed_values(model: nn.Module, options: Options, state_dict: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries that the files are made from, with None for each that this rank does not have whole.

    With no `state_dict` they are the model's own, which the caller may have gathered.
    """
    described = describe(model)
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
    return tensor is not None and tensor.is_parameter and (value.is_meta or value.numel() != tensor.numel)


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
