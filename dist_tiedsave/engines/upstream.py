"""Finds upstream's classes and objects without importing a library that the user has not."""

from __future__ import annotations

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from dist_tiedsave.core.errors import UnsupportedError


def loaded(module: str, *names: str) -> tuple[type[Any], ...]:
    """The named classes if their module is imported, ready for isinstance.

    If the library is imported and has no such module or class, this raises: to answer "none" would
    pass its shards off as whole tensors.
    """
    imported = sys.modules.get(module)
    if imported is None:
        _require_findable(module)
        return ()
    for name in names:
        if not hasattr(imported, name):
            raise _moved(f"{module}.{name}")
    return tuple(getattr(imported, name) for name in names)


def _require_findable(module: str) -> None:
    """Looks one step below the innermost package that is imported, which imports nothing."""
    package = module.rpartition(".")[0]
    if package and sys.modules.get(package) is None:
        _require_findable(package)
    elif package and not _exists(module):
        raise _moved(module)


@functools.cache
def _exists(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _moved(name: str) -> UnsupportedError:
    library = name.partition(".")[0]
    return UnsupportedError(
        f"This release of {library} has no {name}, without which its tensors cannot be recognised. "
        f"Upgrade dist-tiedsave, or install a release of {library} that it supports."
    )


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
