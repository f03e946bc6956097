"""The one record of a data loader: which of its passes were training, and where that stands."""

from __future__ import annotations

import gc
import itertools
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sized
from dataclasses import replace
from typing import Any, Protocol

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import overriding
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data import iterating, shuffle
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, has_own_state, length_of, order_of
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.data.stand_ins import Batches, Begun, SizedBatches
from dist_tiedsave.training.data.verdict import NoVerdict, Verdict
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.job_store import world

_tracks: weakref.WeakKeyDictionary[Any, Track] = weakref.WeakKeyDictionary()
# Passes that were taken for evaluations are remembered up to this many, in case steps that we did not see fell there.
_MOST_PASSED_OVER = 10_000


class Owner(Protocol):
    """A front end that has the loader, and tells what it sees of the training."""

    activity: Callable[[], int]
    gradients: Callable[[], Hashable]
    sees_steps: Callable[[], bool]
    only_steps_count: bool


def track_of(loader: Any) -> Track | None:
    return None if loader is None else _tracks.get(loader)


class Track:
    """The loader gives the same batches as before, and draws the same random numbers."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        # Each owner, with its activity when we last looked.
        self.owners: weakref.WeakKeyDictionary[Owner, int] = weakref.WeakKeyDictionary()
        self._steps = self.generation = 0
        self._iterates_as_usual = loaders.iterates_as_usual(loader)
        self._beginnings = iterating.Beginnings()
        self._has_started_workers = self.has_drawn_seed = self.is_resumed = False
        # Whether it has taken over from another loader, as where a script makes one for each epoch.
        self.is_replacement = self.has_arrived_late = False
        self.generators_for_next_pass: dict[str, Any] | None = None
        self.begin_at(Place(DataRecord("")))
        methods: dict[str, Callable[..., Any]] = {"__iter__": self._iterate}
        if loaders.sets_its_state_back(loader):  # a resume would repeat those batches
            methods["adjust_state_dict_for_prefetch"] = lambda stock: None
        self._undo = overriding(loader, **methods)
        _tracks[loader] = self

    @property
    def loader(self) -> Any:
        return self._loader()

    def release(self, owner: Owner) -> None:
        self.owners.pop(owner, None)
        if not self.owners and track_of(self.loader) is self:
            del _tracks[self.loader]
            self._undo()

    def order(self) -> Order:
        return order_of(self.loader, iterates_as_usual=self._iterates_as_usual)

    def _activity(self) -> int:
        for owner, before in list(self.owners.items()):
            if before != (now := owner.activity()):
                self.owners[owner] = now
                self._steps += 1
        return self._steps

    def _gradients(self) -> Hashable:
        return next(filter(None, (owner.gradients() for owner in self.owners)), None)

    # Which passes count.

    def begin_at(self, place: Place) -> None:
        self._start, self._activity_at_start = place, self._activity()
        # The pass that the script last took a batch from, and the last one before it that counted as training.
        self._newest: Pass | None = None
        self._counted: Pass | None = None
        # The batches and the samples of each whole pass since then that did not count.
        self._passed_over: list[tuple[int, int]] = []
        # The batches at the end of the counted passes that no step has followed.
        self._untrained_before = 0
        self._first_counted: Pass | None = None
        self._has_unseen_steps = False
        self.verdict: Verdict | NoVerdict = NoVerdict()

    @property
    def has_begun(self) -> bool:
        return self._current() is not None

    @property
    def is_trained_on(self) -> bool:
        return any(one.is_trained_on for one in (self._newest, self._counted) if one)

    @property
    def is_spent(self) -> bool:
        """Whether it has been trained on for just one pass, as a loader is that was made for one epoch."""
        current = self._current()
        if current is None or self._first_counted not in (None, current) or not current.is_closed:
            return False
        record = current.record()
        return record.is_trained_on and (self.is_replacement or self.has_arrived_late or record.epoch == 0)

    def count_after(self, done: DataRecord) -> None:
        """Its epochs and samples come after those of another loader."""
        self.is_replacement = True
        for one in {self._newest, self._counted}:
            if one:
                one.start = one.start.with_record(is_trained_on=True)
                one.move_start(epochs=done.epoch, samples=done.samples)

    @property
    def is_handing_out(self) -> bool:
        return self._newest is not None and self._newest.handed > 0 and not self._newest.is_closed

    @property
    def is_in_use(self) -> bool:
        """Whether a pass is under way, or is about to go on from a checkpoint."""
        return (self._newest is not None and not self._newest.is_closed) or (self.is_resumed and not self.has_begun)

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

        | the pass                                       | counts                                             |
        |------------------------------------------------|----------------------------------------------------|
        | had an optimizer step after one of its batches | yes                                                |
        | ran to its end without one, but had a backward | yes: the accumulation is longer than an epoch      |
        | ran to its end without either                  | unless steps have fallen into earlier passes,      |
        |                                                | which makes this one an evaluation                 |
        | ran from a resume to its end without either    | if it had no more batches than a step takes        |
        | is open or was broken off, without a step      | only if we are blind to the steps, and the script  |
        |                                                | has done more than look at one batch               |
        """
        if one.is_trained_on:
            return True
        is_rest_of_epoch = one.is_resumed and one.is_over and one.handed <= one.batches_per_step
        if any(owner.only_steps_count for owner in self.owners):
            return is_rest_of_epoch and one.handed > 0
        if one.is_over:
            return one.has_had_backward or is_rest_of_epoch or not one.start.record.is_trained_on
        return self._is_blind() and one.handed > (1 if is_left else 0)

    def _is_blind(self) -> bool:
        """Whether the script takes steps of which we see none, so that each batch has to count as trained on."""
        if self._activity() != self._activity_at_start:
            return False
        return self._has_unseen_steps or not any(owner.sees_steps() for owner in self.owners)

    def credit_steps(self, steps: int | None) -> None:
        """The caller has counted `steps` that we did not see, as those of a captured graph. None for any number.

        They are given to the batches that no step has followed, if the two counts agree.
        """
        newest = self._newest
        if newest is None:
            return
        newest.note_steps()
        per_step, untrained = newest.batches_per_step, newest.handed - newest.trained
        if not per_step:
            self._has_unseen_steps = steps is not None or untrained > 1
            return
        if steps is None:
            newest.trained += untrained // per_step * per_step if untrained > per_step and not newest.is_closed else 0
            return
        earlier = self._untrained_before + sum(batches for batches, _ in self._passed_over)
        for before in (earlier, 0):
            left = before + untrained - steps * per_step
            if 0 <= left <= min(per_step, untrained):
                newest.trained = newest.handed - left
                if before:
                    samples = sum(samples for _, samples in self._passed_over)
                    newest.move_start(epochs=len(self._passed_over), samples=samples)
                    self._counted, self._passed_over, self._untrained_before = None, [], 0
                return

    def start_of_next_pass(self) -> Place:
        current = self._current(is_leaving=True)
        return self._place_of(current).next_epoch() if current else self._start

    def _place_of(self, one: Pass) -> Place:
        return one.place(counts_handed=not one.is_trained_on and (one.is_over or self._is_blind()))

    def place(self) -> Place:
        """With all that a resume needs."""
        current, newest = self._current(), self._newest
        is_between_passes = current is None or current.is_closed
        if newest and newest.handed and not newest.is_closed and is_between_passes:
            current = newest  # the script holds its first batch, and has not stepped on it yet
        if current is None and self._start.is_inside_epoch:
            return self._start  # the script has not yet gone on from where it was resumed
        place, order = self._place_of(current) if current else self._start, self.order()
        if current and current.is_over:
            place = place.next_epoch()
        place = place.with_record(
            length=length_of(loaders.base_of(self.loader).dataset) if order.method == "index" else None,
            is_of_batches=order.is_of_batches,
            batch_size=order.batch_size,
            shares=order.shares,
            method=order.method,
            readers=order.shares if order.is_per_rank else None,
        )
        # Before its first pass, state_dict() would start one, and the script may not have set the epoch yet.
        if order.method == "own state" and current and (place.record.is_at_end or not place.is_inside_epoch):
            place = place.without("state_at", "digests", "earlier_digests")
            place.state["own_state"] = self.loader.state_dict()
        return replace(place, state={**place.state, **self._present_state(order)})

    def _present_state(self, order: Order) -> RankState:
        state = RankState(is_replaced=True) if self.is_replacement else RankState()
        if (generator := shuffle.generator_of(loaders.base_of(self.loader))) is not None:
            state["loader_generator"] = generator.get_state()
        if (generator := shuffle.generator_of(order.sampler)) is not None:
            state["sampler_generator"] = generator.get_state()
        if type(epoch := shuffle.attributes_of(order.sampler).get("epoch")) is int:
            state["sampler_epoch"] = epoch
        if (passes := loaders.passes_of(self.loader)) is not None:
            state["passes"] = passes
        return state

    # Going back to a place.

    def go_to(self, place: Place) -> None:
        """The next pass begins there, and so does any iterator that the script already has."""
        loader, order, state = self.loader, self.order(), place.state
        base = loaders.base_of(loader)
        if "passes" in state and loaders.is_prepared(loader):
            loader.set_epoch(state["passes"])
        if "sampler_epoch" in state and "epoch" in shuffle.attributes_of(order.sampler):
            order.sampler.epoch = state["sampler_epoch"]
        if "own_state" in state and not place.is_inside_epoch:
            iterating.load_state_of_ended_epoch(loader, state["own_state"])
        elif order.method == "index" and has_own_state(base) and (place.record.samples or place.is_inside_epoch):
            base.load_state_dict({})  # drops the iterator that Accelerate has made in advance
        shuffle.set_state(shuffle.generator_of(base), state.get("loader_generator"))
        shuffle.set_state(shuffle.generator_of(order.sampler), state.get("sampler_generator"))
        kept = RankState(batches_per_step=state.get("batches_per_step", 0))
        self.begin_at(place if place.is_inside_epoch else replace(place, state=kept))
        self.is_replacement |= state.get("is_replaced", False)
        self.is_resumed, self.has_drawn_seed = True, False
        self.generation += 1
        if place.strict and world()[1] > 1:
            self.verdict = Verdict(place.record.name, is_collective=loaders.is_dispatcher(loader))

    def batches_left(self, record: DataRecord) -> int | None:
        """Of the epoch, from that place on. None if the loader cannot tell."""
        order = self.order()
        if record.is_at_end:
            return 0
        if order.method == "index":
            return order.batches_after(record.offset)
        length = length_of(self.loader)
        return None if length is None else max(0, length - record.offset // order.batch_size)

    # The passes.

    def _iterate(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        begun = self.begin_pass(begin)
        batches = (SizedBatches if isinstance(begun.source, Sized) else Batches)(self.loader, self, begin, begun)
        callers = itertools.islice(traceback.walk_stack(None), 3)
        if any("cycle" in frame.f_code.co_names for frame, _ in callers):
            batches.before_first = self._refuse_cycle
        return batches

    def begin_pass(self, begin: Callable[[], Iterator[Any]]) -> Begun:
        loader, start, order = self.loader, self.start_of_next_pass(), self.order()
        self._note_end_of_newest()
        if generators := self.generators_for_next_pass:
            self.generators_for_next_pass = None
            rng.set_all_states(generators)
        if "own_state" in start.state and "shuffle" not in start.state:
            order = replace(order, method="own state")  # release 0.2.0 took every stateful loader at its word
        self._newest = one = Pass(start, order, self._activity, self._gradients)
        if self._is_empty(start, order):
            return Begun(one, iterating.rest_of_ended_epoch(loader, one, order))
        # An unbroken run drew its workers' seed before the checkpoint: at the start of this epoch, or of the first.
        is_persistent = loaders.base_of(loader).persistent_workers
        has_drawn_seed = self.has_drawn_seed or (one.is_resumed and order.method == "index")
        has_drawn_seed |= is_persistent and start.record.epoch > 0 and self.is_resumed and not self._has_started_workers
        self._has_started_workers, self.has_drawn_seed = True, False
        beginning = iterating.Beginning(
            loader, one, order, self._beginnings, self.verdict, has_drawn_seed=has_drawn_seed
        )
        with self.verdict.seeking():
            batches = beginning.batches(begin)
        return Begun(one, batches, beginning.source, beginning.standing_in)

    def _note_end_of_newest(self) -> None:
        newest, current = self._newest, self._current(is_leaving=True)
        if current and current is newest:
            carried = 0 if current.trained else self._untrained_before
            self._passed_over, self._untrained_before = [], carried + current.handed - current.trained
            self._first_counted = self._first_counted or current
        elif newest and newest.is_over and len(self._passed_over) < _MOST_PASSED_OVER:
            self._passed_over.append((newest.handed, newest.record().samples - newest.start.record.samples))
        self._counted = current

    def _is_empty(self, start: Place, order: Order) -> bool:
        """Accelerate's loaders cannot make a pass with no batches."""
        if not start.record.offset or (order.method == "own state" and not loaders.is_prepared(self.loader)):
            return False
        return self.batches_left(start.record) == 0

    def _refuse_cycle(self, batches: Batches, one: Pass) -> None:
        """At an epoch's start, a cycle beside another loader is that epoch's own, as in zip(long, cycle(short))."""
        if not self.is_resumed or self._counted or not one.start.record.is_trained_on:
            return
        is_alone = not any(other.is_resumed for other in self._of_same_run() if other is not self)
        if not (one.is_resumed or is_alone):
            return
        if any(type(referrer) is itertools.cycle for referrer in gc.get_referrers(batches)):
            batches.before_first = None
            one.start.refuse(
                "itertools.cycle keeps the batches of its first pass, which a checkpoint does not have. Loop with "
                "`while True: yield from loader` instead",
                "the batches from here to the end of this epoch are repeated for ever",
            )

    def _of_same_run(self) -> list[Track]:
        own = [owner.activity for owner in self.owners]
        return [track for track in list(_tracks.values()) if any(owner.activity in own for owner in track.owners)]

    def note_batch(self, one: Pass) -> None:
        self._newest = one
        one.note_batch(is_at_end=loaders.has_handed_over_all(self.loader))

    def note_end(self, one: Pass) -> None:
        one.close()
        one.is_exhausted = True
        if one.is_trained_on or (one.is_resumed and one.start.record.is_trained_on):
            for other in self._of_same_run():
                if other._newest:
                    other._newest.note_end_of_other()
