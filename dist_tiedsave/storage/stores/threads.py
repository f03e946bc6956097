"""Many requests at once. A ThreadPoolExecutor would refuse a background save's work once the script has ended."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int = _THREADS) -> list[R]:
    """Returns the results in order. After a failure no item is begun, and it is raised once the others have ended."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def run() -> None:
        while not failures:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = work(item)
            except BaseException as error:
                failures.append(error)

    others = [threading.Thread(target=run, name="dist_tiedsave") for _ in range(min(threads, len(waiting)) - 1)]
    for thread in others:
        thread.start()
    run()
    for thread in others:
        thread.join()
    if failures:
        # Ctrl-C or an exit from a signal handler must not be lost behind another thread's error.
        raise next((failure for failure in failures if not isinstance(failure, Exception)), failures[0])
    return [results[number] for number in sorted(results)]
