"""The front ends that follow one data loader, and what they see of the training."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from dist_tiedsave.training.data.threads import living_keys


class Owner(Protocol):
    """A front end that has the loader, and tells what it sees of the training."""

    activity: Callable[[], int]
    gradients: Callable[[], Hashable]
    sees_steps: Callable[[], bool]
    holds_gradients: Callable[[], bool]
    only_steps_count: bool


class Owners:
    """It keeps none of them alive. A thread of the script may ask while the main one adds or removes an owner."""

    def __init__(self) -> None:
        # Each owner's activity when we last looked.
        self._seen: weakref.WeakKeyDictionary[Owner, int] = weakref.WeakKeyDictionary()
        self._changes = 0

    def __iter__(self) -> Iterator[Owner]:
        return iter(living_keys(self._seen))

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, owner: Owner) -> None:
        self._seen[owner] = owner.activity()

    def discard(self, owner: Owner) -> None:
        self._seen.pop(owner, None)

    def changes(self) -> int:
        """A number that rises after an optimizer step, and not when an owner comes or goes."""
        for owner in self:
            now = owner.activity()
            if self._seen.get(owner, now) != now:
                self._seen[owner] = now
                self._changes += 1
        return self._changes

    def activity(self) -> int:
        """A count that rises by the same with each optimizer step."""
        return sum(owner.activity() for owner in self)

    def gradients(self) -> Hashable:
        return next(filter(None, (owner.gradients() for owner in self)), None)
