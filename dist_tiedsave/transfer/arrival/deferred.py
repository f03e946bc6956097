"""Postpones the exports that the user's code asks for on one rank, inside a save in which all ranks take part.

That rank only lists them, and all ranks make them once the user's code has returned.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class NestedExport:
    """A call of save_pretrained, which may come from user code that one of our saves is running."""

    # The call brings a state dict, or is one that scripts make on every rank.
    may_run_now: bool = False


@dataclass(frozen=True)
class _Deferral:
    # Whether it also takes the calls that `may_run_now`.
    takes_all: bool
    exports: list[Any] = field(default_factory=list)


_current: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def deferred_exports(*, takes_all: bool = True) -> Iterator[list[Any]]:
    """Inside, in this thread, an export that needs the other ranks is only added to the list that this yields."""
    deferral = _Deferral(takes_all)
    token = _current.set(deferral)
    try:
        yield deferral.exports
    finally:
        _current.reset(token)


def is_deferred(call: NestedExport) -> bool:
    deferral = _current.get()
    return deferral is not None and (deferral.takes_all or not call.may_run_now)


def defer(export: object) -> None:
    """Lists an export for which the answer was ALL_RANKS_LATER."""
    deferral = _current.get()
    assert deferral is not None
    deferral.exports.append(export)
