"""Follows the batches that a thread of the script fetches, until the training takes them from its queue or future."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from dist_tiedsave.compat.loaders import watch_queue
from dist_tiedsave.training.data.call_site import frames_of_script

T = TypeVar("T")


class Relay(Generic[T]):
    """Takes the fetching thread's notes along with the next item that it passes on.

    `deliver` gets them with that item, in the thread `home`, when that takes the item.
    """

    def __init__(self, home: threading.Thread, deliver: Callable[[list[T], Any], None]) -> None:
        self._home, self._deliver = home, weakref.WeakMethod(deliver)
        self._fetching: threading.Thread | None = None
        self._has_queue = False
        # A thread that drops batches passes only the last of them on.
        self._notes: deque[T] = deque(maxlen=16)
        self._queues: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()

    def send(self, note: T, *, is_first_of_pass: bool) -> None:
        """In the fetching thread, which has not passed the batch on yet."""
        if is_first_of_pass or self._fetching is not threading.current_thread():
            found = [
                one for one in _in_reach(queue.Queue) if not isinstance(one, queue.LifoQueue | queue.PriorityQueue)
            ]
            self._fetching, self._has_queue = threading.current_thread(), bool(found)
            for one in found:
                if one not in self._queues:
                    self._queues[one] = watch_queue(one, self._on_put, self._on_get)
        self._notes.append(note)
        if future := next(_in_reach(Future), None) if not self._has_queue else None:
            self._watch_future(future)

    def stop(self) -> None:
        while self._queues:
            self._queues.popitem()[1]()

    def _on_put(self) -> list[T]:
        if threading.current_thread() is not self._fetching:
            return []
        notes = list(self._notes)
        self._notes.clear()
        return notes

    def _on_get(self, notes: list[T] | None, item: Any) -> None:
        if notes and threading.current_thread() is self._home and (deliver := self._deliver()):
            deliver(notes, item)

    def _watch_future(self, future: Any) -> None:
        notes, reference = self._on_put(), weakref.ref(future)
        earlier = vars(future).get("result")  # one task may fetch several times

        def result(*args: Any, **kwargs: Any) -> Any:
            item = None
            try:
                item = earlier(*args, **kwargs) if earlier else Future.result(reference(), *args, **kwargs)  # type: ignore[arg-type]
                return item
            finally:
                self._on_get(notes, item)
                notes.clear()

        future.result = result


def living_keys(table: weakref.WeakKeyDictionary[T, Any]) -> list[T]:
    """For a table that another thread may change, which makes a loop over the table itself raise."""
    return [key for reference in table.keyrefs() if (key := reference()) is not None]


def _in_reach(kind: type) -> Iterator[Any]:
    """Those among the variables of this thread's running functions, and the attributes of each one's `self`."""
    for frame in frames_of_script():
        variables, globals_used = frame.f_locals, map(frame.f_globals.get, frame.f_code.co_names)
        for value in (*variables.values(), *globals_used, *getattr(variables.get("self"), "__dict__", {}).values()):
            if issubclass(type(value), kind):
                yield value
