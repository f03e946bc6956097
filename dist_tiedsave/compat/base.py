"""Looks up upstream's names. One that was renamed raises VersionError, and is never taken for an absent feature."""

from __future__ import annotations

import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from dist_tiedsave.core.errors import UnsupportedError


class VersionError(UnsupportedError):
    """An installed library lacks a name that we rely on."""


def version(library: str) -> str:
    """The version of the code that runs, or else of what is installed. It imports nothing."""
    module = sys.modules.get(library)
    if module is not None:
        return str(module.__version__)
    return importlib.metadata.version(library)


def at_least(library: str, floor: str) -> bool:
    """Compares release numbers only, so that a pre-release such as 2.13.0a0 counts as 2.13."""
    return release_numbers(version(library)) >= release_numbers(floor)


@functools.cache
def release_numbers(text: str) -> tuple[int, ...]:
    """The leading numbers. NVIDIA's images have versions such as 2.6.0a0+ecf3bae, which count as 2.6.0."""
    numbers = re.split(r"[^\d.]", text)[0]
    return tuple(int(number) for number in numbers.split(".") if number)


def _lacks(library: str, name: str) -> str:
    """The message of a VersionError."""
    return (
        f"{library} {version(library)} has no {name}, which dist-tiedsave relies on. "
        f"Upgrade dist-tiedsave, or install a release of {library} that its README lists as supported."
    )


def need(owner: object, name: str, *, library: str) -> Any:
    """An attribute of one of the library's objects, classes or modules."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        label = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
        raise VersionError(_lacks(library, f"{label}.{name}")) from error


def imported(module: str, name: str) -> Any:
    """What `from module import name` gives. A library that is not installed at all raises ImportError as usual."""
    if (found := getattr(sys.modules.get(module), name, None)) is not None:
        return found
    library = module.partition(".")[0]
    importlib.import_module(library)
    try:
        home = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise VersionError(_lacks(library, module)) from error
    return need(home, name, library=library)


def loaded(module: str, *names: str) -> tuple[type[Any], ...]:
    """The named classes if their module is imported, ready for isinstance. It imports nothing.

    If the library is imported and has no such module or class, this raises: to answer "none" would
    pass its shards off as whole tensors.
    """
    home = sys.modules.get(module)
    if home is None:
        _require_findable(module)
        return ()
    library = module.partition(".")[0]
    return tuple([need(home, name, library=library) for name in names])


def _require_findable(module: str) -> None:
    """Looks one step below the innermost package that is imported, which imports nothing."""
    package = module.rpartition(".")[0]
    if package and sys.modules.get(package) is None:
        _require_findable(package)
    elif package and not _exists(module):
        raise VersionError(_lacks(module.partition(".")[0], module))


@functools.cache
def _exists(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def check_class(module: str, name: str, *attributes: str) -> None:
    """If the module is imported, it must have this class, and the class these attributes."""
    for cls in loaded(module, name):
        for attribute in attributes:
            need(cls, attribute, library=module.partition(".")[0])


def check_mentions(module: str, *names: str) -> None:
    """If the module is imported, its code must use these names. This is for attributes that only instances have."""
    home = sys.modules.get(module)
    if home is None:
        _require_findable(module)
        return
    for name in names:
        if name not in _names_used_by(home):
            raise VersionError(_lacks(module.partition(".")[0], f"{name} in {module}"))


@functools.cache
def _names_used_by(module: ModuleType) -> frozenset[str]:
    """Read from the module's file, since other libraries patch the functions that are in memory."""
    spec: Any = module.__spec__
    return frozenset(_names_in(spec.loader.get_code(spec.name)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@dataclass(frozen=True)
class Mark:
    """An attribute that upstream sets on some objects only, as DeepSpeed sets `ds_shape` on what it has partitioned.

    An object without it looks the same whether it is unmarked or the mark was renamed. So the answer is None only
    while the code of `module` still uses the name.
    """

    name: str
    module: str
    # The oldest release that is known to have it there. Older ones are not checked.
    since: str = "0"

    def on(self, owner: object) -> Any:
        return self._checked(getattr(owner, self.name, None))

    def own(self, owner: object) -> Any:
        """Like `on`, but it ignores the class, and what a wrapper would fetch from the module inside it."""
        return self._checked(vars(owner).get(self.name))

    def check(self) -> None:
        library = self.module.partition(".")[0]
        if sys.modules.get(library) is not None and (self.since == "0" or at_least(library, self.since)):
            check_mentions(self.module, self.name)

    def _checked(self, value: Any) -> Any:
        # This runs for every tensor, and a module's code does not change while it is imported.
        if value is None and (self.name, sys.modules.get(self.module)) not in _marks_in_use:
            self.check()
            if home := sys.modules.get(self.module):
                _marks_in_use.add((self.name, home))
        return value


_marks_in_use: set[tuple[str, ModuleType]] = set()


def instances(classes: tuple[type[Any], ...], wanted: Callable[[Any], bool]) -> list[Any]:
    """Finds live instances. A wrapped module has no pointer back to its wrapper, and users often pass it bare."""
    family = list(classes)
    for cls in family:  # the list grows as it is read, and so comes to hold subclasses of any depth
        family += type.__subclasses__(cls)

    def search() -> list[Any]:
        return [found for found in gc.get_referrers(*family) if type(found) in family and wanted(found)]

    if (found := search()) or not gc.get_freeze_count():
        return found
    gc.unfreeze()  # gc.freeze() hides objects from the search, and a missed engine would undo a load
    return search()
