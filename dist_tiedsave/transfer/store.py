"""Talk through the job's key-value store, which still works when a rank is absent or a collective would hang."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from dist_tiedsave.compat.distributed import another_connection, default_store, prefixed, root_of
from dist_tiedsave.core import errors
from dist_tiedsave.core.errors import RankError, TiedSaveError, some

# Added to the count of arrivals by a rank that has no connections to reuse.
_UNCONNECTED = 1 << 32


def world() -> tuple[int, int]:
    """This rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def job_store(prefix: str = "", *, may_block: bool = False) -> Any:
    """A caller that `may_block` gets a connection of its own, so that it holds up no other thread."""
    store = another_connection(root_of(default_store())) if may_block else default_store()
    return prefixed(f"dist_tiedsave/{prefix}", store)


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {some(ranks, 16)}"


def absence(ranks: list[int], call: str, timeout: float) -> str:
    return (
        f"{name_ranks(ranks).capitalize()} did not reach {call} within {timeout:g} s. Call it on every "
        "rank, not under `if accelerator.is_main_process:`. If a rank is only slow, raise timeout=."
    )


def channel_for(folder_name: str) -> str:
    """Threads come in any order, so each meets the threads that have the same folder in mind."""
    return "main" if threading.current_thread() is threading.main_thread() else f"thread/{folder_name}"


def is_waiting(store: Any, channel: str, rank: int) -> bool:
    """Whether `rank` is at the channel's next roll call."""
    number = int(store.compare_set(f"{channel}/meeting", "", "0"))
    return bool(store.check([f"{channel}/{number}/here/{rank}"]))


class Pulse:
    """A counter that any rank raises as it works, so that waiting ranks can tell slow from stuck."""

    def __init__(self, store: Any, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self.interval = min(timeout / 5, 2.0)
        self._beaten = self._looked = self._moved = time.monotonic()
        self._count: int | None = None

    def beat(self) -> None:
        if time.monotonic() - self._beaten > self.interval:
            self._beaten = time.monotonic()
            with suppress(RuntimeError):  # the rank that hosts the store may have ended
                self._store.add("pulse", 1)

    def stalled(self, waiting_since: float) -> bool:
        now = time.monotonic()
        if now - self._looked > self.interval:
            count = self._store.add("pulse", 0)
            if self._count not in (None, count):
                self._moved = now
            self._looked, self._count = now, count
        return now - max(self._moved, waiting_since) > self._timeout


def poll(done: Callable[[], bool]) -> None:
    """A blocking wait would hold the store's one connection against the process's other threads."""
    pause = 0.0002
    while not done():
        time.sleep(pause)
        pause = min(pause * 1.2, 0.05)


def roll_call(store: Any, channel: str, call: str, timeout: float, connected: bool) -> tuple[str, bool]:
    """Waits for all ranks. Returns this meeting's key, and whether every rank is still connected.

    Meetings are numbered in the store and not by each rank, so one that some ranks missed leaves nobody out of
    step. The first rank to close a meeting gives its verdict:

    the last to arrive         "reuse", or "connect" if a rank has no connections
    one whose timeout is up    the ranks that are absent
    one that is interrupted    that it was
    """
    rank, size = world()
    number = int(store.compare_set(f"{channel}/meeting", "", "0"))
    key = f"{channel}/{number}"

    def close(verdict: str) -> None:
        store.compare_set(f"{channel}/meeting", str(number), str(number + 1))
        store.compare_set(f"{key}/verdict", "", verdict)

    try:
        store.set(f"{key}/here/{rank}", "")
        unconnected, arrived = divmod(store.add(f"{key}/count", 1 if connected else 1 + _UNCONNECTED), _UNCONNECTED)
        if arrived == size:
            close("connect" if unconnected else "reuse")
        pulse, began = Pulse(store, timeout), time.monotonic()
        poll(lambda: store.check([f"{key}/verdict"]) or pulse.stalled(began))
        if not store.check([f"{key}/verdict"]):
            absent = [other for other in range(size) if not store.check([f"{key}/here/{other}"])]
            if absent:
                close(absence(absent, call, timeout))
        verdict = store.get(f"{key}/verdict").decode()
        store.delete_key(f"{key}/here/{rank}")
    except (KeyboardInterrupt, SystemExit):
        # Left open, the meeting would count this rank twice at its next call.
        message = f"Rank {rank} was interrupted in {call}."
        close(message)
        report_failure(store, key, RankError, message)  # for ranks that have already gone on
        raise
    if verdict not in ("connect", "reuse"):
        raise RankError(verdict)
    return key, verdict == "reuse"


def report_failure(store: Any, key: str, kind: type[TiedSaveError], message: str) -> TiedSaveError:
    """Records the failure of a meeting, unless one is recorded already. Returns the one that stands."""
    name, message = json.loads(store.compare_set(f"{key}/failure", "", json.dumps([kind.__name__, message])))
    error: TiedSaveError = getattr(errors, name, TiedSaveError)(message)
    return error
