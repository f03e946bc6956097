"""Follows one data loader through its epochs, and takes it back to a saved place."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import msgspec
import torch

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import overriding, patched
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.data import shuffle
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, index_attribute, length_of, order_of
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.data.stand_ins import Batches, SamplerStandIn, SizedBatches
from dist_tiedsave.training.state import rng
from dist_tiedsave.training.triggers.workers import shielding
from dist_tiedsave.transfer.job_store import world

_followers: weakref.WeakKeyDictionary[Any, Follower] = weakref.WeakKeyDictionary()


def follower_of(loader: Any) -> Follower | None:
    return None if loader is None else _followers.get(loader)


class Follower:
    """The loader gives the same batches as before, and draws the same random numbers.

    `activity` gives a number that changes with each optimizer step. With `only_steps_count`, a pass that no step
    falls into is never an epoch.
    """

    def __init__(self, name: str, loader: Any, activity: Callable[[], int], *, only_steps_count: bool = False) -> None:
        if earlier := follower_of(loader):
            earlier.stop()
        self.name, self.activity, self._only_steps_count = name, activity, only_steps_count
        self._loader = weakref.ref(loader)
        self._iterates_as_usual = loaders.iterates_as_usual(loader)
        self._has_started_workers = False
        # The pass that is beginning at this moment.
        self._beginning: tuple[Pass, Order] | None = None
        self.start_anew()
        methods: dict[str, Callable[..., Any]] = {"__iter__": self._iterate}
        if loaders.sets_its_state_back(loader):  # a resume would repeat those batches
            methods["adjust_state_dict_for_prefetch"] = lambda stock: None
        self._undo = overriding(loader, **methods)
        _followers[loader] = self

    @property
    def loader(self) -> Any:
        return self._loader()

    def order(self) -> Order:
        return order_of(self.loader, iterates_as_usual=self._iterates_as_usual)

    def stop(self) -> None:
        if self.loader is not None and follower_of(self.loader) is self:
            del _followers[self.loader]
            self._undo()

    def start_anew(self) -> None:
        self._begin_at(Place(DataRecord(self.name)))

    def _begin_at(self, place: Place) -> None:
        self._start, self._activity_at_start = place, self.activity()
        # The pass that the script last took a batch from, and the last one before it that counted as training.
        self._newest: Pass | None = None
        self._counted: Pass | None = None

    @property
    def has_begun(self) -> bool:
        return self._current() is not None

    @property
    def has_untrained_batches(self) -> bool:
        """Of the training. A loader for evaluation may be left open."""
        one = self._newest
        return one is not None and one.has_untrained_batches and (one.is_trained_on or one.start.record.is_trained_on)

    def _current(self, *, is_leaving: bool = False) -> Pass | None:
        """`is_leaving` says that the script is about to begin another pass."""
        newest = self._newest
        return newest if newest and self._counts(newest, is_left=is_leaving or newest.is_closed) else self._counted

    def _counts(self, one: Pass, *, is_left: bool) -> bool:
        """Whether a pass is part of the training, and so moves the place.

        | the pass                                       | counts                                          |
        |------------------------------------------------|-------------------------------------------------|
        | had an optimizer step after one of its batches | yes                                             |
        | ran to its end without one                     | unless steps have fallen into earlier passes,   |
        |                                                | which makes this one an evaluation              |
        | ran from a resume to its end without one       | if it had no more batches than a step takes     |
        | was broken off without one                     | no, unless no step has ever been seen, and the  |
        |                                                | script has done more than look at one batch     |
        """
        if one.is_trained_on or self._only_steps_count:
            return one.is_trained_on
        if one.is_over:
            is_rest_of_epoch = one.is_resumed and one.handed <= one.state["batches_per_step"]
            return is_rest_of_epoch or not one.start.record.is_trained_on
        return self.activity() == self._activity_at_start and one.handed > (1 if is_left else 0)

    def place(self) -> Place:
        """With all that a resume needs."""
        current = self._current()
        if current is None and self._start.record.offset:
            return self._start  # the script has not yet gone on from where it was resumed
        place, order = current.place() if current else self._start, self.order()
        if current and current.is_over:
            place = place.next_epoch()
        record = msgspec.structs.replace(
            place.record,
            name=self.name,
            length=length_of(loaders.base_of(self.loader).dataset) if order.method == "index" else None,
            is_of_batches=order.is_of_batches,
            batch_size=order.batch_size,
            shares=order.shares,
            method=order.method,
        )
        return Place(record, {**place.state, **self._present_state(order, has_begun=current is not None)})

    def _present_state(self, order: Order, *, has_begun: bool) -> RankState:
        state = RankState()
        if (generator := shuffle.generator_of(loaders.base_of(self.loader))) is not None:
            state["loader_generator"] = generator.get_state()
        if (generator := shuffle.generator_of(order.sampler)) is not None:
            state["sampler_generator"] = generator.get_state()
        if type(epoch := shuffle.attributes_of(order.sampler).get("epoch")) is int:
            state["sampler_epoch"] = epoch
        if (passes := loaders.passes_of(self.loader)) is not None:
            state["passes"] = passes
        # Before its first pass, state_dict() would start one, and the script may not have set the epoch yet.
        if order.method == "own state" and has_begun:
            state["own_state"] = self.loader.state_dict()
        return state

    def go_to(self, place: Place) -> None:
        """The next pass begins there."""
        loader, order, state = self.loader, self.order(), place.state
        base = loaders.base_of(loader)
        if "passes" in state and loaders.is_prepared(loader):
            loader.set_epoch(state["passes"])
        if "sampler_epoch" in state and "epoch" in shuffle.attributes_of(order.sampler):
            order.sampler.epoch = state["sampler_epoch"]
        if "own_state" in state and not place.record.offset:
            self._load_state_of_an_ended_epoch(state["own_state"])
        elif order.method == "index" and hasattr(base, "load_state_dict") and place.record.samples:
            base.load_state_dict({})  # drops the iterator that Accelerate has made in advance
        shuffle.set_state(shuffle.generator_of(base), state.get("loader_generator"))
        shuffle.set_state(shuffle.generator_of(order.sampler), state.get("sampler_generator"))
        self._begin_at(place if place.record.offset else Place(place.record))

    def _load_state_of_an_ended_epoch(self, own_state: Any) -> None:
        """The loader makes an iterator for that epoch, and drops it. An unbroken run draws no seed for that one."""
        self.loader.load_state_dict(own_state)
        with rng.borrowed(rng.cpu_states()):
            loaders.base_of(self.loader).state_dict()

    def batches_left(self, record: DataRecord) -> int | None:
        """Of the epoch, from that place on. None if the loader cannot tell."""
        order = self.order()
        if record.is_at_end:
            return 0
        if order.method == "index":
            return order.batches_after(record.offset)
        length = length_of(self.loader)
        return None if length is None else max(0, length - record.offset // order.batch_size)

    def _iterate(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._counted = current = self._current(is_leaving=True)
        start = current.place().next_epoch() if current else self._start
        order = self.order()
        self._newest = one = Pass(start, order, self.activity)
        if self._is_empty(start, order):
            return self._handing_out(one, self._finish_epoch(one, order), nullcontext)
        # An unbroken run drew its workers' seed before the checkpoint: at the start of this epoch, or of the first.
        base = loaders.base_of(self.loader)
        has_lasting_workers = base.persistent_workers and start.record.epoch > 0 and not self._has_started_workers
        self._has_started_workers = True
        is_read_again = one.is_resumed and order.method != "index" and "own_state" not in start.state
        has_drawn_seed = has_lasting_workers or (one.is_resumed and not is_read_again)
        beginning = functools.partial(self._begin, one, order, has_drawn_seed=has_drawn_seed)
        if is_read_again:
            return self._handing_out(one, self._read_again(one, order, begin), nullcontext)
        if order.method != "index":
            self._note_start_of_stream(one, order)
        if "own_state" in start.state:
            self.loader.load_state_dict(start.state["own_state"])
        with beginning():
            batches = begin()
        if self._fetches_first_batch_again(one, order):
            batches = itertools.islice(batches, 1, None)
        return self._handing_out(one, batches, beginning)

    def _note_start_of_stream(self, one: Pass, order: Order) -> None:
        """A loader with its own state needs this too, for a resume that cannot take that state."""
        saved = one.start.state
        if not one.is_resumed:
            self._capture_stream(one, order)
        elif "stream" in saved:
            one.state["stream"] = saved["stream"]
            if "sampler_generator_at_start" in saved:
                one.state["sampler_generator_at_start"] = saved["sampler_generator_at_start"]

    def _capture_stream(self, one: Pass, order: Order) -> None:
        one.state["stream"] = shuffle.capture(loaders.base_of(self.loader))
        if (generator := shuffle.generator_of(order.sampler)) is not None:
            one.state["sampler_generator_at_start"] = generator.get_state()

    def _fetches_first_batch_again(self, one: Pass, order: Order) -> bool:
        """A loader that dispatches pads its last batch from the first that it has fetched."""
        is_dispatcher = order.method == "index" and loaders.is_dispatcher(self.loader)
        return is_dispatcher and one.start.record.offset >= order.per_batch

    def _is_empty(self, start: Place, order: Order) -> bool:
        """Accelerate's loaders cannot make a pass with no batches."""
        if not start.record.offset or (order.method == "own state" and not loaders.is_prepared(self.loader)):
            return False
        return self.batches_left(start.record) == 0

    def _finish_epoch(self, one: Pass, order: Order) -> Iterator[Any]:
        """Leaves the sampler and the loader as the end of a pass would."""
        if order.method == "index":
            deque(one.indices(order), maxlen=0)
        if "own_state" in one.start.state:
            self._load_state_of_an_ended_epoch(one.start.state["own_state"])
        if (passes := loaders.passes_of(self.loader)) is not None:
            self.loader.set_epoch(passes + 1)
        yield from ()

    def _read_again(self, one: Pass, order: Order, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        base, saved = loaders.base_of(self.loader), one.start.state.get("stream")
        with shuffle.replayed(saved, base, is_of_batches=True) if saved else nullcontext():
            shuffle.set_state(shuffle.generator_of(order.sampler), one.start.state.get("sampler_generator_at_start"))
            self._capture_stream(one, order)
            batches = begin()
            deque(itertools.islice(batches, one.start.record.offset // order.batch_size), maxlen=0)
        yield from batches

    @contextmanager
    def _begin(self, one: Pass, order: Order, *, has_drawn_seed: bool) -> Iterator[None]:
        """A loader takes its sampler and its seed in iter() or at the first batch. Our stand-ins are there for both."""
        base = loaders.base_of(self.loader)
        with ExitStack() as stack:
            stack.enter_context(patched(self, _beginning=(one, order)))
            stack.enter_context(patched(base, worker_init_fn=shielding(base.worker_init_fn)))
            if has_drawn_seed:
                stack.enter_context(patched(base, generator=_new_generator()))
            if order.method == "index":
                stack.enter_context(
                    patched(order.owner, **{order.attribute: SamplerStandIn(order.sampler, self._indices)})
                )
            if order.method == "index" and one.is_resumed:
                name = index_attribute(base)
                stack.enter_context(patched(base, **{name: SamplerStandIn(getattr(base, name), self._later_batches)}))
            if order.method == "index" and loaders.fetches_ahead(self.loader) and base.num_workers == 0:
                stack.enter_context(patched(base, __iter__=functools.partial(one.fetches, base.__iter__)))
            yield

    # Persistent workers keep a stand-in for all later passes, so each asks which pass is beginning.

    def _indices(self, sampler: Any) -> Iterator[Any]:
        if self._beginning is None:
            yield from sampler
        else:
            one, order = self._beginning
            yield from one.indices(order)

    def _later_batches(self, batches: Any) -> Iterator[Any]:
        items = iter(batches)
        if self._beginning:
            one, order = self._beginning
            steps = order.own_offset(one.start.record.offset) // order.per_batch
            per_step = world()[1] if loaders.is_dispatcher(self.loader) and not self.loader.split_batches else 1
            if self._fetches_first_batch_again(one, order):
                yield from list(itertools.islice(items, per_step))
                steps -= 1
            deque(itertools.islice(items, steps * per_step), maxlen=0)
        yield from items

    def _handing_out(self, one: Pass, batches: Iterator[Any], beginning: Callable[[], Any]) -> Batches:
        kind = SizedBatches if isinstance(batches, Sized) else Batches
        return kind(self.loader, one, batches, beginning, on_batch=self._note_batch, on_end=self._note_end)

    def _note_batch(self, one: Pass) -> None:
        self._newest = one
        one.handed += 1
        one.is_at_end = loaders.has_handed_over_all(self.loader)

    def _note_end(self, one: Pass) -> None:
        one.close()
        one.is_exhausted = True
        if one.is_trained_on or (one.is_resumed and one.start.record.is_trained_on):
            for other in list(_followers.values()):
                if other._newest and other.activity == self.activity:
                    other._newest.note_end_of_other()


def _new_generator() -> torch.Generator:
    """One that differs with the rank and the step, and that takes nothing from the global generator."""
    return torch.Generator().manual_seed(crc32(torch.get_rng_state().numpy().tobytes()) + world()[0])
