"""Notes signals, so that the job can finish its step and save before it ends."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import logger
from dist_tiedsave.training.triggers.workers import shield_workers, unshield_workers


class Listener:
    """Its handler only sets `received`, and calls the handler that the script had."""

    def __init__(self, signals: Sequence[signal.Signals]) -> None:
        self.signals = signals
        self.received: int | None = None
        self.received_at = 0.0
        self._earlier: dict[int, Any] = {}
        # The signals whose earlier handler is running, or has to wait for the end of a save or a load.
        self._passing_on: set[int] = set()
        self._held: list[int] | None = None

    def listen(self) -> None:
        """Call it again at any time: if the script has put a handler over ours, ours goes on top once more."""
        for number in self.signals:
            if signal.getsignal(number) == self._handle:
                continue
            if threading.current_thread() is not threading.main_thread():
                if number in self._earlier:
                    continue
                raise UsageError("signals= works only in the main thread, where Python runs signal handlers.")
            self._earlier[number] = signal.signal(number, self._handle)
            _listening[self] = None
            shield_workers(self, self.signals)

    def stop(self) -> None:
        _listening.pop(self, None)
        unshield_workers(self)
        if threading.current_thread() is not threading.main_thread():
            return
        while self._earlier:
            number, earlier = self._earlier.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Around a save or a load, which the script's own handler could upset. That handler runs at the end."""
        held: list[int] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
            for number in dict.fromkeys(held):
                self._pass_on(number, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self.received_at = number, time.monotonic()
        if self._held is None:
            self._pass_on(number, frame)
        else:
            self._held.append(number)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier.get(number)
        # A handler that was put over ours may call ours in turn.
        if not callable(earlier) or earlier is signal.default_int_handler or number in self._passing_on:
            return
        self._passing_on.add(number)
        try:
            earlier(number, frame)
        except (SystemExit, KeyboardInterrupt):
            pass  # the job does end, but only after its checkpoint
        except Exception as error:
            logger.warning("The earlier handler of %s raised %r.", signal.Signals(number).name, error)
        finally:
            self._passing_on.discard(number)


# In the order in which they began to listen.
_listening: dict[Listener, None] = {}


def _stop_all() -> None:
    """A child does not save, so it gets the handlers that it would have had. Or Pool.terminate() would never end."""
    for listener in reversed(list(_listening)):
        listener.stop()


# This comes after the hook of `workers`, which has to see what was being listened for.
os.register_at_fork(after_in_child=_stop_all)
