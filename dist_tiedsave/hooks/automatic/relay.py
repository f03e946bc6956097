"""Has a launcher pass the run's signals on to the processes that train.

LLaMA-Factory, ms-swift and TRL start the training as a child, and wait for it with no handler. A signal would end them
at once, and with them a container or a Slurm step, before the checkpoint is written. Here such a launcher still ends by
that signal, but only after its child.
"""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dist_tiedsave.hooks.automatic.settings import Settings


def install(subprocess: Any) -> None:
    settings, stock = Settings.of_this_process(), subprocess.Popen.wait
    if settings is None or not settings.options.get("signals"):
        return

    @functools.wraps(stock)
    def wait(child: Any, timeout: float | None = None) -> Any:
        if timeout is not None or threading.current_thread() is not threading.main_thread():
            return stock(child, timeout)
        with _relaying(settings, child.pid):
            return stock(child)

    subprocess.Popen.wait = wait


@contextmanager
def _relaying(settings: Settings, child: int) -> Iterator[None]:
    numbers = [signal.Signals[name] for name in settings.options["signals"]]
    unhandled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def relay(number: int, _: object) -> None:
        received.append(number)
        # Not the child itself: a second signal would break off torchrun's wait for its workers.
        training = [process for process in _family_of(child) if settings.has_signed_in(process)]
        for process in training:
            with suppress(ProcessLookupError):
                os.kill(process, number)
        if len(received) == 1 and not training:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in unhandled:
        signal.signal(number, relay)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _family_of(process: int) -> list[int]:
    import psutil

    with suppress(psutil.Error):
        return [process, *(child.pid for child in psutil.Process(process).children(recursive=True))]
    return []
