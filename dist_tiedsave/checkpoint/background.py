"""Saves that are in flight behind training. Every other save and load waits for them."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from dist_tiedsave.core.errors import as_ours


class _Flight:
    def __init__(self, work: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        # Not join(): once Ctrl-C has interrupted that, Python takes the thread for ended.
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self._run, args=(work,), name="dist_tiedsave background save")

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self.error = error
        finally:
            self.ended.set()


_flights: list[_Flight] = []
os.register_at_fork(after_in_child=_flights.clear)


def start(work: Callable[[], object]) -> None:
    flight = _Flight(work)
    flight.thread.start()
    _flights.append(flight)


def wait() -> None:
    """Returns when no save is in flight. If the last one failed, raises its error, once."""
    for flight in list(_flights):
        if flight.thread is threading.current_thread():
            continue
        flight.ended.wait()
        if flight in _flights:
            _flights.remove(flight)
            if flight.error:
                error = as_ours(flight.error)
                raise type(error)(f"The background save failed. {error}") from flight.error


@atexit.register
def _at_exit() -> None:
    try:
        wait()
    except Exception:
        # An exception here would be printed, and the job would still exit with 0.
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
