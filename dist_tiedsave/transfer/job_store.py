"""Talk through the job's key-value store, which still works when a rank is absent or a collective would hang."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from dist_tiedsave.compat.distributed import job_timeout, prefixed
from dist_tiedsave.core import errors
from dist_tiedsave.core.errors import RankError, TiedSaveError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import DefaultTimeout
from dist_tiedsave.transfer.attempt import confirm_attempt, current_attempt, lasting_store

STORE_DIED = "Rank 0, or the launcher that hosts the job's store, died. See its log."
# The two verdicts that let a meeting begin. Any other is the message of an error.
_REUSE, _CONNECT = "reuse", "connect"


def world() -> tuple[int, int]:
    """This rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def job_store(prefix: str = "") -> Any:
    """This attempt's part of the job's store. A rank that waits for rank 0 asks anew each time that it looks."""
    return prefixed(f"{current_attempt()}/{prefix}" if prefix else current_attempt(), lasting_store())


def arrival_timeout(timeout: float) -> float:
    """How long a rank may be late. Unless the user chose a timeout, that is as long as the job itself would wait."""
    return max(timeout, job_timeout()) if isinstance(timeout, DefaultTimeout) else timeout


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {abbreviate(ranks, 16)}"


def absence(ranks: list[int], call: str, timeout: float) -> str:
    return (
        f"{name_ranks(ranks).capitalize()} did not reach {call} within {timeout:g} s. Call it on every "
        "rank, not under `if accelerator.is_main_process:`. If a rank is only slow, raise timeout=."
    )


def silence(ranks: list[int], timeout: float) -> str:
    who = name_ranks(ranks).capitalize() if ranks else "A rank"
    return f"{who} died, or made no progress for {timeout:g} s. See its log, or raise timeout=."


def channel_for(folder_name: str) -> str:
    """The channel on which this thread meets other ranks.

    Threads come in any order, so each meets the threads that have the same folder in mind.
    """
    return "main" if threading.current_thread() is threading.main_thread() else f"thread/{folder_name}"


def is_waiting(store: Any, channel: str, rank: int) -> bool:
    """Whether `rank` is at the channel's next roll call."""
    number = int(store.compare_set(f"{channel}/meeting", "", "0"))
    return bool(store.check([f"{channel}/{number}/here/{rank}"]))


class Heartbeat:
    """A counter that any rank raises as it works, so that waiting ranks can tell slow from stuck."""

    def __init__(self, store: Any, timeout: float) -> None:
        self._store, self.timeout = store, timeout
        self.interval = min(timeout / 5, 2.0)
        self._beaten = self._looked = self._moved = time.monotonic()
        self._count: int | None = None

    def beat(self) -> None:
        if time.monotonic() - self._beaten > self.interval:
            self._beaten = time.monotonic()
            with suppress(RuntimeError):  # the rank that hosts the store may have ended
                self._store.add("heartbeat", 1)

    def stalled(self, waiting_since: float) -> bool:
        now = time.monotonic()
        if now - self._looked > self.interval:
            count = self._store.add("heartbeat", 0)
            if self._count not in (None, count):
                self._moved = now
            self._looked, self._count = now, count
        return now - max(self._moved, waiting_since) > self.timeout


def job_heartbeat(timeout: float) -> Heartbeat:
    """Only a change of the counter means anything, so what an earlier attempt left of it does no harm."""
    return Heartbeat(lasting_store(), timeout)


def poll(done: Callable[[], bool]) -> None:
    """Waits until `done()`. A blocking wait would hold the store's one connection against the other threads.

    One server answers all ranks, so the more there are, the less often each asks.
    """
    ranks = world()[1]
    pause, longest = 0.0001 * ranks, max(0.05, 0.0005 * ranks)
    while not done():
        time.sleep(pause)
        pause = min(pause * 1.2, longest)


def roll_call(channel: str, call: str, timeout: float, *, connected: bool) -> tuple[str, bool]:
    """Waits for all ranks. Returns this meeting's key in `lasting_store()`, and whether every rank is still connected.

    Meetings are numbered in the store and not by each rank, so one that some ranks missed leaves nobody out of
    step. The first rank to close a meeting gives its verdict:

    rank 0, once all are here  "reuse", or "connect" if a rank has no connections
    one whose timeout is up    the ranks that are absent
    one that is interrupted    that it was

    Only rank 0 lets a meeting begin, so one in which a dead attempt's ranks seem to be waiting never does.
    """
    verdict = None
    while verdict is None:
        meeting = _RollCall(channel, call)
        verdict = meeting.attend(timeout, connected=connected)
    if verdict not in (_CONNECT, _REUSE):
        raise RankError(verdict)
    confirm_attempt(meeting.attempt)
    return meeting.key, verdict == _REUSE


def forget_roll_call(key: str) -> None:
    """Frees a meeting's keys, once every rank has read the verdict."""
    for name in ("count", "unconnected", "verdict", "warnings"):
        lasting_store().delete_key(f"{key}/{name}")


class _RollCall:
    """The next meeting on a channel."""

    def __init__(self, channel: str, call: str) -> None:
        self._store, self._call = lasting_store(), call
        self._rank, self._size = world()
        self.attempt = current_attempt()
        self._counter = f"{self.attempt}/{channel}/meeting"
        self._number = int(self._store.compare_set(self._counter, "", "0"))
        self.key = f"{self.attempt}/{channel}/{self._number}"

    def attend(self, timeout: float, *, connected: bool) -> str | None:
        """The verdict, or None if rank 0 turns out to be in a newer attempt."""
        store, key = self._store, self.key
        try:
            store.set(f"{key}/here/{self._rank}", "")
            if not connected:
                store.set(f"{key}/unconnected", "")
            store.add(f"{key}/count", 1)
            limit = arrival_timeout(timeout)
            is_over = self._wait(timeout)
            if not is_over and limit > timeout:
                # If the absent ranks wait in a collective, the job's own timeout may end it before our error comes.
                if store.add(f"{key}/warnings", 1) == 1:
                    logger.warning("%s Waiting for up to %g s.", absence(self._absent(), self._call, timeout), limit)
                is_over = self._wait(limit - timeout)
            if not is_over:
                self._close(absence(self._absent(), self._call, limit))
            if current_attempt() != self.attempt:
                return None
            verdict: str = store.get(f"{key}/verdict").decode()
            store.delete_key(f"{key}/here/{self._rank}")
        except (KeyboardInterrupt, SystemExit):
            # Left open, the meeting would count this rank twice at its next call.
            message = f"Rank {self._rank} was interrupted in {self._call}."
            self._close(message)
            report_failure(store, key, Failure(RankError.__name__, message))  # for ranks that have already gone on
            raise
        return verdict

    def _wait(self, timeout: float) -> bool:
        """Whether the roll call ended before no rank had made progress for `timeout`."""
        heartbeat, began = job_heartbeat(timeout), time.monotonic()
        poll(lambda: self._is_over() or heartbeat.stalled(began))
        return self._is_over()

    def _is_over(self) -> bool:
        if self._rank == 0 and self._store.add(f"{self.key}/count", 0) == self._size:
            self._close(_CONNECT if self._store.check([f"{self.key}/unconnected"]) else _REUSE)
        return self._store.check([f"{self.key}/verdict"]) or current_attempt() != self.attempt

    def _absent(self) -> list[int]:
        """The absent ranks. If all seem to be here, rank 0's key is a dead attempt's, or the meeting would be over."""
        return [rank for rank in range(self._size) if not self._store.check([f"{self.key}/here/{rank}"])] or [0]

    def _close(self, verdict: str) -> None:
        self._store.compare_set(self._counter, str(self._number), str(self._number + 1))
        self._store.compare_set(f"{self.key}/verdict", "", verdict)


class Failure(NamedTuple):
    """An error as it travels between ranks."""

    # The name of one of our error classes.
    kind: str
    message: str
    # That of an UnsupportedError, with which `message` ends.
    remedy: str | None = None

    def raise_from(self, cause: BaseException | None) -> NoReturn:
        if self.remedy and self.kind == errors.UnsupportedError.__name__:
            raise errors.UnsupportedError(self.message.removesuffix(f" {self.remedy}"), remedy=self.remedy) from cause
        raise getattr(errors, self.kind, TiedSaveError)(self.message) from cause


def report_failure(store: Any, key: str, failure: Failure) -> Failure:
    """Records the failure of a meeting, unless one is recorded already. Returns the one that stands."""
    return Failure(*json.loads(store.compare_set(f"{key}/failure", "", json.dumps(failure))))
