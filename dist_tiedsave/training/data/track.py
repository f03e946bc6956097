"""The one record of a data loader: which of its passes were training, and where that stands."""

from __future__ import annotations

import gc
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Any

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import overriding
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data import iterating, loader_state, short_epochs
from dist_tiedsave.training.data.call_site import stack_of_script
from dist_tiedsave.training.data.lead import Lead, Mark
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, order_of
from dist_tiedsave.training.data.owners import Owner, Owners
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.data.stand_ins import Batches, Begun, SizedBatches
from dist_tiedsave.training.data.threads import living_keys
from dist_tiedsave.training.data.verdict import NoVerdict, Verdict
from dist_tiedsave.training.state import rng
from dist_tiedsave.transfer.job_store import world

_tracks: weakref.WeakKeyDictionary[Any, Track] = weakref.WeakKeyDictionary()
# Passes that were taken for evaluations are remembered up to this many, in case steps that we did not see fell there.
_MOST_PASSED_OVER = 10_000


def track_of(loader: Any) -> Track | None:
    return None if loader is None else _tracks.get(loader)


class Track:
    """The loader gives the same batches as before, and draws the same random numbers."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        self.owners = Owners()
        self.generation = 0
        self._iterates_as_usual = loaders.iterates_as_usual(loader)
        self._beginnings = iterating.Beginnings()
        self._has_started_workers = self.has_drawn_seed = self.is_resumed = False
        # Whether it has taken over from another loader, as where a script makes one for each epoch.
        self._is_replacement = self._has_arrived_late = False
        self._generators_for_next_pass: dict[str, Any] | None = None
        self._lead = Lead(self.owners.activity, saved=0, batches_per_step=0)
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
        self.owners.discard(owner)
        if not self.owners and track_of(self.loader) is self:
            del _tracks[self.loader]
            self._undo()
            self._lead.stop()

    def order(self) -> Order:
        return order_of(self.loader, iterates_as_usual=self._iterates_as_usual)

    # Which passes count.

    def begin_at(self, place: Place) -> None:
        self._start, self._activity_at_start = place, self.owners.changes()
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
        self._lead.stop()
        shape = place.shape_of_loop()
        self._lead = Lead(self.owners.activity, saved=shape["lead"], batches_per_step=shape["batches_per_step"])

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
        return record.is_trained_on and (self._is_replacement or self._has_arrived_late or record.epoch == 0)

    @property
    def is_handing_out(self) -> bool:
        return self._newest is not None and self._newest.handed > 0 and not self._newest.is_closed

    @property
    def is_in_use(self) -> bool:
        """Whether a pass is under way, or is about to go on from a checkpoint."""
        return (self._newest is not None and not self._newest.is_closed) or (self.is_resumed and not self.has_begun)

    @property
    def has_filled_prefetcher(self) -> bool:
        return self.is_handing_out and self._lead.is_filled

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
        if one.is_trained_on or one.is_read_ahead:
            return True
        is_rest_of_epoch = one.is_resumed and one.is_over and one.handed <= one.batches_per_step
        if any(owner.only_steps_count for owner in self.owners):
            return is_rest_of_epoch and one.handed > 0
        if one.is_over:
            return one.has_had_backward or is_rest_of_epoch or not one.start.record.is_trained_on
        return self._is_blind() and one.handed > (1 if is_left else 0)

    def _is_blind(self) -> bool:
        """Whether the script takes steps of which we see none, so that each batch has to count as trained on."""
        if self.owners.changes() != self._activity_at_start:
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
        self._lead.credit_steps(steps)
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
        """Call it when that pass is about to begin, on this loader or on one that replaces it."""
        if self._newest and self._lead.reads_on_after(self._newest):
            self._newest.is_read_ahead = True
        current = self._current(is_leaving=True)
        if current is None:
            return self._start
        start = self._place_of(current).next_epoch()
        return start.with_state(lead=self._lead.batches)

    def _place_of(self, one: Pass) -> Place:
        return one.place_after(self._done_of(one))

    def _done_of(self, one: Pass) -> int:
        return one.done(counts_handed=not one.is_trained_on and (one.is_over or self._is_blind()))

    def _mark(self) -> Mark | None:
        """Where the training stands. None if it has not moved."""
        if not self._is_blind() and (mark := self._lead.mark()):
            return mark
        current, newest = self._current(), self._newest
        is_between_passes = current is None or current.is_closed
        if newest and newest.handed and not newest.is_closed and is_between_passes:
            current = newest  # the script holds its first batch, and has not stepped on it yet
        return Mark(current, self._done_of(current), current.is_over) if current else None

    def place(self) -> Place:
        """With all that a resume needs."""
        mark, order = self._mark(), self.order()
        if self._start.is_inside_epoch and (mark is None or (mark.one.start is self._start and mark[1:] == (0, False))):
            return self._start  # the script has not yet gone on from where it was resumed
        place = mark.one.place_after(mark.batches) if mark else self._start
        present = loader_state.present_state(self.loader, order)
        if mark and mark.is_over:
            place = place.next_epoch()
        elif mark:
            present.update(mark.one.state_after_fetch)
        present.update(self._notes_on(mark))
        place = loader_state.described(place, self.loader, order)
        # Before its first pass, state_dict() would start one, and the script may not have set the epoch yet.
        if order.method == "own state" and mark and (place.record.is_at_end or not place.is_inside_epoch):
            place = place.without("state_at", "digests", "earlier_digests")
            place.state["own_state"] = self.loader.state_dict()
        return place.with_state(**present)

    def _notes_on(self, mark: Mark | None) -> RankState:
        notes = RankState(lead=self._lead.batches)
        if self._is_replacement and (mark is None or self._first_counted in (None, mark.one)):
            notes["is_replaced"] = True
        if mark and self._lead.batches:
            notes["batches_per_step"] = self._lead.batches_per_step
        if mark and not mark.is_over and mark.one.is_trained_on and self._lead.is_unknown:
            notes["has_unknown_lead"] = True
        if mark and mark.is_over and any(owner.holds_gradients() for owner in self.owners):
            notes["has_lost_gradients"] = True
        return notes

    # Going back to a place.

    def go_to(self, place: Place) -> None:
        """The next pass begins there, and so does any iterator that the script already has."""
        loader_state.restore_state(self.loader, self.order(), place)
        self._count_from(place)

    def _count_from(self, place: Place) -> None:
        self.begin_at(place if place.is_inside_epoch else replace(place, state=place.shape_of_loop()))
        self._is_replacement |= place.state.get("is_replaced", False)
        self.is_resumed, self.has_drawn_seed = True, False
        self.generation += 1
        if place.strict and world()[1] > 1:
            self.verdict = Verdict(place.record.name, is_collective=loaders.is_dispatcher(self.loader))

    def arrive_at(self, place: Place, generators: dict[str, Any] | None) -> None:
        """For a loader that was made after the resume. Its first pass begins with the global `generators`."""
        self.go_to(place)
        self._generators_for_next_pass, self._has_arrived_late = generators, True

    def arrive_for_one_epoch(self, place: Place) -> None:
        """The unbroken run would have made this loader just so, and it stays as it is."""
        self._count_from(place)
        self._is_replacement = self._has_arrived_late = True

    def go_on_from(self, start: Place) -> None:
        """It replaces a loader whose next pass would have begun there. Its own passes may have begun already."""
        self._is_replacement = True
        if self._newest is None and not self.is_resumed:
            self.begin_at(start)
        for one in {self._newest, self._counted}:
            if one:
                one.start = one.start.with_record(is_trained_on=True)
                one.move_start(epochs=start.record.epoch, samples=start.record.samples)

    def start_anew(self, name: str) -> None:
        self.begin_at(Place(DataRecord(name)))
        self.is_resumed = False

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
        if not any(owner.only_steps_count for owner in self.owners):
            start = short_epochs.start_after(start, self._newest, stack_of_script(), loader, order)
        self._note_end_of_newest()
        if generators := self._generators_for_next_pass:
            self._generators_for_next_pass = None
            rng.set_all_states(generators)
        if "own_state" in start.state and "shuffle" not in start.state:
            order = replace(order, method="own state")  # release 0.2.0 took every stateful loader at its word
        self._newest = one = Pass(start, order, self.owners.changes, self.owners.gradients)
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
        return loader_state.batches_left(self.loader, order, start.record) == 0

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
        tracks = filter(None, map(track_of, living_keys(_tracks)))
        return [track for track in tracks if any(owner.activity in own for owner in track.owners)]

    def before_fetch(self, one: Pass) -> None:
        one.note_steps()
        self._lead.before_fetch()
        one.trail.is_threaded = self._lead.is_threaded

    def note_batch(self, one: Pass, batch: Any) -> None:
        self._newest = one
        one.note_batch(is_at_end=loaders.has_handed_over_all(self.loader), oldest_needed=self._lead.oldest_needed(one))
        if one.trail.is_threaded:
            self._keep_state(one, is_at_end=False)
        self._lead.note_fetch(Mark(one, one.handed), batch)

    def note_due(self) -> None:
        if self._newest:
            self._newest.note_due()

    def _keep_state(self, one: Pass, *, is_at_end: bool) -> None:
        state = loader_state.present_state(self.loader, self.order())
        if is_at_end and "passes" in state:
            state["passes"] -= 1  # the loader counts a pass at its end
        one.state_after_fetch = {**state, "drawn": one.trail.drawn}

    def note_end(self, one: Pass) -> None:
        if not one.is_exhausted:
            self._keep_state(one, is_at_end=True)
        one.close()
        one.is_exhausted = True
        self._lead.note_fetch(Mark(one, one.handed, is_over=True), None)
        if one.is_trained_on or (one.is_resumed and one.start.record.is_trained_on):
            for other in self._of_same_run():
                if other._newest:
                    other._newest.note_end_of_other()
