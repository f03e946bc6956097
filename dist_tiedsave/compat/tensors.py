"""The private side of torch's tensors, and the marks that bitsandbytes and torchao put on theirs."""

from __future__ import annotations

import torch

from dist_tiedsave.compat.base import Mark, check_class, imported, need

_QUANT_STATE = Mark("quant_state", "bitsandbytes.nn.modules")
# torchao's float8 weights may carry a scale, which it computes from the values where there is none.
CACHED_SCALE = Mark("_precomputed_scale", "torchao.float8.fsdp_utils")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def check() -> None:
    check_class("torch._C", "DisableTorchFunctionSubclass")
    check_class("torch", "UntypedStorage", "_cdata")
    check_class("torch", "Tensor", "_version", *_GRADIENT_HOOKS)
    _QUANT_STATE.check()
    CACHED_SCALE.check()


def is_ordinary(value: object) -> bool:
    """Whether it is a tensor or a parameter, and of no subclass. Most are, and can then skip the slower questions."""
    return type(value) is torch.Tensor or type(value) is torch.nn.Parameter


def plain_view(value: torch.Tensor) -> torch.Tensor:
    """The memory of a tensor of any subclass, reached without running that subclass's code."""
    if is_ordinary(value):
        return value.data
    with imported("torch._C", "DisableTorchFunctionSubclass")():
        return value.data.as_subclass(torch.Tensor)


def storage_id(value: torch.Tensor) -> int:
    """Tells storages apart even where they are empty, and so have no address."""
    return int(need(value.untyped_storage(), "_cdata", library="torch"))


def is_packed(param: torch.Tensor) -> bool:
    """Whether it holds bitsandbytes' 4-bit values, whatever its dtype says."""
    return _QUANT_STATE.on(param) is not None


def count_writes(value: torch.Tensor) -> int:
    """The in-place operations on it so far. Those through `.data` are not counted, and none in inference mode."""
    return 0 if value.is_inference() else int(need(value, "_version", library="torch"))


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object gets the other's memory and attributes, and `first` keeps its gradient hooks.

    The object lists its hooks, but autograd calls them through what is swapped, so they have to be set again.
    """
    torch.utils.swap_tensors(first, second)
    for name in _GRADIENT_HOOKS:
        if hooks := need(first, name, library="torch"):
            setattr(first, name, hooks)


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. A write through `.data` or by a captured graph is not counted."""
    return 0 if tensor.is_inference() else int(need(tensor, "_version", library="torch"))
