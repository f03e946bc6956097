"""Finds out whether rank 0 exports a sharded model alone, from a gathered state dict.

Under ZeRO-3 `get_state_dict` returns None on all ranks but 0, so to them a gathered export looks like a collective one.
Rank 0 therefore posts a notice of each export that it makes alone. But the others never make a call that stands under
`if is_main_process:`, so a notice has to be matched to a call: by the place in the program, and by the path.

| the notice has                | a rank with no state dict                                                |
|-------------------------------|--------------------------------------------------------------------------|
| the same place and path       | leaves at once                                                           |
| only one of them, or the name | sees what rank 0 does next, and joins it in an export that is more alike |
| nothing in common             | waits for rank 0                                                         |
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
from typing import NamedTuple

from dist_tiedsave.compat.distributed import collectives_so_far
from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.job_store import (
    STORE_DIED,
    absence,
    arrival_timeout,
    channel_for,
    is_waiting,
    job_heartbeat,
    job_store,
    poll,
    world,
)

# How long rank 0 has, after an export of its own, to begin the collective one that a rank may be here for.
_SAME_PLACE_SECONDS = 2.0
_SAME_PATH_SECONDS = 10.0


class _Likeness(NamedTuple):
    """What two calls share. The earlier a field, the more it weighs."""

    place: bool
    path: bool
    name: bool


class _Notice(NamedTuple):
    """Tells one call from another."""

    # A checksum of the stack's functions and line numbers.
    place: int
    path: str

    def likeness(self, other: _Notice) -> _Likeness:
        has_same_name = Path(self.path).name == Path(other.path).name
        return _Likeness(self.place == other.place, self.path == other.path, has_same_name)


class ShardedExport:
    """One rank's call to export a sharded model. It reads the stack, so all ranks must make it on the same line."""

    def __init__(self, path: Path, timeout: float, *, is_gathered: bool) -> None:
        self.timeout = timeout
        # Whether this rank has been given a gathered state dict.
        self.is_gathered = is_gathered
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        self.notice = _Notice(zlib.crc32(repr(stack).encode()), str(path))
        self.channel = channel_for(path.name)
        # With the count of the job's collectives in the key, a notice lapses when the ranks go on together.
        # Under a backend that keeps no count, it lapses only at the next export that they make together.
        self.key = f"gathered/{self.channel}/{collectives_so_far()}"


# The notices that this rank has matched to calls of its own, by their key in the store.
_matched: defaultdict[str, Counter[_Notice]] = defaultdict(Counter)


@contextmanager
def exporting_alone(call: ShardedExport) -> Iterator[None]:
    """Around a call in which this rank has a gathered state dict."""
    if world()[0] != 0:
        _matched[call.key][call.notice] += 1
        yield
        return
    job_store().append(f"{call.key}/notices", json.dumps(call.notice) + "\n")
    try:
        yield
    finally:
        job_store().add(f"{call.key}/ended", 1)


@contextmanager
def exporting_together(call: ShardedExport) -> Iterator[None]:
    """On rank 0, around a call in which it meets the others."""
    job_store().set(f"{call.key}/collective", json.dumps(call.notice))
    try:
        yield
    finally:
        with suppress(RuntimeError):  # the store may have ended, and the call's own error says so
            job_store().set(f"{call.key}/collective", json.dumps(None))


def rank_0_exports_alone(call: ShardedExport) -> bool:
    """On another rank, which has no state dict: waits until rank 0 has shown how it makes this call."""
    timeout = arrival_timeout(call.timeout)
    heartbeat, began = job_heartbeat(timeout), time.monotonic()
    last_busy = began
    notice: _Notice | None = None
    rank_0_waits = False

    def is_decided() -> bool:
        nonlocal last_busy, notice, rank_0_waits
        rank_0_waits = is_waiting(job_store(), call.channel, 0)  # asked first: while it waits, it posts no notice
        notices = _notices(call)
        notice = _most_alike(call, notices)
        if notices and job_store().add(f"{call.key}/ended", 0) < notices.total():
            last_busy = time.monotonic()
        if rank_0_waits or (notice and _has_waited_enough(call, notice, time.monotonic() - last_busy)):
            return True
        return heartbeat.stalled(began)

    try:
        poll(is_decided)
        if rank_0_waits and (notice is None or _collective_export_is_more_alike(call, notice)):
            _matched[call.key] = _notices(call)
            return False
    except RuntimeError as error:
        # The store may live in rank 0's process, which is free to end once it has saved alone.
        if notice is None:
            raise RankError(STORE_DIED) from error
    if notice is None:
        raise RankError(absence([0], "save_model", timeout))
    _matched[call.key][notice] += 1
    return True


def _notices(call: ShardedExport) -> Counter[_Notice]:
    key = f"{call.key}/notices"
    lines = job_store().get(key).splitlines() if job_store().check([key]) else []
    return Counter(_Notice(*json.loads(line)) for line in lines)


def _most_alike(call: ShardedExport, notices: Counter[_Notice]) -> _Notice | None:
    alike = [notice for notice in notices - _matched[call.key] if any(call.notice.likeness(notice))]
    return max(alike, key=call.notice.likeness, default=None)


def _has_waited_enough(call: ShardedExport, notice: _Notice, seconds: float) -> bool:
    same = call.notice.likeness(notice)
    if same.place:
        return same.path or seconds > _SAME_PLACE_SECONDS
    return same.path and seconds > _SAME_PATH_SECONDS


def _collective_export_is_more_alike(call: ShardedExport, notice: _Notice) -> bool:
    key = f"{call.key}/collective"
    posted = json.loads(job_store().get(key)) if job_store().check([key]) else None
    return posted is not None and call.notice.likeness(_Notice(*posted)) > call.notice.likeness(notice)
