"""Raises on all ranks what one rank's witness refuses, which it does only at the first batch after a resume.

Taking a batch is not collective, and a script may do it on some ranks only. So the ranks meet in the job's store:

| another rank                                    | this one, with its first batch ready            |
|-------------------------------------------------|-------------------------------------------------|
| has refused                                     | raises that error                               |
| is on the way to its place                      | waits, for as long as the job's collectives do  |
| has not asked for a batch, and would dispatch   | the same                                        |
| has not asked for a batch, of any other loader  | waits for a few seconds                         |
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dist_tiedsave.compat.distributed import job_timeout
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.transfer.job_store import job_store, poll, world

_SECONDS_FOR_ABSENT_RANKS = 5.0
# How often the loaders of each name have been resumed, which is the same on all ranks.
_resumes: Counter[str] = Counter()


class Verdict:
    """Of one loader after one resume. `is_collective` says that all ranks take each of its batches together."""

    def __init__(self, name: str, *, is_collective: bool) -> None:
        _resumes[name] += 1
        self._store = job_store(f"witness/{name}/{_resumes[name]}")
        self._grace = job_timeout() if is_collective else _SECONDS_FOR_ABSENT_RANKS
        self._is_seeking = self._is_settled = False
        self._refusal: str | None = None

    @contextmanager
    def seeking(self) -> Iterator[None]:
        """Around all that may compare the witness."""
        self._raise_refusal()
        self._set_seeking(not self._is_settled)
        try:
            yield
        except MismatchError as error:
            if not self._is_settled:
                self._refuse(f"{error} Rank {world()[0]} has found this.")
            raise
        finally:
            self._set_seeking(False)

    def settle(self) -> None:
        """This rank has come to its place."""
        if not self._is_settled:
            self._is_settled = True
            self._set_seeking(False)
            with suppress(RuntimeError):  # the rank that hosts the store may have ended
                self._store.add("arrived", 1)
                self._wait_for_others()
                if self._store.check(["refusal"]):
                    self._refusal = self._store.get("refusal").decode()
                    self._leave()
        self._raise_refusal()

    def _refuse(self, message: str) -> None:
        self._is_settled, self._refusal = True, message
        self._set_seeking(False)
        with suppress(RuntimeError):
            self._refusal = self._store.compare_set("refusal", "", message).decode()
            self._leave()
        self._raise_refusal()

    def _leave(self) -> None:
        """The first rank to end takes the job with it, so each gives the others a moment to hear."""
        self._store.add("told", 1)
        until = time.monotonic() + _SECONDS_FOR_ABSENT_RANKS
        poll(lambda: self._store.add("told", 0) >= world()[1] or time.monotonic() > until)

    def _wait_for_others(self) -> None:
        began = last_seeking = time.monotonic()

        def is_over() -> bool:
            nonlocal last_seeking
            if self._store.add("arrived", 0) >= world()[1] or self._store.check(["refusal"]):
                return True
            now = time.monotonic()
            if self._store.add("seeking", 0):
                last_seeking = now
            return now - last_seeking > self._grace or now - began > job_timeout()

        poll(is_over)

    def _set_seeking(self, is_seeking: bool) -> None:
        if is_seeking != self._is_seeking:
            self._is_seeking = is_seeking
            with suppress(RuntimeError):
                self._store.add("seeking", 1 if is_seeking else -1)

    def _raise_refusal(self) -> None:
        if self._refusal:
            raise MismatchError(self._refusal) from None


class NoVerdict:
    """Where nothing can be refused, or there is no other rank to tell."""

    @contextmanager
    def seeking(self) -> Iterator[None]:
        yield

    def settle(self) -> None:
        pass
