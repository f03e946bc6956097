"""torch's nn.Module: its tables of tensors, children and hooks, and the wrappers that torch puts around it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat.base import check_class, check_mentions, imported, loaded, need

_need = functools.partial(need, library="torch")
_MODULE = "torch.nn.modules.module"
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_DYNAMO = "torch._dynamo.eval_frame"

# Keys of vars(module), for the code that builds or restores a module's attributes.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
STATE_DICT_PRE_HOOKS, STATE_DICT_HOOKS = "_state_dict_pre_hooks", "_state_dict_hooks"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
COMPILED_CALL = "_compiled_call_impl"
_LOAD_PRE_HOOKS, _LOAD_POST_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
_LOAD = "_load_from_state_dict"
_NON_PERSISTENT = "_non_persistent_buffers_set"


@dataclass(frozen=True)
class Wrapper:
    """Classes that keep the module that they wrap under one attribute."""

    classes: tuple[type[Any], ...]
    attribute: str
    library: str = "torch"

    def inside(self, wrapper: nn.Module) -> nn.Module:
        module: nn.Module = need(wrapper, self.attribute, library=self.library)
        return module


def check() -> None:
    check_mentions(_MODULE, PARAMETERS, BUFFERS, CHILDREN, _NON_PERSISTENT, *FORWARD_HOOKS)
    check_mentions(_MODULE, STATE_DICT_PRE_HOOKS, STATE_DICT_HOOKS, _LOAD_PRE_HOOKS, _LOAD_POST_HOOKS)
    check_class(_MODULE, "Module", _LOAD, COMPILED_CALL, "_version")
    check_class("torch.nn", "RNNBase", "_init_flat_weights")
    loaded(_MODULE, "_WrappedHook", "_IncompatibleKeys")
    check_mentions(_CHECKPOINTING, "ActivationWrapper", "_checkpoint_wrapped_module")
    check_mentions(_DYNAMO, "OptimizedModule", "_orig_mod")


def torch_wrappers() -> list[Wrapper]:
    """The wrappers of DDP, activation checkpointing and torch.compile."""
    return [
        Wrapper((nn.parallel.DistributedDataParallel, nn.DataParallel), "module"),
        Wrapper(loaded(_CHECKPOINTING, "ActivationWrapper"), "_checkpoint_wrapped_module"),
        Wrapper(loaded(_DYNAMO, "OptimizedModule"), "_orig_mod"),
    ]


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, so that a write to it is a write to the module. A value may be None."""
    return _table(module, PARAMETERS)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return _table(module, BUFFERS)


def non_persistent_buffers_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own buffers that state_dict() leaves out."""
    names = _need(module, _NON_PERSISTENT)
    return {name: buffer for name, buffer in buffers_of(module).items() if name in names and buffer is not None}


def children_of(module: nn.Module) -> dict[str, Any]:
    return _table(module, CHILDREN)


def state_dict_pre_hooks(module: nn.Module) -> list[Any]:
    return list(_table(module, STATE_DICT_PRE_HOOKS).values())


def state_dict_hooks(module: nn.Module) -> list[Any]:
    return list(_table(module, STATE_DICT_HOOKS).values())


def load_pre_hooks(module: nn.Module) -> list[Any]:
    return list(_table(module, _LOAD_PRE_HOOKS).values())


def load_post_hooks(module: nn.Module) -> list[Any]:
    return list(_table(module, _LOAD_POST_HOOKS).values())


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    table: dict[str, Any] = need(module, name, library="torch")
    return table


def load_overrides(module: nn.Module) -> list[Any]:
    """Each `_load_from_state_dict` that the module or one of its classes puts before torch's."""
    _need(nn.Module, _LOAD)
    holders = [module, *(cls for cls in type(module).__mro__ if cls is not nn.Module)]
    return [vars(holder)[_LOAD] for holder in holders if _LOAD in vars(holder)]


def load_own_tensors(module: nn.Module, *arguments: Any) -> None:
    """One module's step of `load_state_dict`, pre-hooks included. The arguments are those of a pre-hook."""
    _need(module, _LOAD)(*arguments)


def without_load_hooks(module: nn.Module, keeps: Callable[[Any], bool]) -> dict[str, Any]:
    """The attributes that would leave it only the load hooks that `keeps` picks."""
    tables = {name: _table(module, name) for name in (_LOAD_PRE_HOOKS, _LOAD_POST_HOOKS)}
    return {name: {key: hook for key, hook in table.items() if keeps(hook)} for name, table in tables.items()}


def with_plain_loading(module: nn.Module) -> dict[str, Any]:
    """The attribute that would have it load its tensors with torch's own code, and miss none."""

    def load(state: Any, prefix: str, metadata: Any, strict: bool, _: Any, __: Any, errors: list[str]) -> None:
        _need(nn.Module, _LOAD)(module, state, prefix, metadata, strict, [], [], errors)

    return {_LOAD: load}


def state_version(module: nn.Module) -> int:
    """What `state_dict()` records, so that a later release of the class can migrate it."""
    return int(_need(module, "_version"))


def incompatible_keys(missing: list[str], unexpected: list[str]) -> Any:
    """The argument of a load post-hook. It shares the lists, which the hook may edit."""
    return imported(_MODULE, "_IncompatibleKeys")(missing, unexpected)


def hook_function(hook: Any) -> Any:
    """The function that was registered. torch keeps each load pre-hook in a wrapper."""
    return _need(hook, "hook") if isinstance(hook, loaded(_MODULE, "_WrappedHook")) else hook


def notice_new_weights(module: nn.Module) -> None:
    """An LSTM runs on a list of its weights, which a write to its table does not renew."""
    if isinstance(module, nn.RNNBase):
        _need(module, "_init_flat_weights")()
