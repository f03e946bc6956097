"""Reads a checkpoint's small pickles, and names the file where that fails."""

from __future__ import annotations

import collections
import errno
import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import harmless_globals
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.format.malformed import decoding
from dist_tiedsave.storage import disk

# A pickle can hold one list many times over. This is how many values such repeats may add.
_MOST_REPEATED = 10**7


def read_with(unpickle: Callable[[Path], Any], path: Path) -> Any:
    """`unpickle` is the front end's way to load such a file, and takes a real path."""
    with decoding(path):
        try:
            value = unpickle(disk.real_path(path))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise ValueError("it is cut short") from error  # torch has tried to seek to before its start
        except pickle.UnpicklingError as error:
            if not (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise ValueError("torch.load does not read it with weights_only=True") from error
            raise UnsupportedError(
                f"{path} is a pickle that would run {found[1]}, so it is not read",
                remedy="If you trust that, pass it to torch.serialization.add_safe_globals before you resume.",
            ) from error
        _refuse_endless_repeats(value)
    return value


def load_safely(path: Path, classes: Iterable[type] = ()) -> Any:
    """With weights_only=True. It also reads numpy's and Python's plain data, and instances of `classes`."""
    containers = _Containers()
    allowed = harmless_globals() | {
        "collections.deque": containers.deque,
        "collections.defaultdict": containers.defaultdict,
    }
    allowed |= {f"{kind.__module__}.{kind.__qualname__}": kind for kind in classes}

    def unpickle(real_path: Path) -> Any:
        already = torch.serialization.get_safe_globals()  # the end of the block would take these off the list too
        added: list[Any] = [(value, name) for name, value in allowed.items() if (value, name) not in already]
        with torch.serialization.safe_globals(added):
            return containers.put_into(torch.load(real_path, map_location="cpu", weights_only=True))

    return read_with(unpickle, path)


class _Containers:
    """With weights_only=True, torch fills no deque and no defaultdict. It is given a list and a dict in their place."""

    def __init__(self) -> None:
        # By the id of each stand-in: the stand-in, and what makes the real container of it.
        self._stand_ins: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        self._finished: dict[int, tuple[Any, Any]] = {}

    def deque(self, items: Iterable[Any] = (), maxlen: int | None = None) -> Any:
        return self._stand_in(list(items), lambda filled: collections.deque(filled, maxlen))

    def defaultdict(self, factory: Any = None) -> Any:
        return self._stand_in({}, lambda filled: collections.defaultdict(factory, filled))

    def _stand_in(self, empty: Any, finish: Callable[[Any], Any]) -> Any:
        self._stand_ins[id(empty)] = empty, finish
        return empty

    def put_into(self, loaded: Any) -> Any:
        if not self._stand_ins:
            return loaded
        result = self._finish(loaded)
        if self._stand_ins.keys() - self._finished.keys():
            raise ValueError("it has a deque or a defaultdict in a place where none can be read")
        return result

    def _finish(self, value: Any) -> Any:
        if id(value) in self._finished:
            return self._finished[id(value)][1]
        result = value
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._finish(item)
        elif type(value) in (list, tuple):
            result = type(value)(map(self._finish, value))
        elif hasattr(value, "__dict__") and not callable(value):
            self._finish(vars(value))
        if id(value) in self._stand_ins:
            result = self._stand_ins[id(value)][1](result)
        self._finished[id(value)] = value, result
        return result


def _refuse_endless_repeats(loaded: Any) -> None:
    """A resume walks through nested dicts, lists and tuples. One that holds itself raises RecursionError here."""
    sizes: dict[int, int] = {}
    distinct = 0

    def size_of(value: Any) -> int:
        nonlocal distinct
        if not isinstance(value, dict | list | tuple):
            return 1
        if id(value) not in sizes:
            distinct += len(value)
            sizes[id(value)] = 1 + sum(map(size_of, value.values() if isinstance(value, dict) else value))
        return sizes[id(value)]

    if size_of(loaded) - distinct > _MOST_REPEATED:
        raise ValueError(f"it repeats its own lists or dicts, to more than {_MOST_REPEATED} values")
