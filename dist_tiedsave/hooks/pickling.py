"""Keeps our patches out of pickles, so that a pickle opens as the stock object, even where we are not installed.

`pickle` and `copy` look for `__reduce_ex__` on the instance, so each patched object gets one of its own.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from dist_tiedsave.core.patches import ABSENT, put

REDUCE = "__reduce_ex__"


def can_have_own_reduce(target: object) -> bool:
    """A class's own `__copy__` would give the original's `__reduce_ex__` to the copy."""
    return not hasattr(type(target), "__copy__")


def patch(target: object, name: str, value: object) -> Callable[[], None]:
    """Sets an attribute that pickles and copies leave out. Returns an undo that keeps neither object alive."""
    attributes = vars(target)
    added = _Patch(name, weakref.ref(value), attributes.get(name, ABSENT))
    if can_have_own_reduce(target):
        if not isinstance(attributes.get(REDUCE), _ReduceAsStock):
            attributes[REDUCE] = _ReduceAsStock(target)
        attributes[REDUCE].patches.append(added)
    attributes[name] = value
    return functools.partial(_undo, weakref.ref(target), added)


@dataclass(frozen=True, eq=False)
class _Patch:
    name: str
    value: weakref.ref[Any]
    before: object

    def take_out_of(self, attributes: dict[str, Any]) -> None:
        """Does nothing if other code has replaced the attribute since."""
        value = self.value()
        if value is not None and attributes.get(self.name) is value:
            put(attributes, self.name, self.before)


def _undo(reference: weakref.ref[Any], added: _Patch) -> None:
    target = reference()
    if target is None:
        return
    attributes = vars(target)
    added.take_out_of(attributes)
    reduce = attributes.get(REDUCE)
    if isinstance(reduce, _ReduceAsStock) and added in reduce.patches:
        reduce.patches.remove(added)
        if not reduce.patches:
            put(attributes, REDUCE, reduce.before)


class _ReduceAsStock:
    """Describes a patched object as it would be after `Handle.remove()`."""

    def __init__(self, target: object) -> None:
        self.patches: list[_Patch] = []
        self.before = vars(target).get(REDUCE, ABSENT)
        self._target = weakref.ref(target)
        self._class = type(target)

    def __call__(self, protocol: int) -> Any:
        reduced = self._reduce_with_stock_class(protocol)
        if not has_attributes(reduced):
            return reduced
        create, args, state, *rest = reduced
        state = dict(state)
        for added in reversed(self.patches):
            added.take_out_of(state)
        put(state, REDUCE, self.before)
        return create, args, state, *rest

    def _reduce_with_stock_class(self, protocol: int) -> Any:
        """We give a Trainer a subclass. If a module's class has changed, then other code has changed it."""
        target: Any = self._target()
        cls: Any = type(target)
        if cls is self._class or isinstance(target, nn.Module):
            return cls.__reduce_ex__(target, protocol)
        create, args, *rest = cls.__reduce_ex__(target, 1)  # later protocols insist on the class that the object has
        return create, tuple(self._class if arg is cls else arg for arg in args), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        """A class's own `__deepcopy__` may copy all attributes. The copy then gets its class's method."""
        return getattr, (self._target(), REDUCE)


def has_attributes(reduced: Any) -> bool:
    """Whether a result of `__reduce_ex__` has the object's attributes as its third item, as it usually does."""
    return isinstance(reduced, tuple) and len(reduced) >= 3 and isinstance(reduced[2], dict)


class OnlyForCopies:
    """Stands in for the function `create` of a `__reduce_ex__` result, and passes the new object to `finish`.

    `copy` calls this object. `pickle` writes it, and what it writes is `create` alone.
    """

    def __init__(self, create: Callable[..., Any], finish: Callable[[Any], None]) -> None:
        self._create, self._finish = create, finish
        # pickle knows the usual `create` by its name, and then writes the very bytes that it would without us.
        self.__name__ = getattr(create, "__name__", "")

    def __call__(self, *args: Any) -> Any:
        created = self._create(*args)
        self._finish(created)
        return created

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._create,)
