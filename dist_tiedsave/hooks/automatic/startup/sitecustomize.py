"""Runs at the start of every Python process under `dist-tiedsave run`.

Some of those have another interpreter, perhaps an old one without this package. So this file keeps to the syntax of
Python 3.6, and imports the package only once a framework has been imported.
"""

import importlib
import importlib.util
import os
import sys

# typing takes longer to import than Python does to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# As in settings.py.
_VARIABLE = "PYTHON_TIEDSAVE_RUN"
_FRAMEWORKS = ("transformers.trainer", "accelerate.accelerator", "deepspeed.runtime.engine", "torch")


class _AfterImport:
    """A finder that has others find the module, and calls a function with it once it has run."""

    def __init__(self, calls: "dict[str, Callable[[ModuleType], None]]") -> None:
        self._calls = calls
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in self._calls or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _ThenCall(spec.loader, self._calls[name])
        return spec  # type: ignore[no-any-return]


class _ThenCall:
    """Stands in for a loader until the module runs."""

    def __init__(self, loader: "Any", call: "Callable[[ModuleType], None]") -> None:
        self._loader, self._call = loader, call

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._call(module)


def _has_package() -> bool:
    return sys.version_info >= (3, 10) and importlib.util.find_spec("dist_tiedsave") is not None


def _watch_framework(module: "ModuleType") -> None:
    if _has_package():
        importlib.import_module("dist_tiedsave.hooks.automatic.registering").watch(module)
    elif module.__name__ != "torch":
        sys.exit(f"dist-tiedsave run: {sys.executable} does not have dist_tiedsave. Install it there too.")


def _relay_signals(module: "ModuleType") -> None:
    if _has_package():
        importlib.import_module("dist_tiedsave.hooks.automatic.relay").install(module)


def _watch_imports(settings: str) -> None:
    calls: dict[str, Callable[[ModuleType], None]] = dict.fromkeys(_FRAMEWORKS, _watch_framework)
    if "signals" in settings:
        calls["subprocess"] = _relay_signals
    sys.meta_path.insert(0, _AfterImport(calls))
    for name in [name for name in calls if name in sys.modules]:  # a .pth file may have imported it
        calls[name](sys.modules[name])


def _run_the_users_own() -> None:
    """This file has hidden any other of its name. The process gets the sys.path that it would have had."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if os.environ.get(_VARIABLE):
        _watch_imports(os.environ[_VARIABLE])
    _run_the_users_own()
