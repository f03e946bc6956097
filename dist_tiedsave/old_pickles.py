"""Lets the pickles of releases 0.1.0 and 0.2.0 open. No other file knows of them.

Those releases left their patches in the pickle of a registered model or Accelerator, so it names classes of ours by
the modules that they were in. A pickle made today names none (`hooks/pickling.py`). If you move or rename a class that
is in `_OLD_NAMES`, change its line there. A module that still defines an old name keeps it, so do not use one again.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Each name that an old pickle can hold, and what stands for it now.
_OLD_NAMES = {
    "core.options.DefaultTimeout": "core.options.DefaultTimeout",
    "core.options.Options": "core.options.Options",
    "hooks.accelerate.bare.LoadHook": "hooks.accelerate.bare.LoadHook",
    "hooks.accelerate.bare.SaveHook": "hooks.accelerate.bare.SaveHook",
    "hooks.accelerate.progress.Progress": "old_pickles._Dropped",
    "hooks.accelerate.progress.ThenWatch": "old_pickles._Dropped",
    "hooks.accelerate.registered._Registered": "old_pickles._OldRegistration",
    "hooks.handle.Handle": "hooks.handle.Handle",
    "hooks.prepare._Prepare": "old_pickles._OldPrepare",
    "hooks.pretrained.SavePretrained": "old_pickles._OldSavePretrained",
    "pipeline.contents.Report": "Report",
    "training.policy.Policy": "training.policy.Policy",
    "training.position.Position": "Position",
    "training.saver.Saver": "old_pickles._old_saver",
    "training.steps.StepCounter": "old_pickles._Dropped",
}
_OLD_MODULES = {f"{__package__}.{old}".rpartition(".")[0] for old, new in _OLD_NAMES.items() if old != new}
# What those releases put on an Accelerator.
_OLD_HANDLE = "_tiedsave_handle"
_OLD_METHODS = (
    *("save_state", "load_state", "save_model", "end_training"),
    *("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader"),
)


class _Dropped:
    """Stands for an object that a new registration makes anew."""


class _OldSavePretrained:
    def __setstate__(self, state: dict[str, Any]) -> None:
        from dist_tiedsave.hooks.pretrained import SaveMethod

        method: Any = self
        method.__class__ = SaveMethod
        method.__init__(state["model"], state["options"], state.get("replaced"))


class _OldPrepare:
    """Wrapped the `prepare` methods of a Trainer's Accelerator. Now it only passes the call on."""

    stock: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.stock,)


def _old_saver(options: Any, native: bool, in_background: bool, policy: Any = None) -> Any:
    """No handle comes with the pickle, so nothing could ask whether a save is due. A signal must not be caught."""
    from dist_tiedsave.training.save.saver import Saver

    return Saver(options, native, in_background, policy and dataclasses.replace(policy, every=None, signals=()))


class _OldRegistration:
    """Held the methods of a registered Accelerator. Now it registers that Accelerator again, with the same options.

    This waits for the first call of one of the methods, because the models may be incomplete until the pickle ends.
    """

    # The pickle asks for these by name.
    save_state = load_state = save_model = end_training = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._accelerator, self._folder = state["accelerator"], state.get("folder")
        if "saver" in state:
            self._saver = state["saver"]
        else:  # release 0.1.0
            self._saver = _old_saver(state["options"], state["native"], state["in_background"])
        # The Accelerator's attributes come later in the pickle, which looks for this method on the instance.
        vars(self._accelerator)["__setstate__"] = self._replace_old_patches

    def _replace_old_patches(self, state: dict[str, Any]) -> None:
        from dist_tiedsave.hooks.handle import Handle

        attributes = vars(self._accelerator)
        del attributes["__setstate__"]
        attributes.update({name: value for name, value in state.items() if name not in (_OLD_HANDLE, *_OLD_METHODS)})
        handle = Handle(self._accelerator)
        for name in _OLD_METHODS:
            handle.patch(self._accelerator, name, functools.partial(self._register_and_call, name))

    def _register_and_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        from dist_tiedsave.hooks.accelerate.registered import take_over

        if self._saver is not None:
            take_over(self._accelerator, self._saver, self._folder)  # which removes the handle made above
            self._saver = None
        return getattr(self._accelerator, name)(*args, **kwargs)


def _find_old_name(module: str, name: str) -> Any:
    """The `__getattr__` of an old module. It imports only what a pickle asks for."""
    new_name = _OLD_NAMES.get(f"{module}.{name}".removeprefix(f"{__package__}."))
    if new_name is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    new_module, _, new_name = f"{__package__}.{new_name}".rpartition(".")
    return getattr(importlib.import_module(new_module), new_name)


class _Package(ModuleType):
    """A package with an old module that still exists. Python sets that as an attribute once it has imported it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if isinstance(value, ModuleType) and value.__name__ in _OLD_MODULES:
            vars(value)["__getattr__"] = functools.partial(_find_old_name, value.__name__)


def _install() -> None:
    """Makes each old module answer to its old names, whether it still exists or not. It imports only packages."""
    packages = {name.rpartition(".")[0] for name in _OLD_MODULES}
    for name in sorted(packages | _OLD_MODULES):
        if importlib.util.find_spec(name) is None:
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
            vars(module)["__getattr__"] = functools.partial(_find_old_name, name)
            sys.modules[name] = module
        elif name in _OLD_MODULES:
            sys.modules[name.rpartition(".")[0]].__class__ = _Package


_install()
