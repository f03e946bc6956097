"""Finds upstream's classes and objects without importing a library that the user has not."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any


def loaded(module: str, *names: str) -> tuple[type[Any], ...]:
    """The named classes if their module is imported, ready for isinstance."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(cls for cls in found if isinstance(cls, type))


def instances(classes: tuple[type[Any], ...], wanted: Callable[[Any], bool]) -> list[Any]:
    """Live instances. A wrapped module has no pointer back to its wrapper, and users often pass it bare."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*family) if type(found) in family and wanted(found)]

    if (found := search()) or not gc.get_freeze_count():
        return found
    gc.unfreeze()  # gc.freeze() hides objects from the search, and a missed engine would undo a load
    return search()
