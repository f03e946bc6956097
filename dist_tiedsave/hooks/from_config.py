"""`register`, with options that a command line or a YAML file gives."""

from __future__ import annotations

import inspect
import pkgutil
import runpy
from collections.abc import Mapping
from typing import Any

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.register import register


def register_with(target: Any, options: Mapping[str, Any]) -> Handle:
    """They are `register`'s own, but `on_commit` is the name of a function. For a Trainer, there is also `resume`."""
    if not isinstance(options, Mapping):
        raise UsageError(f"The options of dist-tiedsave are {options!r}. Give names and values, as in `every: 15min`.")
    accepted = ["resume", *list(inspect.signature(register).parameters)[1:]]
    for name, value in options.items():
        if name not in accepted:
            raise UsageError(f"dist-tiedsave has no option {name!r}. Give any of: {', '.join(accepted)}.")
        if name in ("resume", "native", "background", "trainable_only") and not isinstance(value, bool):
            raise UsageError(f"{name}={value!r} is not known. Give true or false.")
    given = {name: value for name, value in options.items() if name != "resume"}
    if isinstance(given.get("on_commit"), str):
        given["on_commit"] = _function(given["on_commit"])
    handle = register(target, **given)
    if options.get("resume"):
        from dist_tiedsave.hooks.trainer.subclass import hooked

        hooked(target).shared.resumes_by_default = True
    return handle


def _function(name: str) -> Any:
    where, _, function = name.rpartition(":")
    try:
        return runpy.run_path(where)[function] if where.endswith(".py") else pkgutil.resolve_name(name)
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise UsageError(
            f"on_commit={name!r} was not found ({error!r}). Give it as file.py:function or module:function."
        ) from error
