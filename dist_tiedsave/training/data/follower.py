"""A data loader as one front end knows it: under a name, which may pass from one loader to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from dist_tiedsave.compat import loaders
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data import loader_state, shuffle
from dist_tiedsave.training.data.fitting import fitted
from dist_tiedsave.training.data.order import Order
from dist_tiedsave.training.data.place import OwnRecord, Place
from dist_tiedsave.training.data.track import Track, track_of


class Follower:
    """All followers of one loader share its `Track`.

    `activity` gives a number that changes with each optimizer step, and `gradients` a value that changes with each
    backward. With `only_steps_count`, a pass that no step falls into is never an epoch. `holds_gradients` is for a
    front end that knows when gradients wait for the next step.
    """

    def __init__(
        self,
        name: str,
        loader: Any,
        activity: Callable[[], int],
        *,
        only_steps_count: bool = False,
        gradients: Callable[[], Hashable] = lambda: None,
        sees_steps: Callable[[], bool] = lambda: True,
        holds_gradients: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name, self.only_steps_count = name, only_steps_count
        self.activity, self.gradients, self.sees_steps = activity, gradients, sees_steps
        self.holds_gradients = holds_gradients
        self._follow(loader)

    def _follow(self, loader: Any) -> None:
        self.track = track_of(loader) or Track(loader)
        self.track.owners.add(self)

    @property
    def loader(self) -> Any:
        return self.track.loader

    @property
    def has_begun(self) -> bool:
        return self.track.has_begun

    @property
    def is_following(self) -> bool:
        return self in self.track.owners

    def order(self) -> Order:
        return self.track.order()

    def batches_left(self, record: DataRecord) -> int | None:
        return loader_state.batches_left(self.loader, self.order(), record)

    def stop(self) -> None:
        self.track.release(self)

    def start_anew(self) -> None:
        """A second Checkpointer that finds no checkpoint must not take the loader away from where the first put it."""
        if len(self.track.owners) == 1 or not self.track.is_in_use:
            self.track.start_anew(self.name)

    def place(self) -> Place:
        place = self.track.place().with_record(name=self.name)
        record = place.record
        own = OwnRecord(
            epoch=record.epoch,
            offset=record.offset,
            samples=record.samples,
            is_at_end=record.is_at_end,
            length=record.length,
        )
        # A rank to which another dispatches knows only how many batches it got.
        return place if loaders.is_dispatcher(self.loader) else place.with_state(record=own)

    def go_to(self, place: Place) -> None:
        self.track.go_to(place.with_record(name=self.name))

    def arrive_at(
        self, place: Place, generators: dict[str, Any] | None = None, *, is_made_in_loop: bool = False
    ) -> None:
        """For a loader that was made after the resume. Its first pass begins with the global `generators`.

        If it is a new epoch's own, the run would have made it now in any case, and all generators stay as they are.
        """
        place = fitted(place, self.loader, self.order()).with_record(name=self.name)
        if place.is_inside_epoch:
            self.track.arrive_at(place, generators)
        elif self._is_made_for_one_epoch(place, is_made_in_loop=is_made_in_loop):
            self.track.arrive_for_one_epoch(place)
        elif shuffle.attributes_of(self.order().sampler).get("epoch"):  # the script has already told it the next epoch
            self.track.arrive_at(place.without("sampler_epoch"), generators)
        else:
            self.track.arrive_at(place, generators)

    def _is_made_for_one_epoch(self, place: Place, *, is_made_in_loop: bool) -> bool:
        """From the second epoch on, the checkpoint tells. Before that, the script's loop or a new seed of its own."""
        if place.state.get("is_replaced", False) or (is_made_in_loop and place.record.epoch <= 1):
            return True
        sampler = self.order().sampler
        generator, saved = shuffle.generator_of(sampler), place.state.get("sampler_generator")
        if generator is None or saved is None or loaders.draws_its_own_seed(self.loader, sampler):
            return False
        return not shuffle.has_seed_of(generator, saved)

    def pass_on_to(self, loader: Any) -> None:
        """The script has put another loader under this name. That one goes on where the next pass would have."""
        self._replace(loader, is_told=track_of(loader) is not None)  # by another owner

    def hand_over_to(self, successor: Follower) -> None:
        """The same, for a loader that was followed under another name until it was known to be the successor."""
        self._replace(successor.loader, is_told=False)

    def _replace(self, loader: Any, *, is_told: bool) -> None:
        start = self.track.start_of_next_pass().with_record(name=self.name)
        self.track.release(self)
        self._follow(loader)
        if is_told:
            return
        if start.is_inside_epoch:
            self.arrive_at(start)
        self.track.go_on_from(start)
