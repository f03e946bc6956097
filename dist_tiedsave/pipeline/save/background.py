"""Saves that are in flight behind training."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dist_tiedsave.core.errors import as_ours
from dist_tiedsave.transfer.cpu_memory import CpuMemory


class Background:
    """One front end's save in flight, and the CPU memory that it reads, which is kept from one save to the next."""

    def __init__(self) -> None:
        self.memory = CpuMemory()
        self._thread: threading.Thread | None = None
        # We do not use join(): once Ctrl-C has interrupted that, Python takes the thread for ended.
        self._ended = threading.Event()
        self._error: BaseException | None = None

    def start(self, work: Callable[[], object]) -> None:
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="dist_tiedsave background save")
        self._thread.start()
        _started[self] = None

    def has_succeeded(self) -> bool:
        """Returns False while a save is in flight. It does not wait."""
        return self not in _started or (self._ended.is_set() and self._error is None)

    def wait(self, *, report: bool = True) -> None:
        """Returns when no save is in flight. With `report`, raises the failure of the last one, once."""
        if self not in _started or self._thread is threading.current_thread():
            return
        self._ended.wait()
        if self._error and not report:
            return
        _started.pop(self, None)
        cause, self._error = self._error, None
        if cause:
            error = as_ours(cause)
            raise type(error)(f"The background save failed. {error}") from cause

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        finally:
            self._ended.set()


# Those whose last save has not been waited for, as an ordered set. All saves and loads of a process talk over one
# gloo group, so each has to wait for every one of these.
_started: dict[Background, None] = {}
os.register_at_fork(after_in_child=_started.clear)


def wait_for_all(owner: Background | None = None) -> None:
    """Raises the failure of `owner`'s last save. A call that belongs to no front end raises anyone's."""
    for background in list(_started):
        background.wait(report=owner is None or background is owner)


def wait_in_silence() -> None:
    for background in list(_started):
        background.wait(report=False)


@contextmanager
def failing_the_job() -> Iterator[None]:
    """For `atexit`, where an exception would be printed, and the job would still exit with 0."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@atexit.register
def _at_exit() -> None:
    with failing_the_job():
        wait_for_all()
