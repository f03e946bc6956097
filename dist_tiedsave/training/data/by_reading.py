"""Takes a loader with no index to its place, and confirms that by the witness.

It tries these in turn:

1. Load the saved state of the loader or its dataset, and read the few batches from there to the place.
2. Read the epoch from its start.
3. If neither comes to the witness, and the stream is random by design, any place is as good as the saved one.
4. Refuse.
"""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.log import logger
from dist_tiedsave.training.data import shuffle, witness
from dist_tiedsave.training.data.fetches import Keeper, SampleDigester
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, has_own_state
from dist_tiedsave.training.data.place import Digests
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.job_store import world


@dataclass
class Reading:
    """An iterator of the loader, and how far it has been read."""

    source: Iterator[Any]
    # This rank's items that lie before the next batch.
    position: int = 0
    digests: Digests = field(default_factory=lambda: Digests(None, None))
    # Whether a batch on the way was not the one that the checkpoint has there.
    has_strayed: bool = False
    # The epoch's first batches, for a loader that pads its last one from them.
    first: list[Any] = field(default_factory=list)


def note_start(one: Pass, order: Order, base: Any) -> None:
    """Call it just before a pass begins."""
    one.state["stream"] = shuffle.capture(base)
    if (generator := shuffle.generator_of(order.sampler)) is not None:
        one.state["sampler_generator_at_start"] = generator.get_state()


@dataclass(frozen=True)
class Seeker:
    one: Pass
    order: Order
    loader: Any
    # Makes a new iterator of the base loader.
    begin: Callable[[], Iterator[Any]]
    digester: SampleDigester
    keeper: Keeper | None
    keeps_first: bool

    @property
    def base(self) -> Any:
        return loaders.base_of(self.loader)

    def without_reading(self) -> Reading:
        """For a rank to which another one dispatches."""
        with self._as_at_start():
            return Reading(self.begin())

    def to_place(self) -> Reading:
        start = self.one.start
        has_state = self.keeper is not None and self.keeper.key in start.state
        has_state = has_state and not loaders.has_shuffle_buffer(self.base.dataset)
        if has_state:
            as_built = self._states_as_built()
            with suppress(Exception):  # a state that does not load is one more that the witness does not confirm
                reading = self._from_state()
                if self._is_confirmed(reading):
                    return self._keep_notes(reading, with_state=True)
            self._put_back(as_built)

        self._say("its first %d items are read again, since it has no state that leads there.", self.one.first_position)
        reading = self._past_whole_epochs() if start.is_derived else self._from_start()
        if self._is_confirmed(reading):
            return self._keep_notes(reading, with_state=False)
        if self._is_random():
            self._say("it is random by design, so it goes on with another draw.")
        else:
            start.refuse(
                "it has not come to the sample that it had there, so its data, its order or its seed has changed",
                f"{start.record.offset} samples of the new order are left out, so some are repeated and some skipped",
                is_of_this_rank=True,
            )
        return self._from_state() if has_state else self._from_start()

    def _say(self, text: str, *values: object) -> None:
        if world()[0] == 0 and self.one.first_position:
            record = self.one.start.record
            logger.warning(f"The data loader %r goes on in epoch %d: {text}", record.name, record.epoch, *values)

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        """Inside, the generators are as they were when the epoch began."""
        state, base = self.one.start.state, self.base
        saved = state.get("stream")
        with shuffle.replayed(saved, base, is_of_batches=True) if saved else rng.borrowed(rng.cpu_states()):
            shuffle.set_state(shuffle.generator_of(self.order.sampler), state.get("sampler_generator_at_start"))
            note_start(self.one, self.order, base)
            if loaders.has_torchdatas_state(base):
                base.load_state_dict({})  # drops an iterator that was made in advance
            yield

    def _from_start(self) -> Reading:
        with self._as_at_start():
            return self._read_on(Reading(self.begin()), self.one.first_position)

    def _from_state(self) -> Reading:
        state: Any = self.one.start.state
        assert self.keeper
        (key, keeper), first = self.keeper, []
        if self.keeps_first:
            with self._as_at_start():
                first = self._read_on(Reading(self.begin()), self.order.per_batch).first
        with self._as_at_start():
            keeper.load_state_dict(copy.deepcopy(state[key]))
            reading = Reading(self.begin(), state.get("state_at", self.one.first_position), first=first)
            return self._read_on(reading, self.one.first_position)

    def _read_on(self, reading: Reading, position: int) -> Reading:
        """Stops early at the end of the stream."""
        fetches, samples = divmod(position - reading.position, self.order.per_fetch)
        expected = self.one.start.state.get("earlier_digests", {})
        last = reading.position + fetches * self.order.per_fetch
        for batch in itertools.islice(reading.source, fetches):
            if self.keeps_first and len(reading.first) < self.order.fetches:
                reading.first.append(batch)
            reading.position += self.order.per_fetch
            if reading.position == last or reading.position in expected:
                reading.digests = self.one.trail.digests[reading.position] = self.digester.digests(batch)
            if reading.position in expected and not self._agrees(expected[reading.position], reading.digests):
                reading.has_strayed = True
        if samples:  # the batch size has changed
            for sample in itertools.islice(loaders.samples_behind(reading.source), samples):
                reading.position += 1
                reading.digests = Digests(witness.digest(sample), None)
        return reading

    def _past_whole_epochs(self) -> Reading:
        """A place that follows from a count of steps lies in a later epoch if the stream ends before it."""
        while True:
            reading = self._from_start()
            with rng.borrowed(rng.cpu_states()):
                ahead = list(itertools.islice(reading.source, 1))
            if ahead or not reading.position:
                reading.source = itertools.chain(ahead, reading.source)
                return reading
            whole_batches = -(-reading.position // self.order.per_batch) * self.order.per_batch
            self.one.move_start(epochs=1, items=min(whole_batches, self.one.first_position))
            if (passes := loaders.passes_of(self.loader)) is not None:
                self.loader.set_epoch(passes + 1)
            if self.keeps_first and self.one.first_position < self.order.per_batch:
                first = self._read_on(Reading(self.begin()), self.order.per_batch).first
                return replace(self._from_start(), first=first)

    def _is_confirmed(self, reading: Reading) -> bool:
        """A checkpoint of an earlier release has no witness, and is taken at its word."""
        if reading.position < self.one.first_position:
            return self.one.start.record.is_at_end
        saved = self.one.start.state.get("digests", (None, None))
        return not reading.has_strayed and self._agrees(saved, reading.digests)

    def _agrees(self, saved: tuple[int | None, int | None], now: Digests) -> bool:
        is_same_batch = self.one.start.record.batch_size == self.order.batch_size
        return witness.agree(Digests(saved[0], saved[1] if is_same_batch else None), now) is not False

    def _keep_notes(self, reading: Reading, *, with_state: bool) -> Reading:
        """For a checkpoint that comes before the next step."""
        trail, saved = self.one.trail, self.one.start.state
        trail.digests[reading.position] = reading.digests
        if with_state and self.keeper and "state_at" in saved:
            trail.states.append((saved["state_at"], self.keeper.key, saved.get(self.keeper.key)))
        return reading

    def _states_as_built(self) -> list[tuple[Any, Any]]:
        """Loading a state changes the dataset and the sampler, and that may have to be taken back."""
        states = []
        for part in filter(has_own_state, (self.base.dataset, self.order.sampler)):
            with suppress(Exception), rng.kept():  # it may have no state before its first pass
                states.append((part, copy.deepcopy(part.state_dict())))
        return states

    def _put_back(self, states: list[tuple[Any, Any]]) -> None:
        if loaders.has_torchdatas_state(self.base):
            self.base.next_iter_state = None
        for part, state in states:
            part.load_state_dict(state)
        loaders.forget_loaded_state(self.base.dataset)

    def _is_random(self) -> bool:
        """Whether the first batch differs between two passes that differ only in the global generators."""
        digests, as_built = [], self._states_as_built()
        for seed in (1, 2):
            with rng.kept():
                random.seed(seed)
                numpy.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                digests.append(self._read_on(Reading(self.begin()), self.order.per_fetch).digests)
        self._put_back(as_built)
        if self.one.start.state.get("digests", (None, None))[0] is None:
            digests = [Digests(None, each.batch) for each in digests]  # only the collated batch was compared
        return witness.agree(*digests) is False
