"""Tells a model's stock save_pretrained from a user's override, and catches the override's call to the stock one."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dist_tiedsave.compat import diffusers, peft, sentence_transformers, transformers
from dist_tiedsave.core.options import ANY_SIZE, parse_size
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.layouts import has_own_format, is_sentence_model

Writer = Callable[..., None]

_LIBRARIES = (peft, transformers, diffusers, sentence_transformers)

_lock = threading.Lock()
# For each stock class, the models whose override is running, innermost last, each with its writer.
_running: dict[type[Any], list[tuple[object, Writer]]] = {}


class StandIn:
    """A method that we have put on an instance."""

    # What the instance had under that name before, if anything.
    replaced: Callable[..., Any] | None


def users_method(method: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """What the user or another library had put on the instance, beneath any of ours."""
    while isinstance(method, StandIn):
        method = method.replaced
    return method


def method_name(model: object) -> str:
    """The method that we stand in for. sentence-transformers' save_pretrained only calls its `save`."""
    return "save" if is_sentence_model(model) else "save_pretrained"


def _stock_class(model: object) -> type[Any]:
    """The class that has that method. For a model of two libraries, the one whose method it would use."""
    classes = [cls for library in _LIBRARIES for cls in library.model_classes()]
    return next(cls for cls in type(model).__mro__ if cls in classes)


def stock_method(model: object) -> Callable[..., Any]:
    method: Callable[..., Any] = vars(_stock_class(model))[method_name(model)]
    stock: Callable[..., Any] = getattr(method, "_tiedsave_stock", method)
    return stock


def stock_file_size(model: object) -> int:
    """The bytes of the largest model that the stock method writes as one file."""
    parameter = inspect.signature(stock_method(model)).parameters.get("max_shard_size")
    return parse_size(parameter.default) if parameter else ANY_SIZE


def overrides_save_pretrained(model: nn.Module) -> bool:
    """Whether a library's model, wrapped or bare, has a save_pretrained of its own."""
    model = unwrap(model)
    if not has_own_format(model):
        return False
    return class_overrides(model) or users_method(vars(model).get(method_name(model))) is not None


def class_overrides(model: object) -> bool:
    name = method_name(model)
    return inspect.getattr_static(type(model), name) is not vars(_stock_class(model))[name]


@contextmanager
def redirected(model: object, writer: Writer) -> Iterator[None]:
    """Sends the stock save_pretrained of this one model to `writer`.

    super() looks only at classes, so the stock class has to change for the length of the call. Its other instances
    still get the stock code.
    """
    cls, name, stock = _stock_class(model), method_name(model), stock_method(model)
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
