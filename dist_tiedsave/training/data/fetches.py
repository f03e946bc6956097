"""Stands between a loader's own iterator and whoever fetches from it, and keeps the pass's trail."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from dist_tiedsave.compat.loaders import forget_loaded_state
from dist_tiedsave.training.data import witness
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, has_own_state
from dist_tiedsave.training.data.place import Digests
from dist_tiedsave.training.data.worker_states import WorkerStates, has_worker_states
from dist_tiedsave.training.state import rng

# Copying a loader's state takes at most this share of the time. A resume reads the batches since the last copy again.
_SHARE_OF_TIME = 0.01


class SampleDigester:
    """Stands in for the collate function of a loader with no workers, and sees each batch's last sample."""

    def __init__(self, base: Any) -> None:
        self._collate, self._is_batched = base.collate_fn, base.batch_sampler is not None
        self._last: int | None = None

    def __call__(self, samples: Any) -> Any:
        has_samples = self._is_batched and isinstance(samples, list) and samples
        self._last = witness.digest(samples[-1] if has_samples else samples)
        return self._collate(samples)

    def digests(self, batch: Any) -> Digests:
        """Of the batch that was just fetched. It has none of its sample if this never became the collate function."""
        last, self._last = self._last, None
        return Digests(last, witness.digest(batch))


class Keeper(NamedTuple):
    """The object whose state tells where a pass stands, with the key under which a checkpoint has that."""

    key: str
    source: Any


def keeper_of_state(base: Any, order: Order) -> Keeper | None:
    """For one pass."""
    if order.method == "own state":
        return Keeper("own_state", base)
    if has_worker_states(base, order):
        return Keeper("worker_states", WorkerStates(base, _SHARE_OF_TIME))
    if order.method == "reading" and base.num_workers == 0 and has_own_state(base.dataset):
        return Keeper("dataset_state", base.dataset)
    return None


class Fetches:
    """An iterator, and no generator, so that a script can go on after a batch that has raised."""

    def __init__(
        self, one: Pass, order: Order, base: Any, source: Iterator[Any], digester: SampleDigester, keeper: Keeper | None
    ) -> None:
        self._trail, self._order, self._base, self._source, self._digester = one.trail, order, base, source, digester
        self._workers = keeper.source if keeper and isinstance(keeper.source, WorkerStates) else None
        self._position, self._keeper = one.first_position, None if self._workers else keeper
        self._next_copy_at, self._is_first = 0.0, True
        saved = one.start.state
        ahead = saved.get("before_fetches", [saved["before_fetch"]] if "before_fetch" in saved else [])
        # The batches that had been fetched ahead come again, with the random numbers that they had.
        self._replays = {self._position + number * order.per_fetch: states for number, states in enumerate(ahead)}
        self._trail.generators.update(self._replays)

    def __iter__(self) -> Fetches:
        return self

    def __next__(self) -> Any:
        replay = self._replays.pop(self._position, None)
        self._copy_state()
        with rng.borrowed(replay) if replay else nullcontext():
            if self._base.num_workers == 0 and not self._trail.is_threaded:
                self._trail.generators[self._position] = rng.cpu_states()
            try:
                batch = next(self._source)
            finally:
                self._after_fetch()
        if self._workers and (states := self._workers.before_last_batch):
            self._trail.states.append((self._position, "worker_states", states))
        self._position += self._order.per_fetch
        if self._order.method != "index" or self._order.is_per_rank:
            self._trail.digests[self._position] = self._digester.digests(batch)
        return batch

    def _after_fetch(self) -> None:
        if self._is_first and self._position:
            forget_loaded_state(self._base.dataset)
        self._is_first = False

    def _copy_state(self) -> None:
        if self._keeper is None or (began := time.monotonic()) < self._next_copy_at:
            return
        key, keeper = self._keeper
        try:
            self._trail.states.append((self._position, key, copy.deepcopy(keeper.state_dict())))
        except Exception:  # training never asks for it without us, and a resume can read the epoch again
            self._keeper = None
        self._next_copy_at = began + (time.monotonic() - began) / _SHARE_OF_TIME
