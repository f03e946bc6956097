"""Tells the other ranks whether rank 0 saves a sharded model alone, from a gathered state dict.

Under ZeRO-3 `get_state_dict` returns None on all ranks but 0, so to them a gathered save looks like a
collective one. Rank 0 therefore posts a notice of each save that it makes alone. But the others may
never make that call, if it stands under `if is_main_process:`, so a notice has to be matched to a
call: by the place in the program, and by the path.

| the notice has                | a rank with no state dict                                             |
|-------------------------------|-----------------------------------------------------------------------|
| the same place and path       | leaves at once                                                        |
| only one of them, or the name | sees what rank 0 does next, and joins it in a save that is more alike |
| nothing in common             | waits for rank 0                                                      |
"""

from __future__ import annotations

import json
import time
import traceback
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dist_tiedsave.compat.distributed import collectives_so_far
from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.job_store import (
    absence,
    arrival_timeout,
    channel_for,
    is_waiting,
    job_heartbeat,
    job_store,
    poll,
    world,
)

# How long rank 0 has, after a save of its own, to begin the collective one that a rank may be here for.
_SAME_PLACE_SECONDS = 2.0
_SAME_PATH_SECONDS = 10.0


class Likeness(NamedTuple):
    """What two calls share. The earlier a field, the more it weighs."""

    place: bool
    path: bool
    name: bool


class Call(NamedTuple):
    # A checksum of the stack's functions and line numbers.
    place: int
    path: str

    def likeness(self, other: Call) -> Likeness:
        return Likeness(
            self.place == other.place, self.path == other.path, Path(self.path).name == Path(other.path).name
        )


# The notices that this rank has accounted for, by their key in the store.
_accounted_for: defaultdict[str, Counter[Call]] = defaultdict(Counter)


class SoloSaves:
    """One rank's view of the notices, during one call."""

    def __init__(self, path: Path) -> None:
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        self._call = Call(zlib.crc32(repr(stack).encode()), str(path))
        self._channel = channel_for(path.name)
        # With the count of the job's collectives in the key, a notice lapses when the ranks go on together.
        # Under a backend that keeps no count, it lapses only at the next save that they make together.
        self._key = f"solo/{self._channel}/{collectives_so_far()}"

    @property
    def _store(self) -> Any:
        return job_store()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around a call in which this rank has a gathered state dict."""
        if world()[0]:
            _accounted_for[self._key][self._call] += 1
            yield
            return
        self._store.append(f"{self._key}/notices", json.dumps(self._call) + "\n")
        try:
            yield
        finally:
            self._store.add(f"{self._key}/ended", 1)

    @contextmanager
    def together(self, timeout: float) -> Iterator[bool]:
        """Around a call in which this rank would meet the others. Yields False if rank 0 makes that call alone."""
        if world()[0]:
            yield not self._is_excused(arrival_timeout(timeout))
            return
        self._store.set(f"{self._key}/collective", json.dumps(self._call))
        try:
            yield True
        finally:
            with suppress(RuntimeError):  # the store may have ended, and the call's own error says so
                self._store.set(f"{self._key}/collective", "null")

    def _is_excused(self, timeout: float) -> bool:
        heartbeat, began = job_heartbeat(timeout), time.monotonic()
        busy_until = began
        notice: Call | None = None
        meeting = False

        def is_clear() -> bool:
            nonlocal busy_until, notice, meeting
            meeting = is_waiting(self._store, self._channel, 0)  # asked first: while it waits, it posts no notice
            notices = self._notices()
            notice = self._most_alike(notices)
            if notices and self._store.add(f"{self._key}/ended", 0) < notices.total():
                busy_until = time.monotonic()
            if meeting or (notice and self._has_waited_enough(notice, time.monotonic() - busy_until)):
                return True
            return heartbeat.stalled(began)

        try:
            poll(is_clear)
            if meeting and (notice is None or self._next_save_is_more_alike(notice)):
                _accounted_for[self._key] = self._notices()
                return False
        except RuntimeError as error:
            # Rank 0 may host the store, and is free to end once it has saved alone.
            if notice is None:
                raise RankError("Rank 0, or the launcher that hosts the job's store, died. See its log.") from error
        if notice is None:
            raise RankError(absence([0], "save_model", timeout))
        _accounted_for[self._key][notice] += 1
        return True

    def _notices(self) -> Counter[Call]:
        key = f"{self._key}/notices"
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return Counter(Call(*json.loads(line)) for line in lines)

    def _most_alike(self, notices: Counter[Call]) -> Call | None:
        alike = [notice for notice in notices - _accounted_for[self._key] if any(self._call.likeness(notice))]
        return max(alike, key=self._call.likeness, default=None)

    def _has_waited_enough(self, notice: Call, seconds: float) -> bool:
        same = self._call.likeness(notice)
        if same.place:
            return same.path or seconds > _SAME_PLACE_SECONDS
        return same.path and seconds > _SAME_PATH_SECONDS

    def _next_save_is_more_alike(self, notice: Call) -> bool:
        key = f"{self._key}/collective"
        posted = json.loads(self._store.get(key)) if self._store.check([key]) else None
        return posted is not None and self._call.likeness(Call(*posted)) > self._call.likeness(notice)
