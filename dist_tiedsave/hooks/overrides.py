"""Lets a class's own save_pretrained run, and catches its call to the stock method."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dist_tiedsave.compat import diffusers, peft, sentence_transformers, transformers
from dist_tiedsave.layouts import is_sentence_model

Writer = Callable[..., None]

_LIBRARIES = (peft, transformers, diffusers, sentence_transformers)

_lock = threading.Lock()
# For each stock class, the models whose override is running, innermost last, each with its writer.
_running: dict[type[Any], list[tuple[object, Writer]]] = {}


def method_name(model: object) -> str:
    """The method that we stand in for. sentence-transformers' save_pretrained only calls its `save`."""
    return "save" if is_sentence_model(model) else "save_pretrained"


def stock_class(model: object) -> type[Any]:
    """The class that has that method. For a model of two libraries, the one whose method it would use."""
    classes = [cls for library in _LIBRARIES for cls in library.model_classes()]
    return next(cls for cls in type(model).__mro__ if cls in classes)


def stock_method(model: object) -> Callable[..., Any]:
    method: Callable[..., Any] = vars(stock_class(model))[method_name(model)]
    stock: Callable[..., Any] = getattr(method, "_tiedsave_stock", method)
    return stock


def class_overrides(model: object) -> bool:
    name = method_name(model)
    return inspect.getattr_static(type(model), name) is not vars(stock_class(model))[name]


@contextmanager
def redirected(model: object, writer: Writer) -> Iterator[None]:
    """Sends the stock save_pretrained of this one model to `writer`.

    super() looks only at classes, so the stock class has to change for the length of the call. Its other instances
    still get the stock code.
    """
    cls, name, stock = stock_class(model), method_name(model), stock_method(model)
    running, entry = _running.setdefault(cls, []), (model, writer)

    @functools.wraps(stock)
    def dispatch(self: object, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            writers = [writer for other, writer in running if other is self]
        return writers[-1](*args, **kwargs) if writers else stock(self, *args, **kwargs)

    vars(dispatch)["_tiedsave_stock"] = stock
    with _lock:
        running.append(entry)
        setattr(cls, name, dispatch)
    try:
        yield
    finally:
        with _lock:
            running[:] = [other for other in running if other is not entry]
            if not running:
                setattr(cls, name, stock)
