"""What the doctor changes about its own process while it runs."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dist_tiedsave.core.log import logger

_ASKS_FOR_CPU = "ACCELERATE_USE_CPU"


def launcher_asks_for_cpu() -> bool:
    return os.environ.get(_ASKS_FOR_CPU, "").lower() in ("true", "1")


@contextmanager
def own_settings() -> Iterator[None]:
    """`accelerate launch` passes on its config's engine and precision, which are meant for the user's model."""
    names = [name for name in os.environ if name.startswith("ACCELERATE_") and name != _ASKS_FOR_CPU]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """NCCL, gloo and DeepSpeed log to the standard output, where they would spoil the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Launchers and schedulers end a job by SIGTERM, whose default action would leave the doctor's files behind."""

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second one would interrupt the deleting
        sys.exit(128 + number)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def noting(notes: list[str]) -> Iterator[None]:
    """Adds the package's warnings to `notes`, so that they are in a bug report."""

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notes.append(record.getMessage())

    handler = Notes(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
