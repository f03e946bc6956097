"""What `register` returns, and the patches that it can take back."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.hooks import pickling
from dist_tiedsave.pipeline.save.background import wait_for_all
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.training.resume.position import Position
from dist_tiedsave.training.save.saver import Saver

ATTRIBUTE = "_tiedsave_handle"


class Loop(Protocol):
    """A front end that knows the script's training loop."""

    def resume(self, path: Path | None) -> Position: ...

    def due(self) -> bool: ...


class Handle:
    """One registration, which changes an instance and never a class. A `with` block removes it at its end."""

    # A model's handle has neither, and nor has a copy of a handle.
    _saver: Saver | None = None
    _loop: weakref.ref[Loop] | None = None

    def __init__(self, target: object, saver: Saver | None = None) -> None:
        if earlier := vars(target).get(ATTRIBUTE):
            earlier.remove()
        self._undo: list[Callable[[], None]] = []
        self._saver = saver
        self.patch(target, ATTRIBUTE, self)

    def serve(self, loop: Loop) -> None:
        """Sends `resume` and `due` to `loop`, which the target has to keep alive."""
        self._loop = weakref.ref(loop)

    def resume(self, path: str | os.PathLike[str] | None = None) -> Position:
        """Goes on from `path`, or from the newest valid checkpoint if there is one. Collective.

        An Accelerator is loaded now, and its data loaders are positioned. A Trainer is at its next train().
        """
        return self._served("resume").resume(None if path is None else as_path(path))

    def due(self) -> bool:
        """Whether to save now, because of `every` or `signals`. Collective, and the same on all ranks."""
        return self._served("due").due()

    def _served(self, call: str) -> Loop:
        loop = self._loop() if self._loop else None
        if loop is None:
            raise UsageError(
                f"{call}() needs the handle of an Accelerator or a Trainer that is still registered. "
                "For a DeepSpeed engine or a model, use a Checkpointer."
            )
        return loop

    def wait(self) -> Report | None:
        """Returns the last checkpoint's report once it is on disk, or raises the failure of a background save."""
        if self._saver:
            return self._saver.wait()
        wait_for_all()
        return None

    def remove(self) -> None:
        """Waits for a background save, and restores stock behaviour."""
        try:
            if self._saver:
                self._saver.close()
            else:
                wait_for_all()
        finally:
            self._loop = None
            while self._undo:
                self._undo.pop()()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        """A script may keep its handle in an object that it copies. The copy cannot undo the original's patches."""
        return {"_undo": []}

    def patch(self, target: object, name: str, value: object) -> None:
        """Sets an attribute until `remove`. Pickles and copies of the target do not have it."""
        self.on_remove(pickling.patch(target, name, value))

    def on_remove(self, undo: Callable[[], None]) -> None:
        self._undo.append(undo)
