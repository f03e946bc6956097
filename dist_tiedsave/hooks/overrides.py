"""Lets a class's own save_pretrained run, and catches its call to the stock method."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dist_tiedsave.compat import peft, transformers
from dist_tiedsave.layouts import is_peft

Writer = Callable[..., None]

_lock = threading.Lock()
# For each stock class, the models whose override is running, innermost last, each with its writer.
_running: dict[type[Any], list[tuple[object, Writer]]] = {}


def stock_class(model: object) -> type[Any]:
    """The class whose save_pretrained we stand in for."""
    (found,) = peft.model_classes() if is_peft(model) else transformers.model_classes()
    return found


def stock_method(model: object) -> Callable[..., Any]:
    method: Callable[..., Any] = vars(stock_class(model))["save_pretrained"]
    stock: Callable[..., Any] = getattr(method, "_tiedsave_stock", method)
    return stock


def class_overrides(model: object) -> bool:
    return inspect.getattr_static(type(model), "save_pretrained") is not vars(stock_class(model))["save_pretrained"]


@contextmanager
def redirected(model: object, writer: Writer) -> Iterator[None]:
    """Sends the stock save_pretrained of this one model to `writer`.

    super() looks only at classes, so the stock class has to change for the length of the call. Its other instances
    still get the stock code.
    """
    cls, stock = stock_class(model), stock_method(model)
    running, entry = _running.setdefault(cls, []), (model, writer)

    @functools.wraps(stock)
    def dispatch(self: object, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            writers = [writer for other, writer in running if other is self]
        return writers[-1](*args, **kwargs) if writers else stock(self, *args, **kwargs)

    vars(dispatch)["_tiedsave_stock"] = stock
    with _lock:
        running.append(entry)
        cls.save_pretrained = dispatch
    try:
        yield
    finally:
        with _lock:
            running[:] = [other for other in running if other is not entry]
            if not running:
                cls.save_pretrained = stock
