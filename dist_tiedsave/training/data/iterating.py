"""Makes the iterator of one pass. It gives the batches that the loader's own would, from the pass's start on."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import patched
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.data import by_index, by_reading
from dist_tiedsave.training.data.fetches import Fetches, SampleDigester, keeper_of_state
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, index_attribute
from dist_tiedsave.training.data.stand_ins import SamplerStandIn
from dist_tiedsave.training.data.verdict import NoVerdict, Verdict
from dist_tiedsave.training.data.worker_states import WorkerStates
from dist_tiedsave.training.state import rng
from dist_tiedsave.training.triggers.workers import shielding
from dist_tiedsave.transfer.job_store import world


class Beginnings:
    """Which of a loader's passes is beginning. Persistent workers keep our stand-ins, which ask this at each pass."""

    def __init__(self) -> None:
        self.now: Beginning | None = None

    def indices(self, sampler: Any) -> Iterator[Any]:
        return by_index.indices(self.now.one, self.now.order) if self.now else iter(sampler)

    def later_batches(self, batches: Any) -> Iterator[Any]:
        now = self.now
        if now is None:
            yield from batches
        else:
            yield from by_index.later_batches(now.one, now.order, batches, repeats_first=now.repeats_first)


class Beginning:
    """A loader takes its sampler and its seed in iter(), or at the first batch. Our stand-ins are there for both."""

    def __init__(
        self,
        loader: Any,
        one: Pass,
        order: Order,
        beginnings: Beginnings,
        verdict: Verdict | NoVerdict,
        *,
        has_drawn_seed: bool,
    ) -> None:
        self.one, self.order, self._verdict = one, order, verdict
        self._loader, self._base, self._beginnings = loader, loaders.base_of(loader), beginnings
        self._has_drawn_seed, self._digester = has_drawn_seed, SampleDigester(self._base)
        # A loader that dispatches pads its last batch from the first that it has fetched.
        self.repeats_first = loaders.is_dispatcher(loader) and one.first_position >= order.per_batch
        # What the loader's own __iter__ has returned.
        self.source: Any = None

    def batches(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """`begin` is the loader's own __iter__."""
        with self.standing_in():
            if not loaders.is_prepared(self._loader):
                return self._fetches(begin)
            self.source = begin()
        return itertools.islice(self.source, 1, None) if self.repeats_first else iter(self.source)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        base, order, beginnings = self._base, self.order, self._beginnings
        with ExitStack() as stack:
            stack.enter_context(patched(beginnings, now=self))
            stack.enter_context(patched(base, worker_init_fn=shielding(base.worker_init_fn)))
            if self._has_drawn_seed:
                stack.enter_context(patched(base, generator=_new_generator()))
            if loaders.is_prepared(self._loader):
                stack.enter_context(patched(base, __iter__=functools.partial(self._fetches, base.__iter__)))
            if order.method == "index":
                stand_in = SamplerStandIn(order.sampler, beginnings.indices)
                stack.enter_context(patched(order.owner, **{order.attribute: stand_in}))
                if self.one.is_resumed:
                    name = index_attribute(base)
                    stand_in = SamplerStandIn(getattr(base, name), beginnings.later_batches)
                    stack.enter_context(patched(base, **{name: stand_in}))
            elif base.num_workers == 0 and order.iterates_as_usual:
                stack.enter_context(patched(base, collate_fn=self._digester))
            yield

    def _fetches(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """The base loader's batches."""
        one, order, first = self.one, self.order, []
        is_reader = not loaders.is_dispatcher(self._loader) or world()[0] == 0
        keeper = keeper_of_state(self._base, order)
        workers = keeper.source if keeper and isinstance(keeper.source, WorkerStates) else None
        if workers:
            begin = functools.partial(workers.begin, begin)
        if order.method == "index":
            source = begin()
            if self.repeats_first and is_reader:
                first = self._first_fetches_again(source)
        elif one.is_resumed:
            seeker = by_reading.Seeker(one, order, self._loader, begin, self._digester, keeper, self.repeats_first)
            reading = seeker.to_place() if is_reader else seeker.without_reading()
            source, first = reading.source, reading.first
        else:
            by_reading.note_start(one, order, self._base)
            source = begin()
            if self._base.collate_fn is self._digester:
                loaders.set_collate_function(source, self._digester)  # Accelerate may have made it in advance
        if not loaders.is_prepared(self._loader):
            self.source = workers.iterator if workers else source
        fetches = Fetches(one, order, self._base, source, self._digester, keeper)
        if loaders.is_dispatcher(self._loader):
            # The other ranks hear of nothing once they wait for a batch, and a sampler's witness is compared in this.
            if is_reader and one.is_resumed and order.method == "index":
                first += itertools.islice(fetches, 1)
            self._verdict.settle()
        return itertools.chain(first, fetches) if first else fetches

    def _first_fetches_again(self, source: Iterator[Any]) -> list[Any]:
        states = self.one.state["before_first_fetch"] = self.one.start.state.get("before_first_fetch", rng.cpu_states())
        with rng.borrowed(states):
            return list(itertools.islice(source, self.order.fetches))


def rest_of_ended_epoch(loader: Any, one: Pass, order: Order) -> Iterator[Any]:
    """Gives no batch, and leaves the sampler and the loader as the end of a pass would."""
    # An order that was not recorded had been drawn in advance, and the saved generator is past it.
    if order.method == "index" and "shuffle" in one.start.state:
        deque(by_index.indices(one, order), maxlen=0)
    if "own_state" in one.start.state:
        load_state_of_ended_epoch(loader, one.start.state["own_state"])
    if (passes := loaders.passes_of(loader)) is not None:
        loader.set_epoch(passes + 1)
    yield from ()


def load_state_of_ended_epoch(loader: Any, own_state: Any) -> None:
    """The loader makes an iterator for that epoch, and drops it. An unbroken run draws no seed for that one."""
    base = loaders.base_of(loader)
    loader.load_state_dict(own_state)
    with rng.borrowed(rng.cpu_states()):
        base.state_dict()
    loaders.forget_loaded_state(base.dataset)


def _new_generator() -> torch.Generator:
    """One that differs with the rank and the step, and that takes nothing from the global generator."""
    seed = crc32(torch.get_rng_state().numpy().tobytes()) + world()[0]
    return torch.Generator(torch.get_default_device()).manual_seed(seed)
