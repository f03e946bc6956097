"""The state of a stream that a plain DataLoader reads in workers, each of which has its own copy of the dataset.

Workers take turns, so a *round* is one batch of each that still has any. Now and then a worker sends its state along
with a batch. Where all have done so in the same round, new workers can go on from the end of that round.
"""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from torch.utils.data import get_worker_info

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import patched
from dist_tiedsave.training.data.order import Order, has_own_state
from dist_tiedsave.training.state import rng


class WorkerState(TypedDict):
    dataset: Any
    generators: rng.CpuStates


def has_worker_states(base: Any, order: Order) -> bool:
    """Persistent workers would keep our stand-ins, and nothing tells them where a pass begins."""
    if order.method != "reading" or not order.iterates_as_usual or base.num_workers == 0:
        return False
    if base.persistent_workers or loaders.is_out_of_order(base) or not loaders.starts_workers_as_usual(base):
        return False
    return has_own_state(base.dataset) and not loaders.has_shuffle_buffer(base.dataset)


class WorkerStates:
    """Copying a state takes at most `share_of_time` of a worker's time."""

    def __init__(self, base: Any, share_of_time: float) -> None:
        self._base, self._share_of_time = base, share_of_time
        # For the next workers that start. None stands for one that had come to its end.
        self._loaded: list[WorkerState | None] | None = None
        self._round = 0
        self._sent: dict[int, bytes | None] = {}
        # The states just before the batch that was fetched last, if a round with all of them ended there.
        self.before_last_batch: list[WorkerState | None] | None = None
        # The loader's own.
        self.iterator: Any = None

    def load_state_dict(self, states: list[WorkerState | None]) -> None:
        if len(states) != self._base.num_workers:
            raise ValueError("The number of workers has changed.")
        self._loaded = states

    def begin(self, stock: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        base, loaded, self._loaded = self._base, self._loaded, None
        self._round, self._sent, self.iterator = 0, {}, None
        ended = {worker for worker, state in enumerate(loaded or []) if state is None}
        collate = _SendingCollate(base.collate_fn, ended, self._share_of_time)
        with patched(base, collate_fn=collate, worker_init_fn=_LoadingInit(base.worker_init_fn, pickle.dumps(loaded))):
            self.iterator = stock()
        return map(self._unpacked, self.iterator)

    def _unpacked(self, sent: Any) -> Any:
        batch, worker, count, state = sent
        self.before_last_batch = None
        if count != self._round:
            if self._sent and all(self._sent.values()):
                states = map(self._sent.get, range(self._base.num_workers))
                self.before_last_batch = [pickle.loads(one) if one else None for one in states]
            self._round, self._sent = count, {}
        self._sent[worker] = state
        return batch


@dataclass(frozen=True)
class _LoadingInit:
    stock: Callable[[int], object] | None
    # Pickled, since a tensor that is sent to a spawned worker moves into shared memory.
    states: bytes

    def __call__(self, worker: int) -> None:
        if self.stock:
            self.stock(worker)
        states, info = pickle.loads(self.states), get_worker_info()
        if states and states[worker] and info:
            dataset: Any = info.dataset
            dataset.load_state_dict(states[worker]["dataset"])
            rng.set_all_states(states[worker]["generators"])


class _SendingCollate:
    """Each worker has a copy. It sends its state in each n-th round, and n is a power of two, so that theirs meet."""

    def __init__(self, stock: Callable[[Any], Any], ended: set[int], share_of_time: float) -> None:
        self._stock, self._ended, self._share_of_time = stock, ended, share_of_time
        self._count, self._interval, self._began = 0, 1, time.monotonic()

    def __call__(self, samples: Any) -> tuple[Any, int, int, bytes | None]:
        info = get_worker_info()
        assert info
        if info.id in self._ended:
            raise StopIteration
        self._count += 1
        batch = self._stock(samples)
        is_due = self._interval and self._count % self._interval == 0
        return batch, info.id, self._count, self._state_of(info.dataset) if is_due else None

    def _state_of(self, dataset: Any) -> bytes | None:
        began = time.monotonic()
        try:
            state = pickle.dumps(WorkerState(dataset=dataset.state_dict(), generators=rng.cpu_states()))
        except Exception:  # training never asks for it without us, and a resume can read the epoch again
            self._interval = 0
            return None
        now = time.monotonic()
        batches = (now - began) / self._share_of_time * self._count / max(now - self._began, 1e-9)
        self._interval = 1 << math.ceil(math.log2(max(batches, 1)))
        return state
