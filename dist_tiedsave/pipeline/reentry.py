"""Refuses a save that begins in the middle of another call in the same thread, as one from a signal handler does.

It would find the live objects half changed, and would mix its messages with those of the call that it interrupts.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

from dist_tiedsave.core.errors import UsageError

_running: ContextVar[str | None] = ContextVar("running", default=None)


def refuse_interruption(call: str, running: str) -> NoReturn:
    raise UsageError(
        f"{call} was called in the middle of {running}, perhaps by a signal handler. Let the handler set a flag, "
        "and save at the end of the training step."
    )


def refuse_to_interrupt(call: str) -> None:
    if running := _running.get():
        refuse_interruption(call, running)


@contextmanager
def not_reentrant(call: str) -> Iterator[None]:
    refuse_to_interrupt(call)
    with _now_running(call):
        yield


@contextmanager
def users_code() -> Iterator[None]:
    """Around hooks and overrides, which may save and load models of their own."""
    with _now_running(None):
        yield


@contextmanager
def _now_running(call: str | None) -> Iterator[None]:
    token = _running.set(call)
    try:
        yield
    finally:
        _running.reset(token)
