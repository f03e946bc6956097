"""What `register` returns, and the patches that it can take back."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from dist_tiedsave.core.patches import ABSENT, put
from dist_tiedsave.pipeline.background import wait_for_all
from dist_tiedsave.training.saver import Saver

ATTRIBUTE = "_tiedsave_handle"


class Handle:
    """Changes one instance, never a class. As a context manager it removes itself at the end."""

    # A model has none, and nor has a handle that was pickled.
    _saver: Saver | None = None

    def __init__(self, target: object, saver: Saver | None = None) -> None:
        if earlier := vars(target).get(ATTRIBUTE):
            earlier.remove()
        self._undo: list[Callable[[], None]] = []
        self._saver = saver
        self.patch(target, ATTRIBUTE, self)

    def wait(self) -> None:
        """Returns when a background save is on disk, or raises its failure."""
        if self._saver:
            self._saver.wait()
        else:
            wait_for_all()

    def remove(self) -> None:
        """Waits, and restores stock behaviour."""
        try:
            if self._saver:
                self._saver.close()
            else:
                wait_for_all()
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
        before = vars(target).get(name, ABSENT)
        weak_target, weak_value = weakref.ref(target), weakref.ref(value)

        def undo() -> None:
            target, value = weak_target(), weak_value()
            if target is not None and value is not None and vars(target).get(name) is value:
                put(target, name, before)

        put(target, name, value)
        self.on_remove(undo)

    def on_remove(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)
