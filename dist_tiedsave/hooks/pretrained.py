"""save_pretrained, or a sentence-transformers model's `save`, on registered instances."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.sentence_transformers import write_model_card
from dist_tiedsave.compat.transformers import has_distributed_config, quantizer, tensor_parallel_size
from dist_tiedsave.core.errors import UnsupportedError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.names import DIFFUSION, index_file, model_names_for, single_file
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.model import describe, is_sharded
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.hooks.deferred import DeferredExport
from dist_tiedsave.hooks.file_size import stock_file_size
from dist_tiedsave.hooks.handle import ATTRIBUTE, Handle
from dist_tiedsave.hooks.overrides import class_overrides, method_name, redirected, stock_method
from dist_tiedsave.hooks.pickling import REDUCE, OnlyForCopies, can_have_own_reduce, has_attributes
from dist_tiedsave.layouts import has_adapters, has_own_format, is_diffusers, is_sentence_model, layout_for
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


def overrides_save_pretrained(model: nn.Module) -> bool:
    """Whether a library's model, wrapped or bare, has a save_pretrained of its own."""
    model = unwrap(model)
    if not has_own_format(model):
        return False
    return class_overrides(model) or _users_method(vars(model).get(method_name(model))) is not None


def take_over_save_pretrained(handle: Handle, model: nn.Module, options: Options) -> None:
    """Covers the models inside `model` too, such as the base that merge_and_unload() returns."""
    for module in model.modules():
        if has_own_format(module) and not _is_taken(module, options):
            ours = SaveMethod(module, options, vars(module).get(method_name(module)))
            vars(module)[ours.__name__] = ours
            handle.on_remove(functools.partial(_give_back, weakref.ref(ours)))


@contextmanager
def stock_sentence_save(model: nn.Module) -> Iterator[None]:
    """Gives the sentence-transformers models inside `model` their own `save` back, for the length of one call."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(ours := vars(module).get("save"), SaveMethod):
                stack.enter_context(patched(module, save=ours.__wrapped__))
        yield


def _is_taken(module: nn.Module, options: Options) -> bool:
    current = vars(module).get(method_name(module))
    return isinstance(current, SaveMethod) and current.model is module and current.options is options


def _give_back(reference: weakref.ref[SaveMethod]) -> None:
    ours = reference()
    if ours is None:
        return
    attributes, name = vars(ours.model), ours.__name__
    if attributes.get(name) is ours:
        replaced = attributes[name].replaced
        _leave(attributes, name)
        if replaced is not None:
            attributes[name] = replaced
        if isinstance(replaced, SaveMethod):
            replaced.follow_copies()


def _leave(attributes: dict[str, Any], name: str) -> None:
    attributes.pop(name, None)
    if isinstance(getattr(attributes.get(REDUCE), "__self__", None), SaveMethod):
        del attributes[REDUCE]


def _register_copy(options: Options, model: nn.Module) -> None:
    vars(model)[method_name(model)] = SaveMethod(model, options)


def _users_method(method: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """What the user or another library had put on the instance, beneath any of ours."""
    while isinstance(method, SaveMethod):
        method = method.replaced
    return method


class SaveMethod:
    """An object and not a closure, so that a copy of the model saves its own weights. A pickle does not have it.

    It lives in the model's attributes, so a reference to the model would be a cycle, and `del model` would free no
    memory. A weak one is not enough either: in `deepcopy(model).save_pretrained(path)` the copy is dropped before the
    call. So it holds the model's attributes, and leaves them when the model goes, which ends that cycle.
    """

    def __init__(self, model: nn.Module, options: Options, replaced: Callable[..., Any] | None = None) -> None:
        attributes, name = vars(model), method_name(model)
        self.__name__ = name
        self.options, self.replaced = options, replaced
        self._class, self._attributes = type(model), attributes
        self._model = weakref.ref(model, lambda _: _leave(attributes, name))
        self.follow_copies()

    def follow_copies(self) -> None:
        """copy.copy shares attributes, this one too, unless the model tells it otherwise through `reduce_model`."""
        if can_have_own_reduce(self.model):
            self._attributes[REDUCE] = self.reduce_model

    def reduce_model(self, protocol: int) -> Any:
        """Describes the model as its class does, except that a copy gets a SaveMethod of its own."""
        model = self.model
        reduced: Any = type(model).__reduce_ex__(model, protocol)
        if not has_attributes(reduced):
            return reduced
        create, args, state, *rest = reduced
        # With the original's handle, registering the copy would end the original's registration.
        state = {name: value for name, value in state.items() if name not in (REDUCE, ATTRIBUTE)}
        # A method that the user has put on the instance is bound to the original, as it is in a stock copy.
        if state.get(self.__name__) is not self or _users_method(self.replaced):
            return create, args, state, *rest
        del state[self.__name__]
        return OnlyForCopies(create, functools.partial(_register_copy, self.options)), args, state, *rest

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
        return _users_method(self.replaced) or types.MethodType(getattr(type(model), self.__name__), model)

    def __deepcopy__(self, memo: dict[int, Any]) -> SaveMethod:
        return SaveMethod(copy.deepcopy(self.model, memo), self.options, copy.deepcopy(self.replaced, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Where `reduce_model` has not left this object out, the pickle gets the method that it replaced."""
        if users_method := _users_method(self.replaced):
            return operator.getitem, ([users_method], 0)
        return getattr, (self.model, self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        writer = functools.partial(_write, model, self.options)
        override = _users_method(self.replaced)
        if override is None and class_overrides(model):
            override = functools.partial(getattr(type(model), self.__name__), model)
        if override is None:
            return writer(*args, **kwargs)
        with redirected(model, writer):
            return _on_a_file_system(override, self.options, args, kwargs)


def _on_a_file_system(save: Callable[..., Any], options: Options, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a method that opens files by itself. If its folder is in a bucket, it is given a temporary one."""
    keyword = next((name for name in ("save_directory", "path") if name in kwargs), None)
    directory = kwargs[keyword] if keyword else next(iter(args), None)
    if not (directory and isinstance(directory, (str, Path))):
        return save(*args, **kwargs)
    if who_saves(NestedExport()).who is Who.ALL_RANKS_LATER:
        disk.real_path(as_path(directory))  # refuses a store that needs an upload: the weights would come after it
    with folder_for_stock_save(directory, options) as folder:
        return save(*args, **{**kwargs, keyword: folder}) if keyword else save(folder, *args[1:], **kwargs)


def _write(model: nn.Module, options: Options, /, *args: Any, **kwargs: Any) -> None:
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
        _on_a_file_system(functools.partial(_write, model, options), options, args, kwargs)
        return
    if is_diffusers(model) and options.max_shard_size == DEFAULT_SHARD_SIZE:
        # Many of the tools that take a diffusers model read only a single file.
        options = replace(options, max_shard_size=signature.parameters["max_shard_size"].default)
    options = replace(options, one_file_up_to=stock_file_size(model))
    try:
        reason = _stock_only(model, options, given, signature)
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
        _on_a_file_system(functools.partial(stock, model), options, args, kwargs)


def _takes_state_dict(model: nn.Module) -> bool:
    """If its stock method takes none, a script cannot give it the gathered weights of a sharded model."""
    return not (is_diffusers(model) or is_sentence_model(model))


def _stock_only(model: nn.Module, options: Options, given: dict[str, Any], signature: inspect.Signature) -> str | None:
    """Why this call has to go to the stock code, if it has to."""
    wish = _stock_argument(given, signature)
    if wish and not _takes_state_dict(model) and is_sharded(model) and not _has_all(model, options):
        logger.warning("%s, but only our writer can gather a sharded model, and it writes safetensors.", wish)
        wish = None
    return wish or why_only_stock(model)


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
    """Where the model is sharded and no state dict is given, the first row that holds says who writes.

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
    if is_sharded(model) and (is_deferred or (state_dict is None and size > 1)):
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


def _has_all(model: nn.Module, options: Options) -> bool:
    return all(value is not None for value in _needed_values(model, options, None).values())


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
