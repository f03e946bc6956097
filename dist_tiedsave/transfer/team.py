"""The ranks that take part in one save or load, and the rule that an error on one is raised on all.

A team talks over a gloo group of its own, never the job's, so a failed save leaves training's
collectives in step. A rank that fails writes the cause to the store and hangs up, which wakes
every rank that waits for it.
"""

from __future__ import annotations

import hashlib
import json
import pickle
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch

from dist_tiedsave.compat.distributed import job_timeout
from dist_tiedsave.core.errors import RankError, UnsupportedError, as_ours, hides_ctrl_c, our_errors
from dist_tiedsave.transfer.attempt import lasting_store
from dist_tiedsave.transfer.connections import FIRST_DATA_TAG, OBJECT_TAG, TREE_TAG, Links, connect
from dist_tiedsave.transfer.job_store import (
    STORE_DIED,
    Failure,
    Heartbeat,
    forget_roll_call,
    job_heartbeat,
    name_ranks,
    poll,
    report_failure,
    silence,
    world,
)

T = TypeVar("T")

_FOREVER = timedelta(days=30)  # the watchdog ends a wait, not gloo
# How long a rank that is cut off waits to hear why: while several ranks have not answered, and once only one has not.
_GRACE_SECONDS, _GRACE_SECONDS_FOR_ONE = 3.0, 0.5
_FIRST_BYTES = 4096


class _CutOffError(BaseException):
    """Another rank has failed, and this one has not. No `except Exception` on the way to `meet` may take it."""


class Team:
    """A team of one. Every method is collective in a larger team."""

    rank = 0
    size = 1

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self._heartbeat = heartbeat
        self._failed = False

    def tick(self) -> None:
        """Call this between chunks: it tells waiting ranks of the progress, and stops work after a failure."""
        if self._failed:
            raise _CutOffError
        if self._heartbeat:
            self._heartbeat.beat()

    @contextmanager
    def ticking_while(self, measure: Callable[[], int], *, watch: bool = True, silent: bool = False) -> Iterator[None]:
        """For work that cannot call `tick`: a thread reports progress whenever `measure()` has changed.

        `silent` work may go well and change nothing. It counts as progress until it has shown none for the job's own
        timeout, which is how long the job would have waited for it without us.
        """
        heartbeat, done = self._heartbeat, threading.Event()

        def report(heartbeat: Heartbeat, quiet_seconds: float) -> None:
            last, changed = None, time.monotonic()
            while not done.wait(heartbeat.interval):
                if last != (last := measure()):
                    changed = time.monotonic()
                    heartbeat.beat()
                elif time.monotonic() - changed < quiet_seconds:
                    heartbeat.beat()

        if heartbeat and watch:
            # The waiting ranks add their own timeout to this.
            quiet_seconds = job_timeout() - heartbeat.timeout if silent and world()[1] > 1 else 0.0
            threading.Thread(
                target=report, args=(heartbeat, quiet_seconds), name="dist_tiedsave progress", daemon=True
            ).start()
        try:
            yield
        finally:
            done.set()

    def waiting_for_disk(self) -> AbstractContextManager[None]:
        """Around a flush or a deletion, which can take minutes and shows no progress. Not collective."""
        return self.ticking_while(lambda: 0, silent=True)

    def foreign_reads(self) -> AbstractContextManager[None]:
        """Around code that only reads and cannot call `tick`, such as an engine's own load. Not collective."""
        return self.ticking_while(_blocks_read, silent=True)

    def fail(self, error: BaseException) -> None:
        self._failed = True

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        return [value]

    def broadcast(self, value: T) -> T:
        return value

    def xor(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def connect(self, peers: Iterable[int]) -> None:
        """Must come before two ranks send to each other. It is enough that one of them names the other."""

    def send(self, data: torch.Tensor, rank: int, tag: int = 0) -> Callable[[], None]:
        """Starts to send a CPU tensor. Call the result to wait for the end."""
        raise NotImplementedError

    def receive(self, data: torch.Tensor, rank: int, tag: int = 0) -> Callable[[], None]:
        raise NotImplementedError

    def send_object(self, value: object, rank: int) -> None:
        raise NotImplementedError

    def receive_object(self, rank: int) -> Any:
        raise NotImplementedError

    def lead(self, work: Callable[[], T]) -> T:
        """Does `work` on rank 0, and returns its result on all."""
        result: Any = work() if self.rank == 0 else None
        return self.broadcast(result)  # type: ignore[no-any-return]

    def decide(self, value: T, rule: Callable[[list[T]], Any]) -> Any:
        """Applies `rule` to all ranks' values on rank 0, and returns its result on all."""
        values = self.gather(value)
        return self.lead(lambda: rule(values))

    def barrier(self) -> None:
        self.decide(None, len)

    def same(self, value: object) -> bool:
        """Whether a JSON value is equal on all ranks. Only a digest of it travels."""
        return not self._unlike_rank_0(value)

    def _unlike_rank_0(self, value: object) -> list[int]:
        if self.size == 1:
            return []
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
        odd: list[int] = self.decide(digest, lambda all_: [rank for rank, d in enumerate(all_) if d != all_[0]])
        return odd

    def agree(self, facts: Mapping[str, str]) -> None:
        """Refuses to go on unless all ranks have the same facts, and names the first that differs."""
        odd = self._unlike_rank_0(facts)
        if not odd:
            return
        both = self.gather(facts if self.rank in (0, odd[0]) else {})

        def explain() -> str:
            ours, theirs = both[0], both[odd[0]]
            fact = next(fact for fact in (*ours, *theirs) if ours.get(fact) != theirs.get(fact))
            return (
                f"Rank 0 and {name_ranks(odd)} disagree about {fact}: {ours.get(fact, 'absent')} on rank 0, "
                f"{theirs.get(fact, 'absent')} on rank {odd[0]}. All ranks must make the same call on the same model."
            )

        message = self.lead(explain)
        self.barrier()
        raise RankError(message)

    def together(self, *jobs: Callable[[], object]) -> None:
        """Runs the first job here and the others in threads. A failure stops them all. Not collective."""
        failures: list[BaseException] = []

        def run(job: Callable[[], object]) -> None:
            try:
                job()
            except BaseException as error:
                failures.append(error)
                self.fail(error)

        def run_in_thread(job: Callable[[], object], ended: threading.Event) -> None:
            run(job)
            ended.set()

        # Not join(): once Ctrl-C has interrupted that, Python takes the thread for ended.
        ends = [threading.Event() for _ in jobs[1:]]
        for job, ended in zip(jobs[1:], ends, strict=True):
            threading.Thread(target=run_in_thread, args=(job, ended), name="dist_tiedsave").start()
        run(jobs[0])
        for ended in ends:
            while not ended.is_set():
                run(ended.wait)
        if failures:
            # Ctrl-C or an exit from a signal handler comes first, and a thread that was only cut off last.
            raise min(failures, key=lambda error: (isinstance(error, Exception), isinstance(error, _CutOffError)))


class _Ranks(Team):
    """A team of all the job's ranks."""

    def __init__(self, key: str, links: Links, timeout: float) -> None:
        self._watched = job_heartbeat(timeout)
        super().__init__(self._watched)
        self.rank, self.size = world()
        self._store, self._key, self._group, self._timeout = lasting_store(), key, links.group, timeout
        # In older torch, gloo's own collectives give up after the time that was allowed for connecting, whatever
        # the progress. So ours are made of sends and receives, along a binary tree.
        self._links, self._parent, self._children = links, links.parent or 0, links.children
        self._waiting: dict[int, float] = {}
        # Another rank's failure, where that came before this rank's own and is not the same.
        self.earlier: Failure | None = None
        self.ended = threading.Event()
        self.watchdog = threading.Thread(target=self._watch, name="dist_tiedsave watchdog", daemon=True)

    def gather(self, value: T) -> list[T]:
        pickles = {self.rank: pickle.dumps(value)} if self.rank else {}
        for child in self._children:
            pickles |= self.receive_object(child)
        if self.rank:
            self.send_object(pickles, self._parent)
            return []
        return [value, *(pickle.loads(pickles[rank]) for rank in range(1, self.size))]

    def connect(self, peers: Iterable[int]) -> None:
        # One bit for each rank. This exchange also shows that all are here: connecting blocks, and cannot be woken.
        own = sum(1 << peer for peer in set(peers) - self._links.peers - {self.rank})
        wishes: list[int] = self.decide(own, lambda all_: all_ if any(all_) else [])
        try:
            self._links.add(rank for rank, theirs in enumerate(wishes) if (own >> rank | theirs >> self.rank) & 1)
        except RuntimeError as error:
            raise _CutOffError from error

    def broadcast(self, value: T) -> T:
        result: T = self._pass(value, self.rank == 0, self._spread)
        return result

    def xor(self, values: Sequence[int]) -> list[int]:
        data = torch.tensor([*values, 0], dtype=torch.int64, device="cpu")
        for child in self._children:
            theirs = torch.empty_like(data)
            self._start(self._group.recv, theirs, child, TREE_TAG)()
            data ^= theirs
        if self.rank:
            self._start(self._group.send, data, self._parent, TREE_TAG)()
        self._spread(data)
        return data.tolist()[:-1]

    def _spread(self, data: torch.Tensor) -> None:
        """Gives every rank rank 0's `data`."""
        if self.rank:
            self._start(self._group.recv, data, self._parent, TREE_TAG)()
        for child in self._children:
            self._start(self._group.send, data, child, TREE_TAG)()

    def send(self, data: torch.Tensor, rank: int, tag: int = 0) -> Callable[[], None]:
        return self._start(self._group.send, data, rank, FIRST_DATA_TAG + tag)

    def receive(self, data: torch.Tensor, rank: int, tag: int = 0) -> Callable[[], None]:
        return self._start(self._group.recv, data, rank, FIRST_DATA_TAG + tag)

    def send_object(self, value: object, rank: int) -> None:
        self._pass(value, True, lambda data: self._start(self._group.send, data, rank, OBJECT_TAG)())

    def receive_object(self, rank: int) -> Any:
        return self._pass(None, False, lambda data: self._start(self._group.recv, data, rank, OBJECT_TAG)())

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, _CutOffError):
            ours = as_ours(error)
            message = str(ours) if isinstance(ours, RankError) else f"On rank {self.rank}: {ours}"
            remedy = ours.remedy if isinstance(ours, UnsupportedError) else None
            with suppress(RuntimeError):
                first = report_failure(self._store, self._key, Failure(type(ours).__name__, message, remedy))
                self.earlier = None if first.message.endswith(str(ours)) else first
        self._failed = True
        self._links.hang_up()

    def raise_cause(self) -> NoReturn:
        """Raises what cut this rank off. If no rank has said why, those that do not answer are named."""
        failure, answers, began = f"{self._key}/failure", f"{self._key}/answers", time.monotonic()

        def grace() -> float:
            unanswered = self.size - self._store.add(answers, 0)
            return _GRACE_SECONDS if unanswered > 1 else _GRACE_SECONDS_FOR_ONE

        try:
            self._store.set(f"{self._key}/alive/{self.rank}", "")
            self._store.add(answers, 1)
            poll(lambda: self._store.check([failure]) or time.monotonic() - began > grace())
            silent = []
            if not self._store.check([failure]):
                silent = [rank for rank in range(self.size) if not self._store.check([f"{self._key}/alive/{rank}"])]
            cause = report_failure(self._store, self._key, Failure(RankError.__name__, silence(silent, self._timeout)))
        except RuntimeError:
            cause = Failure(RankError.__name__, STORE_DIED)
        cause.raise_from(None)

    def _pass(self, value: Any, sending: bool, move: Callable[[torch.Tensor], None]) -> Any:
        """Sends or receives an object. A first message of fixed size has its length, and usually all of it."""
        payload = pickle.dumps(value) if sending else b""
        first = bytearray((len(payload).to_bytes(8, "little") + payload[: _FIRST_BYTES - 8]).ljust(_FIRST_BYTES))
        move(torch.frombuffer(first, dtype=torch.uint8))
        remaining = max(0, int.from_bytes(first[:8], "little") - (_FIRST_BYTES - 8))
        rest = bytearray(payload[_FIRST_BYTES - 8 :] if sending else remaining)
        if remaining:
            move(torch.frombuffer(rest, dtype=torch.uint8))
        return value if sending else pickle.loads(first[8:] + rest)

    def _start(self, operation: Callable[..., Any], data: torch.Tensor, rank: int, tag: int) -> Callable[[], None]:
        assert rank in self._links.peers, "connect() comes first"
        self.tick()
        try:
            work = operation([data], rank, tag)
        except RuntimeError as error:
            raise _CutOffError from error

        def wait() -> None:
            self._waiting[threading.get_ident()] = time.monotonic()
            try:
                work.wait(_FOREVER)
            except RuntimeError as error:
                raise _CutOffError from error
            finally:
                del self._waiting[threading.get_ident()]

        return wait

    def _watch(self) -> None:
        while not self.ended.wait(self._watched.interval):
            since = min(self._waiting.copy().values(), default=time.monotonic())
            with suppress(RuntimeError):
                if self._watched.stalled(since) or self._store.check([f"{self._key}/failure"]):
                    self.fail(_CutOffError())
                    return


def _blocks_read() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def team_of_one(timeout: float) -> Team:
    """This rank alone. Ranks that wait for it, also at their next meeting, still hear of its progress."""
    return Team(job_heartbeat(timeout) if world()[1] > 1 else None)


@contextmanager
def meet(
    call: str,
    folder_name: str,
    timeout: float,
    *,
    alone: bool,
    facts: Mapping[str, str] | None = None,
) -> Iterator[Team]:
    """Forms a team of all ranks, or of this one `alone`. An error inside becomes a TiedSaveError on every member."""
    if alone or world()[1] == 1:
        with our_errors():
            yield team_of_one(timeout)
        return
    key, links = connect(call, folder_name, timeout)
    team = _Ranks(key, links, timeout)
    try:
        with our_errors():
            try:
                team.watchdog.start()
                team.agree({"the call": call, **(facts or {})})
                if team.rank == 0:
                    forget_roll_call(key)
                yield team
                team.barrier()
            except _CutOffError as error:
                team.fail(error)
                team.raise_cause()
            except BaseException as error:
                team.fail(error)
                # A rank that fails clears its files, which makes others fail in turn. The first cause is the true one.
                if team.earlier and isinstance(error, Exception) and not hides_ctrl_c(error):
                    team.earlier.raise_from(error)
                raise
    finally:
        team.ended.set()
        if team.watchdog.is_alive():
            team.watchdog.join()
