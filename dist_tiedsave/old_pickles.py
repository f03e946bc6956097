"""Lets the pickles of released versions open. They name modules of ours that have since moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {"training.saver": "training.save.saver", "training.steps": "training.data.steps"}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__package__}.{_MOVED[self.__name__.partition('.')[2]]}"), name)


for _name in _MOVED:
    sys.modules[f"{__package__}.{_name}"] = _MovedModule(f"{__package__}.{_name}")
