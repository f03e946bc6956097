"""Changes to other people's objects that last for one call."""

from __future__ import annotations

from collections.abc import Iterator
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
            put(target, name, value)


def put(target: object, name: str, value: object) -> None:
    if value is ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
