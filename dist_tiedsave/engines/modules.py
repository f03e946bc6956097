"""Copies of a module tree that share its tensors but not its wrappers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from dist_tiedsave.engines import dtensor, fsdp1, zero
from dist_tiedsave.engines.upstream import loaded

# Gets a module, its name prefix and its copy, whose parameters and buffers it may replace.
Visit = Callable[[nn.Module, str, nn.Module], None]


def _wrapper_attributes() -> list[tuple[tuple[type[Any], ...], str]]:
    checkpointing = loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
    return [
        ((nn.parallel.DistributedDataParallel, nn.DataParallel, *zero.engine_classes()), "module"),
        (fsdp1.wrapper_classes(), "_fsdp_wrapped_module"),
        (checkpointing, "_checkpoint_wrapped_module"),
        (loaded("torch._dynamo.eval_frame", "OptimizedModule"), "_orig_mod"),
    ]


def unwrap(module: nn.Module, wrappers: list[tuple[tuple[type[Any], ...], str]] | None = None) -> nn.Module:
    wrappers = wrappers or _wrapper_attributes()
    for classes, attribute in wrappers:
        if isinstance(module, classes):
            return unwrap(getattr(module, attribute), wrappers)
    return module


def bare_copy(model: nn.Module, visit: Visit) -> nn.Module:
    """The copy's state_dict() has clean names, honours the model's own hooks, and starts no collective."""
    wrappers = _wrapper_attributes()

    def copy(module: nn.Module, prefix: str) -> nn.Module:
        module = unwrap(module, wrappers)
        # FSDP2 reshards in these hooks, which swaps the parameters, so they run before the copy is made.
        for hook in module._state_dict_pre_hooks.values():
            hook(module, prefix, True)
        bare = object.__new__(dtensor.original_class(module))
        vars(bare).update(vars(module))
        for patched in ("state_dict", "save_pretrained", "forward", "_compiled_call_impl"):
            vars(bare).pop(patched, None)
        for hooks in ("_state_dict_pre_hooks", "_forward_pre_hooks", "_forward_hooks"):
            vars(bare)[hooks] = OrderedDict()
        vars(bare).update(_parameters=dict(module._parameters.items()), _buffers=dict(module._buffers.items()))
        visit(module, prefix, bare)
        children = module._modules.items()
        vars(bare)["_modules"] = {n: None if m is None else copy(m, f"{prefix}{n}.") for n, m in children}
        return bare

    return copy(model, "")
