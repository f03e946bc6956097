"""Finds upstream's classes and objects without importing a library that the user has not."""

from __future__ import annotations

import gc
import sys
from typing import Any


def loaded(module: str, *names: str) -> tuple[type[Any], ...]:
    """The named classes if their module is imported, ready for isinstance."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(cls for cls in found if isinstance(cls, type))


def instances(classes: tuple[type[Any], ...]) -> list[Any]:
    """Every live instance. A wrapped module has no pointer back to its wrapper, and users often pass it bare."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    return [found for found in gc.get_referrers(*family) if type(found) in family] if family else []
