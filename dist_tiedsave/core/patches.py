"""Changes to other people's objects that can be taken back."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# The value of an attribute that an instance does not have itself.
ABSENT = object()


@contextmanager
def patched(target: object, **values: Any) -> Iterator[None]:
    """Sets instance or module attributes for the length of one call."""
    before = {name: vars(target).get(name, ABSENT) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            put(vars(target), name, value)


def put(attributes: dict[str, Any], name: str, value: object) -> None:
    """Sets an attribute, or removes it if `value` is ABSENT."""
    if value is ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def overriding(target: object, **methods: Callable[..., Any]) -> Callable[[], None]:
    """Overrides methods of one object, and returns what undoes that. Each override is given the stock method first.

    It gives the object a subclass of its own, because Python looks for __iter__ and __len__ only on the class, and
    because a scheduler would take an attribute for part of its state. A copy or a pickle is of the stock class.
    """
    stock_class, reference = type(target), weakref.ref(target)
    active = dict(methods)

    def method_for(name: str) -> Callable[..., Any]:
        def method(self: object, *args: Any, **kwargs: Any) -> Any:
            stock = functools.partial(getattr(stock_class, name), self)
            if self is reference() and name in active:
                return active[name](stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return method

    def reduce(self: object, _: int) -> Any:
        _set_class(self, stock_class)
        try:
            return self.__reduce_ex__(1)  # later protocols insist on the class that the object has
        finally:
            _set_class(self, subclass)

    def undo() -> None:
        active.clear()
        if type(target := reference()) is subclass:
            _set_class(target, stock_class)

    members = {name: method_for(name) for name in methods}
    subclass = type(
        stock_class.__name__, (stock_class,), {**members, "__module__": stock_class.__module__, "__reduce_ex__": reduce}
    )
    _set_class(target, subclass)
    return undo


def _set_class(target: object, cls: type) -> None:
    """Accelerate's loaders hide the usual way behind a property."""
    vars(object)["__class__"].__set__(target, cls)
