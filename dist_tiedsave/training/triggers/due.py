"""Decides when a checkpoint is due, the same on all ranks."""

from __future__ import annotations

import signal
import time

from dist_tiedsave.core.log import warn_once
from dist_tiedsave.training.policy import Policy
from dist_tiedsave.training.triggers.signals import Listener
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.vote import Vote

# Launchers kill a job 30 seconds after the signal, and the save needs some of those.
_SECONDS_AFTER_SIGNAL = 10
_LONGEST_FIRST_ACCUMULATION = 64


class _Waiting:
    """A save waits for the end of a gradient accumulation, but not for steps that we cannot see.

    the accumulation has lasted                                      the save waits
    no more calls than one that has ended                            yes
    longer, and a signal came over 10 seconds ago                    no
    over twice as long as any that has ended, and over 64 calls      no, nor does any other until a step is seen
    """

    def __init__(self) -> None:
        self._calls = self._longest = 0

    def goes_on(self, *, is_accumulating: bool, is_overdue: bool) -> bool:
        if not is_accumulating:
            self._calls, self._longest = 0, max(self._longest, self._calls)
            return False
        self._calls += 1
        if self._calls <= self._longest:
            return True
        return not is_overdue and self._calls <= max(2 * self._longest, _LONGEST_FIRST_ACCUMULATION)


class Triggers:
    def __init__(self, policy: Policy, timeout: float) -> None:
        self._policy, self._vote = policy, Vote("due()", timeout)
        self.listener = Listener(policy.signals)
        # The signal that all ranks have agreed to stop for, once they have saved.
        self._stops_for: int | None = None
        self._since = time.monotonic()
        self._waiting = _Waiting()
        self._has_been_asked = self._has_exited = False

    def stop(self) -> None:
        """Gives the script its signal handlers back."""
        self.listener.stop()
        if not self._has_exited:
            self._warn_of_signal("no checkpoint was saved for it")

    def _warn_of_signal(self, consequence: str) -> None:
        if number := self.listener.received:
            warn_once(f"{signal.Signals(number).name} was received, and {consequence}.")

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def due(self, *, is_accumulating: bool) -> bool:
        """Collective."""
        if not self._policy.has_triggers:
            return False
        self.listener.listen()
        self._has_been_asked = True
        every = self._policy.every
        # Only rank 0 takes part in every save, so only its clock counts.
        is_late = every is not None and world()[0] == 0 and time.monotonic() - self._since >= every
        received = self.listener.received
        is_overdue = received is not None and time.monotonic() - self.listener.received_at >= _SECONDS_AFTER_SIGNAL
        votes = [received or 0, is_late, is_accumulating, is_overdue]
        number, late, accumulating, overdue = self._vote.highest(votes)
        if self._waiting.goes_on(is_accumulating=bool(accumulating), is_overdue=bool(overdue)):
            return False
        self._stops_for = number or None
        return bool(number or late)

    def take_signal(self) -> int | None:
        number, self._stops_for = self._stops_for, None
        if number:
            self.listener.received = None  # a script may catch the exit, and go on
            self._has_exited = True
        elif not self._has_been_asked:
            self._warn_of_signal("the job goes on, because signals= acts only through due(). Call that after each step")
        return number

    def on_any_rank(self, flag: bool) -> bool:
        """Collective."""
        return bool(self._vote.highest([flag])[0])
