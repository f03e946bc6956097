"""The data loaders of one front end by name, including those that the script makes after a resume."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from dist_tiedsave.compat import loaders
from dist_tiedsave.core.patches import overriding
from dist_tiedsave.training.data.call_site import CallSite, call_site, comes_back_to
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.data.saved_places import ANY_NAME
from dist_tiedsave.training.data.steps import StepCounter
from dist_tiedsave.training.data.track import track_of
from dist_tiedsave.training.state import rng


class Followed:
    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self.by_name: dict[str, Follower] = {}
        # Saved places whose loaders have not arrived yet.
        self.waiting: dict[str, Place] = {}
        self._generators: dict[str, Any] | None = None
        self._resumed_at: CallSite = {}
        # Where the script has made each loader since, by its id.
        self._made_at: dict[int, CallSite] = {}

    def note_resume(self) -> None:
        """After a resume. Making a loader may draw from the generators, as the run did before its checkpoint."""
        self._generators = rng.all_states() if self.waiting else None
        self._resumed_at = call_site() if self.waiting else {}

    def follow(self, name: str, loader: Any, *, is_prepared_now: bool = False) -> Follower:
        """A new loader takes the place that waits under its name, or goes on from the one that it replaces."""
        follower = self.by_name.get(name)
        if follower is None:
            counter = self._counter
            follower = self.by_name[name] = Follower(
                name, loader, counter.activity, gradients=counter.gradients, sees_steps=counter.sees_steps
            )
            if place := self.waiting.pop(name, None) or self.waiting.pop(ANY_NAME, None):
                made_at = call_site() if is_prepared_now else self._made_at.get(id(loader), {})
                is_made_in_loop = comes_back_to(made_at, since=self._resumed_at)
                follower.arrive_at(place, self._generators, is_made_in_loop=is_made_in_loop)
                self._generators = None
        elif follower.loader is not loader:
            follower.pass_on_to(loader)
        return follower

    def note_due(self) -> None:
        for follower in self.by_name.values():
            follower.track.note_due()

    def forget(self, name: str) -> None:
        self.by_name.pop(name).stop()

    def start_anew(self) -> None:
        self.waiting.clear()
        for follower in self.by_name.values():
            follower.start_anew()

    def stop(self) -> None:
        for name in list(self.by_name):
            self.forget(name)


class FollowedInState(Followed):
    """Those in a Checkpointer's `state`.

    The script may put a loader there and iterate it before it calls us again. Nothing tells of a change to a dict, so
    the loaders' classes tell us when any loader begins a pass, and while a place waits, when one is made.
    """

    def __init__(self, counter: StepCounter, state: Mapping[str, Any]) -> None:
        super().__init__(counter)
        self._state = state
        _watchers.add(self)

    def note_resume(self) -> None:
        super().note_resume()
        for kind in loaders.loader_classes() if self.waiting else ():
            _watch(kind, "__init__", _noting_where)

    def note_made(self, loader: Any) -> None:
        if self.waiting:
            self._made_at[id(loader)] = call_site()

    def loaders(self) -> list[Follower]:
        present = {name: value for name, value in list(self._state.items()) if isinstance(value, DataLoader)}
        for name in self.by_name.keys() - present.keys():
            self.forget(name)
        for kind in (*loaders.loader_classes(), *(type(loader) for loader in present.values() if not track_of(loader))):
            _watch(kind, "__iter__", _following_first)
        return [self.follow(name, loader) for name, loader in present.items()]

    def take_over_iterators(self) -> None:
        """DeepSpeed's RepeatingLoader, for one, calls iter() as it is made, and that may be before we are."""
        for follower in self.loaders():
            if not loaders.is_prepared(follower.loader):
                for iterator in loaders.unused_iterators(follower.loader):
                    overriding(iterator, __next__=_FromFollowedLoader(follower.loader))

    def has(self, loader: Any) -> bool:
        return any(value is loader for value in list(self._state.values()))

    def stop(self) -> None:
        super().stop()
        _watchers.discard(self)
        while _wrapped and not _watchers:
            (kind, name), (stock, ours) = _wrapped.popitem()
            if getattr(kind, name) is ours:
                setattr(kind, name, stock)


class _FromFollowedLoader:
    """Stands in for `__next__` of an iterator that was made before we followed its loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def __call__(self, stock: Callable[[], Any]) -> Any:
        if self._batches is None:
            if (track := track_of(self._loader)) and not track.is_resumed:
                track.has_drawn_seed = True  # for the iterator that this one stands in for
            self._batches = iter(self._loader)
        return next(self._batches)


_watchers: weakref.WeakSet[FollowedInState] = weakref.WeakSet()
_Method = Callable[..., Any]
# Each class and method that we have wrapped, with its own and ours.
_wrapped: dict[tuple[type, str], tuple[_Method, _Method]] = {}


def _watch(loader_class: type, name: str, wrap: Callable[[_Method], _Method]) -> None:
    kind = next(cls for cls in loader_class.__mro__ if name in vars(cls))
    if (kind, name) not in _wrapped:
        stock = getattr(kind, name)
        ours = wrap(stock)
        _wrapped[kind, name] = stock, ours
        setattr(kind, name, ours)


def _noting_where(stock: _Method) -> _Method:
    @functools.wraps(stock)
    def ours(loader: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(loader, *args, **kwargs)
        for watcher in list(_watchers):
            watcher.note_made(loader)

    return ours


def _following_first(stock: _Method) -> _Method:
    @functools.wraps(stock)
    def ours(loader: Any) -> Any:
        # A subclass's own __iter__ may be what calls this one, and must not run twice.
        if type(loader).__iter__ is ours and (watchers := [watcher for watcher in _watchers if watcher.has(loader)]):
            for watcher in watchers:
                watcher.loaders()
            return iter(loader)
        return stock(loader)

    return ours
