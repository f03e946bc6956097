"""When a run saves, what it keeps and what a resume may change. The options are checked once, where they come in."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING

from dist_tiedsave.core.errors import UsageError

if TYPE_CHECKING:
    from dist_tiedsave.pipeline.save.contents import Report

Interval = float | timedelta | str
Signals = Iterable[int | str] | int | str
OnCommit = Callable[["Report"], object]

FRESH_KINDS = ("optimizer", "scheduler", "lr", "data", "rng")

_SECONDS_IN = {
    "ms": 0.001,
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86_400,
}
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
# The first two cannot be caught. After one of the others, the process cannot finish its step.
_FATAL_SIGNALS = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")


@dataclass(frozen=True)
class Policy:
    # In seconds.
    every: float | None = None
    signals: tuple[signal.Signals, ...] = ()
    keep_state: int | None = None
    # What the resume under way leaves as the script built it.
    fresh: frozenset[str] = frozenset()
    strict: bool = True
    # The rest of `fresh=`, which an earlier resume has applied.
    spent: frozenset[str] = frozenset()
    keep_every: int | None = None
    on_commit: OnCommit | None = None

    @property
    def fresh_once(self) -> frozenset[str]:
        """The part of `fresh=` that must not be applied twice. A second "lr" changes nothing."""
        return (self.fresh | self.spent) - {"lr"}

    def with_spent(self, spent: frozenset[str]) -> Policy:
        return replace(self, fresh=(self.fresh | self.spent) - spent, spent=spent)

    @property
    def has_triggers(self) -> bool:
        return self.every is not None or bool(self.signals)


def checked_policy(
    *,
    every: Interval | None,
    signals: Signals | None,
    keep_state: int | None,
    fresh: Iterable[str] | str | None,
    strict: bool,
    keep_every: int | None = None,
    on_commit: OnCommit | None = None,
    names: Collection[str] = (),
) -> Policy:
    """`names` are those of a Checkpointer's state."""
    if keep_state is not None and (type(keep_state) is not int or keep_state < 1):
        raise UsageError(f"keep_state={keep_state!r} is not a number of checkpoints. Give 1 or more, or None for all.")
    if keep_every is not None and (type(keep_every) is not int or keep_every < 1):
        raise UsageError(f"keep_every={keep_every!r} is not a number of steps. Give 1 or more, or None.")
    if on_commit is not None and not callable(on_commit):
        raise UsageError(f"on_commit={on_commit!r} cannot be called. Give a function that takes a Report.")
    if not isinstance(strict, bool):
        raise UsageError(f"strict={strict!r} is not known. Give True or False.")
    accepted = list(dict.fromkeys([*FRESH_KINDS, *names]))
    left = _listed(fresh)
    for name in left:
        if name not in accepted:
            raise UsageError(f"fresh= has {name!r}, which is not known. Give any of: {', '.join(accepted)}.")
    return Policy(
        None if every is None else _checked_seconds(every),
        tuple(dict.fromkeys(map(_checked_signal, _listed(signals)))),
        keep_state,
        frozenset(map(str, left)),
        strict,
        keep_every=keep_every,
        on_commit=on_commit,
    )


def _listed(value: object) -> Collection[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _checked_seconds(every: object) -> float:
    seconds = math.nan
    if isinstance(every, timedelta):
        seconds = every.total_seconds()
    elif isinstance(every, str):
        seconds = _seconds_in(every.strip().lower())
    elif isinstance(every, int | float) and not isinstance(every, bool):
        seconds = every
    if not 0 < seconds < math.inf:
        raise UsageError(
            f"every={every!r} is not a length of time. Give a positive number of seconds, a timedelta, or text such "
            'as "90s", "15min", "2h" or "1h30min".'
        )
    return float(seconds)


def _seconds_in(text: str) -> float:
    """NaN if the text is not a length of time."""
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if _AMOUNT.sub("", text):
        return math.nan
    total = 0.0
    for number, unit in _AMOUNT.findall(text):
        total += float(number) * next((s for names, s in _SECONDS_IN.items() if re.fullmatch(names, unit)), math.nan)
    return total


def _checked_signal(value: object) -> signal.Signals:
    accepted = 'Give signals that a process can catch, such as [signal.SIGTERM] or ["SIGUSR1"].'
    if isinstance(value, str):
        found = signal.Signals.__members__.get("SIG" + value.upper().removeprefix("SIG"))
    else:
        found = next((known for known in signal.Signals if known == value and not isinstance(value, bool)), None)
    if found is None:
        raise UsageError(f"signals= has {value!r}, which is not a signal. {accepted}")
    if found.name in _FATAL_SIGNALS:
        raise UsageError(f"signals= has {found.name}, which ends or stops a process before it can save. {accepted}")
    return found
