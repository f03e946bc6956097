"""Lets the other ranks add files to a save that rank 0 makes alone, if they come.

Under DDP a script may save on every rank, or under `if is_main_process:`, and rank 0 cannot know which. So it posts
an invitation in the job's store, and waits a moment before it closes its draft. A guest is in one of three cases:

on time    its files go into the draft, and are committed with the rest
late       it waits for the outcome, and adds its files only to a checkpoint that was committed
uninvited  rank 0 is not making this save

If all are on time, and have the same things to save, there are no guests: they make the save together, as one team.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

from dist_tiedsave.compat.distributed import collectives_so_far
from dist_tiedsave.core.errors import RankError, TiedSaveError
from dist_tiedsave.transfer.job_store import arrival_timeout, job_heartbeat, job_store, name_ranks, poll, world

_PATIENCE_SECONDS = 5.0
# If rank 0 is not making this save it waits in the job's next collective, which a guest must reach before it expires.
_SHARE_OF_JOB_TIMEOUT = 0.9
_JOINED, _CLOSED = "joined", "closed"
_DELIVERED, _FAILED = b"+", b"-"
# The welcome that calls the ranks to one team.
TOGETHER = b"together"
# The signature of a rank that would join any team, because it only has an error to tell.
ANY_TEAM = "any"
# Rank 0 adds this to the count of knocks, as it closes.
_TOO_LATE = 1 << 32


@dataclass(frozen=True)
class Occasion:
    """Tells one save from another, in terms that each rank can work out by itself."""

    folder_name: str
    # A checksum of the training state, and the number of collectives so far. Either marks a point in the program.
    stamp: int
    # None under a backend that does not count them.
    collectives: int | None
    # Equal on ranks that could make the save together. None on one that could not.
    signature: str | None

    @classmethod
    def now(cls, folder_name: str, stamp: int, signature: str | None) -> Occasion:
        return cls(folder_name, stamp, collectives_so_far(), signature)

    def is_at_the_point_of(self, other: Occasion) -> bool:
        return self.stamp == other.stamp or (self.collectives is not None and self.collectives == other.collectives)


class Invitation:
    """Rank 0's side."""

    def __init__(self, occasion: Occasion, timeout: float) -> None:
        self._store, self._timeout = job_store("guests"), timeout
        self._number = self._store.add("invitations", 1)
        self._store.set(f"{self._number}/occasion", json.dumps(vars(occasion)))
        self._guests, self._has_signature = range(1, world()[1]), occasion.signature is not None
        self._patience_ends: float | None = None

    def call_together(self) -> bool:
        """Whether all ranks have come with rank 0's signature. If so, they are told to save as one team."""
        if not self._has_signature or not self._wait_for_all():
            return False
        if self._store.add(f"{self._number}/alike", 0) < len(self._guests):
            return False
        self.admit(TOGETHER)
        self._forget_earlier()
        return True

    def admit(self, welcome: bytes) -> None:
        """Tells the guests what they need to know, such as where the draft is."""
        self._store.set(f"{self._number}/welcome", welcome)

    def close(self) -> dict[int, bytes]:
        """Waits for the guests that have come, and returns what each has handed over."""
        store, number = self._store, self._number
        if self._wait_for_all():
            self._forget_earlier()
        knocked = self._guests if store.add(f"{number}/knocks", _TOO_LATE) > _TOO_LATE else ()
        joined = [
            rank for rank in knocked if store.compare_set(f"{number}/door/{rank}", "", _CLOSED).decode() == _JOINED
        ]
        keys = {rank: f"{number}/parcel/{rank}" for rank in joined}
        heartbeat, began = job_heartbeat(self._timeout), time.monotonic()
        poll(lambda: not keys or store.check(list(keys.values())) or heartbeat.stalled(began))
        if silent := [rank for rank, key in keys.items() if not store.check([key])]:
            raise RankError(
                f"{name_ranks(silent).capitalize()} died, or made no progress for {self._timeout:g} s. "
                "See its log, or raise timeout=."
            )
        parcels = {}
        for rank, key in keys.items():
            parcel = store.get(key)
            store.delete_key(key)
            if parcel.startswith(_FAILED):
                raise TiedSaveError(f"On rank {rank}: {parcel.removeprefix(_FAILED).decode()}")
            parcels[rank] = parcel.removeprefix(_DELIVERED)
        return parcels

    def _wait_for_all(self) -> bool:
        """Whether all have come. A script that saved on rank 0 alone the last time is not kept waiting again."""

        def have_come(number: int) -> bool:
            return bool(self._store.add(f"{number}/came", 0) == len(self._guests))

        if self._patience_ends is None:
            are_expected = self._number == 1 or have_come(self._number - 1)
            self._patience_ends = time.monotonic() + are_expected * min(_PATIENCE_SECONDS, self._timeout)
        deadline = self._patience_ends
        poll(lambda: have_come(self._number) or time.monotonic() > deadline)
        return have_come(self._number)

    def _forget_earlier(self) -> None:
        """Frees the keys of the earlier invitations, which no rank will read once all have come to this one."""
        forgotten = self._store.add("forgotten", 0)
        names = [
            "occasion",
            "welcome",
            "outcome",
            "knocks",
            "came",
            "alike",
            *(f"door/{rank}" for rank in self._guests),
        ]
        for number in range(forgotten + 1, self._number):
            for name in names:
                self._store.delete_key(f"{number}/{name}")
        self._store.add("forgotten", self._number - 1 - forgotten)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Tells late guests whether the save was committed."""
        self._store.set(f"{self._number}/outcome", json.dumps(failure is None))


class Visit:
    """Another rank's side."""

    def __init__(self, number: int, timeout: float, *, is_alike: bool) -> None:
        self._is_alike = is_alike
        self._store, self._number, self._rank = job_store("guests"), number, world()[0]
        self._heartbeat = job_heartbeat(timeout)

    def enter(self) -> bytes | None:
        """Rank 0's welcome. None if this rank is late, or the save has failed.

        Unless it is that or `TOGETHER`, call `leave` or `fail`.
        """
        door = _CLOSED
        if self._store.add(f"{self._number}/knocks", 1) < _TOO_LATE:
            door = self._store.compare_set(f"{self._number}/door/{self._rank}", "", _JOINED).decode()
        self._store.add(f"{self._number}/alike", int(self._is_alike))
        self._store.add(f"{self._number}/came", 1)
        if door == _CLOSED or self._first_of("outcome", "welcome") != "welcome":
            return None
        return bytes(self._store.get(f"{self._number}/welcome"))

    def leave(self, parcel: bytes) -> None:
        self._store.set(f"{self._number}/parcel/{self._rank}", _DELIVERED + parcel)

    def fail(self, message: str) -> None:
        self._store.set(f"{self._number}/parcel/{self._rank}", _FAILED + message.encode())

    def was_committed(self) -> bool:
        return self._first_of("outcome") is not None and json.loads(self._store.get(f"{self._number}/outcome"))

    def _first_of(self, *names: str) -> str | None:
        """Waits until rank 0 has posted one of these, or has stopped making progress."""

        def posted() -> str | None:
            return next((name for name in names if self._store.check([f"{self._number}/{name}"])), None)

        began = time.monotonic()
        poll(lambda: posted() is not None or self._heartbeat.stalled(began))
        return posted()


def find_invitation(occasion: Occasion, timeout: float) -> Visit | None:
    """Waits for rank 0 to reach this save. None if it does not.

    Where the ranks' weights differ and the backend counts no collectives, only the folder's name is left to go by. The
    latest invitation for that name is then taken: at once if its save is under way, and otherwise if no other follows.
    """
    limit = max(timeout, _SHARE_OF_JOB_TIMEOUT * arrival_timeout(timeout))
    heartbeat, began = job_heartbeat(limit), time.monotonic()
    give_up = float("inf")
    visit: Visit | None = None

    def is_clear() -> bool:
        nonlocal give_up, visit
        is_under_way = False
        for number, posted in _unseen_invitations():
            if posted.is_at_the_point_of(occasion):
                if posted.folder_name == occasion.folder_name:
                    visit = Visit(number, timeout, is_alike=occasion.signature in (posted.signature, ANY_TEAM))
                    return True
                # Rank 0 has made a save of its own first, or the ranks name the folder differently.
                give_up = time.monotonic() + _PATIENCE_SECONDS
            elif occasion.collectives is None and posted.folder_name == occasion.folder_name:
                visit = Visit(number, timeout, is_alike=occasion.signature in (posted.signature, ANY_TEAM))
                is_under_way = not job_store("guests").check([f"{number}/outcome"])
                give_up = time.monotonic() + _PATIENCE_SECONDS
        return is_under_way or heartbeat.stalled(began) or time.monotonic() > give_up

    poll(is_clear)
    return visit


def _unseen_invitations() -> Iterator[tuple[int, Occasion]]:
    store, seen_key = job_store("guests"), f"seen/{world()[0]}"
    while store.check([f"{store.add(seen_key, 0) + 1}/occasion"]):
        number = store.add(seen_key, 1)
        yield number, Occasion(**json.loads(store.get(f"{number}/occasion")))
