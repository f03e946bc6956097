"""How many threads a rank gives to a save or a load, and how they share its work."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dist_tiedsave.core.stored import CHUNK

T = TypeVar("T")

# An upload keeps eight parts in flight, beside the one that is being filled.
UPLOAD_BYTES = 9 * CHUNK
_MOST_THREADS = 8
# For the buffers of all of a rank's threads together.
_BUDGET_BYTES = 20 * CHUNK


def thread_count(*, bytes_per_thread: int = CHUNK) -> int:
    """By this rank's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(cores // ranks_on_node, _MOST_THREADS, _BUDGET_BYTES // bytes_per_thread))


def read_threads() -> int:
    """Even on one core, one thread works while another waits for the disk."""
    return max(2, thread_count())


def shared_among_threads(items: Iterable[T]) -> Callable[[], Iterator[T]]:
    """Each thread iterates over what the result returns, and each item goes to one of them."""
    queue, lock = iter(items), threading.Lock()

    def own_items() -> Iterator[T]:
        while True:
            with lock:
                taken = list(itertools.islice(queue, 1))
            if not taken:
                return
            yield taken[0]

    return own_items
