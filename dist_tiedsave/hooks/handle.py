"""What `register` returns, and the patches that it can take back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dist_tiedsave.checkpoint import background

ATTRIBUTE = "_tiedsave_handle"
_ABSENT = object()


class Handle:
    """Changes one instance, never a class. As a context manager it removes itself at the end."""

    def __init__(self, target: object) -> None:
        if earlier := vars(target).get(ATTRIBUTE):
            earlier.remove()
        self._undo: list[Callable[[], None]] = []
        self.patch(target, ATTRIBUTE, self)

    def wait(self) -> None:
        """Returns when a background save is on disk, or raises its failure."""
        background.wait()

    def remove(self) -> None:
        """Waits, and restores stock behaviour."""
        try:
            self.wait()
        finally:
            while self._undo:
                self._undo.pop()()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the target keeps the patches, which are plain attributes, but cannot undo the original's.
        return {"_undo": []}

    def patch(self, target: object, name: str, value: object) -> None:
        """Sets an attribute until `remove`. A handle that is kept does not keep the target or the value alive."""
        before = vars(target).get(name, _ABSENT)
        weak_target, weak_value = weakref.ref(target), weakref.ref(value)

        def undo() -> None:
            target, value = weak_target(), weak_value()
            if target is not None and value is not None and vars(target).get(name) is value:
                _put(target, name, before)

        _put(target, name, value)
        self.on_remove(undo)

    def on_remove(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)


@contextmanager
def patched(target: object, **values: Any) -> Iterator[None]:
    """Sets instance or module attributes for the length of one call."""
    before = {name: vars(target).get(name, _ABSENT) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            _put(target, name, value)


def _put(target: object, name: str, value: object) -> None:
    if value is _ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
