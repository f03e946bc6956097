"""Keeps track of an Accelerator's optimizer steps, and of its place in the data."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.training.data.followed import Followed
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.steps import StepCounter
from dist_tiedsave.training.save.live_values import note_start_of_training


class Progress:
    """Each loader is named by its number among the prepared ones.

    A script may prepare a new loader for each epoch. Once such a one is trained on, it takes over the name and the
    counts of the loader that was trained on for one pass before it.
    """

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.counter = accelerator, StepCounter()
        self.followed = Followed(self.counter)
        # After load_state the script finds its own place in the data, and what we count is not from the run's start.
        self.knows_place = True
        # The loaders that we have met, and for a new one's name the name that it would take over.
        self._met: list[Any] = []
        self._predecessors: dict[str, str] = {}

    def watch(self) -> None:
        """Call it whenever something has been prepared."""
        self.counter.watch(held(self.accelerator, "models"), held(self.accelerator, "optimizers"))
        self.loaders()
        note_start_of_training(held(self.accelerator, "models"), once=True)

    def loaders(self) -> list[Follower]:
        prepared, by_name = held(self.accelerator, "loaders"), self.followed.by_name
        if len(prepared) < len(self._met) or any(a is not b() for a, b in zip(prepared, self._met, strict=False)):
            self.followed.stop()  # free_memory() has dropped them
            self._met, self._predecessors = [], {}
        self._settle_successions()
        for number in range(len(self._met), len(prepared)):
            self._met.append(weakref.ref(prepared[number]))
            if isinstance(prepared[number], DataLoader):
                if spent := [name for name, follower in by_name.items() if follower.track.is_spent]:
                    self._predecessors[str(number)] = spent[0]
                self.followed.follow(str(number), prepared[number], is_prepared_now=True)
        return list(by_name.values())

    def _settle_successions(self) -> None:
        by_name = self.followed.by_name
        for name, earlier_name in list(self._predecessors.items()):
            earlier = by_name.get(earlier_name)
            if earlier is None or not earlier.track.is_spent:
                del self._predecessors[name]
            elif _is_next_epoch(by_name[name], earlier):
                del self._predecessors[name]
                earlier.hand_over_to(by_name[name])
                self.followed.forget(name)

    def credit_unseen_steps(self) -> None:
        """Accelerate says that no accumulation is under way, so the batches of whole steps have been trained on."""
        if self.accelerator.sync_gradients:
            for follower in self.loaders():
                follower.track.credit_steps(None)

    def is_accumulating(self) -> bool:
        return self.counter.is_accumulating(self.loaders()) or not self.accelerator.sync_gradients

    def stop(self) -> None:
        self.counter.stop()
        self.followed.stop()
        self._met, self._predecessors = [], {}


def _is_next_epoch(new: Follower, earlier: Follower) -> bool:
    """A script may save when it holds the first batch. Only its length then tells it from an evaluation."""
    is_as_long = length_of(new.loader) == length_of(earlier.loader)
    return new.track.is_trained_on or (new.track.is_handing_out and is_as_long)


@dataclass
class ThenWatch:
    """One of the Accelerator's prepare methods."""

    stock: Callable[..., Any]
    progress: Progress

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.stock(*args, **kwargs)
        self.progress.watch()
        return result
