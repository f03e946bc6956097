"""Runs scripts unbroken and with their restarts, and gives each its outcome."""

import contextlib
import os
import queue
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tests.loops import oracle
from tests.loops.jobs import Jobs
from tests.loops.scripts import Script
from tests.loops.starts import Start

OUTCOMES = ("exact", "refused", "wrong", "hung")
LIMIT_SECONDS = 30


@dataclass(frozen=True)
class Result:
    script: Script
    # One of OUTCOMES, or "invalid" if the script does not even run unbroken.
    outcome: str
    reason: str = ""
    has_right_samples: bool = False
    # For a script that we refuse: how it went without this package.
    stock: "Result | None" = None

    @property
    def is_fault(self):
        return self.stock.outcome == "exact" if self.outcome == "refused" else self.outcome != "exact"

    def __str__(self):
        lines = [f"{self.outcome}: python -m tests.loops --seed {self.script.seed}", str(self.script), self.reason]
        if self.stock:
            lines.append(f"stock is {self.stock.outcome}: {self.stock.reason}")
        return "\n    ".join(filter(None, lines))


def check(script, jobs):
    folder = jobs.folder / "run"
    unbroken = jobs.run(Start(script, None, 0, folder))
    for trace in unbroken:
        if trace.end != "finished":
            return Result(script, "invalid", f"the unbroken run has {trace.end}. {trace.message}")
    result = _with_restarts(script, "ours", unbroken, jobs, folder)
    if result.outcome == "refused":
        return replace(result, stock=_with_restarts(script, "stock", unbroken, jobs, folder))
    return result


def _with_restarts(script, saver, unbroken, jobs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    starts = []
    for number in range(len(script.ranks)):
        starts.append(jobs.run(Start(script, saver, number, folder)))
        ends = {trace.end: trace.message for trace in starts[-1]}
        # A rank that raises leaves the others waiting or cut off, so its end comes first.
        if "refused" in ends and number > 0:
            return Result(script, "refused", ends["refused"])
        if error := ends.get("refused") or ends.get("failed"):
            return Result(script, "wrong", f"start {number} raises {error}")
        if "hung" in ends:
            return Result(script, "hung", f"in start {number}")
        if "finished" in ends:
            break
    if reason := oracle.wrong_samples(script, unbroken, starts):
        return Result(script, "wrong", reason)
    if len(starts) == 1:
        return Result(script, "invalid", "it ends before its first stop")
    reason = oracle.wrong_weights(script, unbroken, starts)
    return Result(script, "wrong" if reason else "exact", reason or "", has_right_samples=True)


def check_all(scripts, *, at_once=1, limit=LIMIT_SECONDS, verbose=False):
    """Yields the results in the order of `scripts`."""
    idle = queue.SimpleQueue()

    def check_on_idle_jobs(script):
        jobs = idle.get()
        try:
            return check(script, jobs)
        finally:
            idle.put(jobs)

    with contextlib.ExitStack() as cleanup:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tiedsave-loops-", dir=in_memory)))
        for number in range(at_once):
            idle.put(cleanup.enter_context(contextlib.closing(Jobs(folder / str(number), limit, verbose=verbose))))
        yield from cleanup.enter_context(ThreadPoolExecutor(at_once)).map(check_on_idle_jobs, scripts)
