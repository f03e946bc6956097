"""Finds out whether the other ranks join a checkpoint that rank 0 could write alone.

Under DDP a script may save on every rank, or under `if is_main_process:`, and rank 0 cannot know which. So it announces
the save in the job's store, and waits a moment. If all ranks come and have the same things to save, they save as one
team. Otherwise rank 0 saves alone, and each rank that comes adds its own files. `Status` lists the cases.

Saves are numbered, and each has these keys in the store:

| key            | set by          | holds                                                                 |
|----------------|-----------------|-----------------------------------------------------------------------|
| `announcement` | rank 0          | an `_Announcement`                                                    |
| `entry`        | the first to it | JOINED if any rank came before rank 0 stopped waiting, or else CLOSED |
| `entry/<rank>` | the first to it | the same for one rank                                                 |
| `came`         | the other ranks | how many have come                                                    |
| `alike`        | the other ranks | how many of those could form a team with rank 0                       |
| `reply`        | rank 0          | the `Status` of the ranks that have joined, and a message for them    |
| `files/<rank>` | that rank       | DELIVERED and its files, or FAILED and its error                      |
| `outcome`      | rank 0          | COMMITTED or FAILED                                                   |
"""

from __future__ import annotations

import enum
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dist_tiedsave.compat.distributed import collectives_so_far
from dist_tiedsave.core.errors import RankError, TiedSaveError
from dist_tiedsave.transfer.job_store import arrival_timeout, job_heartbeat, job_store, poll, silence, world

# How long one side waits for a sign of the other, where it cannot know that one will come.
_WAIT_SECONDS = 5.0
# If rank 0 is not making this save it waits in the job's next collective, which the others must reach in time.
_SHARE_OF_JOB_TIMEOUT = 0.9
_JOINED, _CLOSED = b"joined", b"closed"
_DELIVERED, _COMMITTED, _FAILED = b"delivered", b"committed", b"failed"


@dataclass(frozen=True)
class ReplicatedSave:
    """One rank's call to save state that every rank holds whole."""

    folder_name: str
    timeout: float
    # A checksum of the training state. Like `collectives`, it marks a point in the program.
    stamp: int
    # This is equal on ranks that could save as one team, and None on a rank that could not.
    signature: str | None = None
    # The error of a rank that could not describe its state, and comes only to tell the others.
    failure: str | None = None
    # Raises the failure of the last background save. That is rank 0's alone, so it must come before a team is formed.
    wait_for_last_save: Callable[[], object] = lambda: None
    # The number of the job's collectives so far, or None under a backend that does not count them.
    collectives: int | None = field(default_factory=collectives_so_far)


class Status(enum.Enum):
    """Where a rank other than 0 stands."""

    # All ranks save as one team.
    IN_TEAM = b"in team"
    # Its files go into the staging folder, and are committed with the rest. It must call `deliver` or `fail`.
    ON_TIME = b"on time"
    # It came too late, or the save has failed. It may add its files only if the save `was_committed`.
    LATE = b"late"
    # Rank 0 could not describe its state, and saves nothing.
    RANK_0_FAILED = b"rank 0 failed"
    # Rank 0 is not making this save.
    UNANNOUNCED = b"unannounced"


class _Announcement(NamedTuple):
    """The fields of rank 0's ReplicatedSave by which another rank can tell that it makes the same call."""

    folder_name: str
    stamp: int
    collectives: int | None
    signature: str | None

    def is_at_the_point_of(self, call: ReplicatedSave) -> bool:
        return self.stamp == call.stamp or (self.collectives is not None and self.collectives == call.collectives)


def _store() -> Any:
    return job_store("replicated")


class Collector:
    """Rank 0's side. Making one announces the save, and the end of its `with` block posts the outcome."""

    def __init__(self, call: ReplicatedSave) -> None:
        self._call, self._store = call, _store()
        self._others = range(1, world()[1])
        self._deadline: float | None = None
        self._number = self._store.add("saves", 1)
        announcement = _Announcement(call.folder_name, call.stamp, call.collectives, call.signature)
        self._store.set(f"{self._number}/announcement", json.dumps(announcement))

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._store.set(f"{self._number}/outcome", _FAILED if failure else _COMMITTED)

    def form_team(self) -> bool:
        """Whether all ranks have come with rank 0's signature. If so, they are told to save as one team."""
        if self._call.failure is not None:
            self._reply(Status.RANK_0_FAILED, self._call.failure.encode())
            return False
        try:
            self._call.wait_for_last_save()
            if self._call.signature is None or not self._wait_for_all():
                return False
            if self._store.add(f"{self._number}/alike", 0) < len(self._others):
                return False
            self._reply(Status.IN_TEAM)
            self._forget_earlier_saves()
        except BaseException:
            self._store.set(f"{self._number}/outcome", _FAILED)
            raise
        return True

    def request_files(self, instructions: bytes) -> None:
        """Lets the other ranks begin. `instructions` has what they need to know, such as the staging folder."""
        self._reply(Status.ON_TIME, instructions)

    def collect(self) -> list[bytes]:
        """Waits for the ranks that have come on time, and returns what each has delivered."""
        if self._wait_for_all():
            self._forget_earlier_saves()
        store, timeout = self._store, self._call.timeout
        keys = {rank: f"{self._number}/files/{rank}" for rank in self._close_entry()}
        heartbeat, began = job_heartbeat(timeout), time.monotonic()
        poll(lambda: not keys or store.check(list(keys.values())) or heartbeat.stalled(began))
        if silent := [rank for rank, key in keys.items() if not store.check([key])]:
            raise RankError(silence(silent, timeout))
        deliveries = []
        for rank, key in keys.items():
            state, _, content = store.get(key).partition(b":")
            store.delete_key(key)
            if state == _FAILED:
                raise TiedSaveError(f"On rank {rank}: {content.decode()}")
            deliveries.append(content)
        return deliveries

    def _reply(self, status: Status, message: bytes = b"") -> None:
        self._store.set(f"{self._number}/reply", status.value + b":" + message)

    def _close_entry(self) -> list[int]:
        """Makes all ranks late that have not come yet, and returns the others. If none has come, one request does."""
        entry = f"{self._number}/entry"
        if self._store.compare_set(entry, b"", _CLOSED) == _CLOSED:
            return []
        return [rank for rank in self._others if self._store.compare_set(f"{entry}/{rank}", b"", _CLOSED) == _JOINED]

    def _wait_for_all(self) -> bool:
        """Whether all have come. A script that saved on rank 0 alone the last time is not kept waiting again."""

        def all_came_to(number: int) -> bool:
            return bool(self._store.add(f"{number}/came", 0) == len(self._others))

        if self._deadline is None:
            are_expected = self._number == 1 or all_came_to(self._number - 1)
            self._deadline = time.monotonic() + (min(_WAIT_SECONDS, self._call.timeout) if are_expected else 0)
        deadline = self._deadline
        poll(lambda: all_came_to(self._number) or time.monotonic() > deadline)
        return all_came_to(self._number)

    def _forget_earlier_saves(self) -> None:
        """Frees their keys, which no rank will read once all have come to this save."""
        forgotten = self._store.add("forgotten", 0)
        names = ["announcement", "entry", "came", "alike", "reply", "outcome"]
        names += [f"entry/{rank}" for rank in self._others]
        for number in range(forgotten + 1, self._number):
            for name in names:
                self._store.delete_key(f"{number}/{name}")
        self._store.add("forgotten", self._number - 1 - forgotten)


class Contributor:
    """Another rank's side."""

    def __init__(self, timeout: float) -> None:
        self.status = Status.UNANNOUNCED
        # Rank 0's instructions if this rank is on time, or its error if it has failed.
        self.message = b""
        self._store, self._rank, self._heartbeat = _store(), world()[0], job_heartbeat(timeout)
        self._number = 0

    def enter(self, number: int, *, is_alike: bool) -> None:
        """Comes to the save of that number, and waits for rank 0's reply."""
        store, self._number, self.status = self._store, number, Status.LATE
        has_joined = all(
            store.compare_set(key, b"", _JOINED) == _JOINED
            for key in (f"{number}/entry", f"{number}/entry/{self._rank}")
        )
        store.add(f"{number}/alike", int(is_alike))
        store.add(f"{number}/came", 1)
        if has_joined and self._first_of("outcome", "reply") == "reply":
            status, _, self.message = store.get(f"{number}/reply").partition(b":")
            self.status = Status(status)

    def deliver(self, files: bytes) -> None:
        self._store.set(f"{self._number}/files/{self._rank}", _DELIVERED + b":" + files)

    def fail(self, message: str) -> None:
        self._store.set(f"{self._number}/files/{self._rank}", _FAILED + b":" + message.encode())

    def was_committed(self) -> bool:
        return self._first_of("outcome") is not None and self._store.get(f"{self._number}/outcome") == _COMMITTED

    def _first_of(self, *names: str) -> str | None:
        """Waits until rank 0 has set one of these keys, or has stopped making progress."""

        def posted() -> str | None:
            return next((name for name in names if self._store.check([f"{self._number}/{name}"])), None)

        began = time.monotonic()
        poll(lambda: posted() is not None or self._heartbeat.stalled(began))
        return posted()


def join(call: ReplicatedSave) -> Contributor:
    """On a rank other than 0: waits for rank 0 to reach this save, and for its reply."""
    found = _find_announcement(call)
    contributor = Contributor(call.timeout)
    if found is None:
        return contributor
    number, announcement = found
    # A rank that only has an error to tell can do that in any team.
    contributor.enter(number, is_alike=call.failure is not None or call.signature == announcement.signature)
    if call.failure is not None and contributor.status is Status.ON_TIME:
        contributor.fail(call.failure)
    return contributor


def _find_announcement(call: ReplicatedSave) -> tuple[int, _Announcement] | None:
    """Waits for rank 0 to announce this save, and returns its number with the announcement. None if it does not.

    Where the ranks' weights differ and the backend counts no collectives, only the folder's name is left to go by. The
    latest save of that name is then taken: at once if it is under way, and otherwise if no other follows.
    """
    limit = max(call.timeout, _SHARE_OF_JOB_TIMEOUT * arrival_timeout(call.timeout))
    heartbeat, began = job_heartbeat(limit), time.monotonic()
    give_up = float("inf")
    found: tuple[int, _Announcement] | None = None

    def is_decided() -> bool:
        nonlocal give_up, found
        is_under_way = False
        for number, announcement in _unseen_announcements():
            has_same_name = announcement.folder_name == call.folder_name
            if announcement.is_at_the_point_of(call):
                if has_same_name:
                    found = number, announcement
                    return True
                # Rank 0 has made a save of its own first, or the ranks name the folder differently.
                give_up = time.monotonic() + _WAIT_SECONDS
            elif call.collectives is None and has_same_name:
                found = number, announcement
                is_under_way = not _store().check([f"{number}/outcome"])
                give_up = time.monotonic() + _WAIT_SECONDS
        return is_under_way or heartbeat.stalled(began) or time.monotonic() > give_up

    poll(is_decided)
    return found


def _unseen_announcements() -> Iterator[tuple[int, _Announcement]]:
    store, seen_key = _store(), f"seen/{world()[0]}"
    while store.check([f"{store.add(seen_key, 0) + 1}/announcement"]):
        number = store.add(seen_key, 1)
        yield number, _Announcement(*json.loads(store.get(f"{number}/announcement")))
