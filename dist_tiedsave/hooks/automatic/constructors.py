"""Tells when an object of a class, or of any subclass, has been built to the end."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any


def after_each_construction(base: Any, call: Callable[[Any], None]) -> None:
    """A subclass goes on after the base's `__init__`, so it is the outermost one that has to be wrapped.

    Python looks for `__init__` only once `__new__` has returned. So only classes that are really built are changed,
    and only after any library has put its own patches on them.
    """
    wrappers: weakref.WeakKeyDictionary[type, object] = weakref.WeakKeyDictionary()

    @functools.wraps(base.__init__)  # for inspect.signature(base)
    def new(cls: Any, *_: object, **__: object) -> Any:
        if cls.__init__ is not wrappers.get(cls):
            wrappers[cls] = cls.__init__ = _then(cls, call)
        return super(base, cls).__new__(cls)

    base.__new__ = staticmethod(new)


def _then(cls: Any, call: Callable[[Any], None]) -> Callable[..., None]:
    own = vars(cls).get("__init__")

    @functools.wraps(cls.__init__)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        is_outermost = type(self) is cls  # a plugin may change the class meanwhile
        if own:
            own(self, *args, **kwargs)
        else:  # in a further subclass, the next one may be another class's
            super(cls, self).__init__(*args, **kwargs)
        if is_outermost:
            call(self)

    return init


def is_built_by(owners: tuple[type, ...], built: object) -> bool:
    """Whether a method of one of the `owners`, other than `built` itself, is running."""
    frame = inspect.currentframe()
    while frame is not None:
        # Reading a frame's variables keeps their values alive, so only methods' are read.
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if owner is not built and isinstance(owner, owners):
                return True
        frame = frame.f_back
    return False
