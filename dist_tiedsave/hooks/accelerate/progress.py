"""Keeps track of an Accelerator's optimizer steps, and of its place in the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.training.data.follower import Follower, follower_of
from dist_tiedsave.training.data.steps import StepCounter
from dist_tiedsave.training.save.live_values import note_start_of_training


@dataclass
class Progress:
    accelerator: Any
    counter: StepCounter = field(default_factory=StepCounter)
    # After load_state the script finds its own place in the data, and what we count is not from the run's start.
    knows_place: bool = True

    def watch(self) -> None:
        """Call it whenever something has been prepared."""
        self.counter.watch(held(self.accelerator, "models"), held(self.accelerator, "optimizers"))
        self.loaders()
        note_start_of_training(held(self.accelerator, "models"), once=True)

    def loaders(self) -> list[Follower]:
        """Follows each prepared loader, under its number as a name."""
        followers = []
        for index, loader in enumerate(held(self.accelerator, "loaders")):
            if isinstance(loader, DataLoader):
                followers.append(follower_of(loader) or Follower(str(index), loader, self.counter.activity))
        return followers

    def is_accumulating(self) -> bool:
        return self.counter.is_accumulating(self.loaders()) or not self.accelerator.sync_gradients

    def stop(self) -> None:
        self.counter.stop()
        for follower in self.loaders():
            follower.stop()


@dataclass
class ThenWatch:
    """Runs one of the Accelerator's prepare methods, and then watches what it has prepared."""

    stock: Callable[..., Any]
    progress: Progress

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.stock(*args, **kwargs)
        self.progress.watch()
        return result
