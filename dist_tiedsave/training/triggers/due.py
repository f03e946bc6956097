"""Decides when a checkpoint is due, the same on all ranks."""

from __future__ import annotations

import signal
import time

from dist_tiedsave.core.log import warn_once
from dist_tiedsave.training.policy import Policy
from dist_tiedsave.training.triggers.signals import Listener
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.vote import Vote


class Triggers:
    def __init__(self, policy: Policy, timeout: float) -> None:
        self._policy, self._vote = policy, Vote("due()", timeout)
        self.listener = Listener(policy.signals)
        # The signal that all ranks have agreed to stop for, once they have saved.
        self._stops_for: int | None = None
        self._since = time.monotonic()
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
        number, late, accumulating = self._vote.highest([self.listener.received or 0, is_late, is_accumulating])
        if accumulating:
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
