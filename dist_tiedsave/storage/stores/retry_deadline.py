"""How long a request to a bucket is tried again. It follows the `timeout` of the save or load that is under way."""

from __future__ import annotations

import time

from dist_tiedsave.core.options import DEFAULT_TIMEOUT

# A request is tried again for one share of the timeout, its last try may take another, and aborting an upload a third.
_SHARES = 3
_AFTER_GIVING_UP = 2.0
_CLEAN_UP_SECONDS = 60.0


class RetryDeadline:
    """The saves and loads of a process take turns, so they share one of these."""

    def __init__(self) -> None:
        self.begin(DEFAULT_TIMEOUT)

    def begin(self, timeout: float) -> None:
        self._seconds = min(timeout, 86_400.0) / _SHARES
        self._short_until = 0.0

    def give_up(self) -> None:
        """The server is gone. Each step of the clean-up would otherwise wait as long again."""
        self._short_until = time.monotonic() + _CLEAN_UP_SECONDS

    @property
    def seconds(self) -> float:
        return min(self._seconds, _AFTER_GIVING_UP) if time.monotonic() < self._short_until else self._seconds


RETRY_DEADLINE = RetryDeadline()
