"""Puts our save_pretrained on a registered model, and on its copies. For sentence-transformers it is `save`."""

from __future__ import annotations

import copy
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from dist_tiedsave.core.options import Options
from dist_tiedsave.core.patches import patched
from dist_tiedsave.hooks.handle import ATTRIBUTE, Handle
from dist_tiedsave.hooks.overrides import (
    StandIn,
    class_overrides,
    method_name,
    redirected,
    users_method,
)
from dist_tiedsave.hooks.pickling import REDUCE, OnlyForCopies, can_have_own_reduce, has_attributes
from dist_tiedsave.hooks.pretrained_call import call_with_real_folder, write
from dist_tiedsave.layouts import has_own_format


def take_over_save_pretrained(handle: Handle, model: nn.Module, options: Options) -> None:
    """Covers the models inside `model` too, such as the base that merge_and_unload() returns."""
    for module in model.modules():
        if has_own_format(module) and not _is_taken(module, options):
            ours = SaveMethod(module, options, vars(module).get(method_name(module)))
            vars(module)[ours.__name__] = ours
            handle.on_remove(functools.partial(_give_back, weakref.ref(ours)))


@contextmanager
def stock_save_pretrained(model: nn.Module) -> Iterator[None]:
    """Gives the models inside `model` their own methods back, for the length of one call."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(ours := vars(module).get(method_name(module)), SaveMethod):
                stack.enter_context(patched(module, **{ours.__name__: ours.__wrapped__}))
        yield


def _is_taken(module: nn.Module, options: Options) -> bool:
    current = vars(module).get(method_name(module))
    return isinstance(current, SaveMethod) and current.model is module and current.options is options


def _give_back(reference: weakref.ref[SaveMethod]) -> None:
    ours = reference()
    if ours is None:
        return
    attributes, name, replaced = vars(ours.model), ours.__name__, ours.replaced
    if attributes.get(name) is not ours:
        return
    _leave(attributes, name)
    if replaced is not None:
        attributes[name] = replaced
    if isinstance(replaced, SaveMethod):
        replaced.follow_copies()


def _leave(attributes: dict[str, Any], name: str) -> None:
    attributes.pop(name, None)
    if isinstance(getattr(attributes.get(REDUCE), "__self__", None), SaveMethod):
        del attributes[REDUCE]


def _register_copy(options: Options, model: nn.Module) -> None:
    vars(model)[method_name(model)] = SaveMethod(model, options)


class SaveMethod(StandIn):
    """Our save_pretrained on one model. A copy of the model gets one of its own, and a pickle gets none.

    It lives in the model's attributes, so a reference to the model would be a cycle, and `del model` would free no
    memory. A weak one is not enough either: in `deepcopy(model).save_pretrained(path)` the copy is dropped before the
    call. So it holds the model's attributes, and leaves them when the model goes, which ends that cycle.
    """

    def __init__(self, model: nn.Module, options: Options, replaced: Callable[..., Any] | None = None) -> None:
        attributes, name = vars(model), method_name(model)
        self.__name__ = name
        self.options, self.replaced = options, replaced
        self._class, self._attributes = type(model), attributes
        self._model = weakref.ref(model, lambda _: _leave(attributes, name))
        self.follow_copies()

    def follow_copies(self) -> None:
        """copy.copy shares attributes, this one too, unless the model tells it otherwise through `reduce_model`."""
        if can_have_own_reduce(self.model):
            self._attributes[REDUCE] = self.reduce_model

    def reduce_model(self, protocol: int) -> Any:
        """Describes the model as its class does, except that a copy gets a SaveMethod of its own."""
        model = self.model
        reduced: Any = type(model).__reduce_ex__(model, protocol)
        if not has_attributes(reduced):
            return reduced
        create, args, state, *rest = reduced
        # With the original's handle, registering the copy would end the original's registration.
        state = {name: value for name, value in state.items() if name not in (REDUCE, ATTRIBUTE)}
        # A method that the user has put on the instance is bound to the original, as it is in a stock copy.
        if state.get(self.__name__) is not self or users_method(self.replaced):
            return create, args, state, *rest
        del state[self.__name__]
        return OnlyForCopies(create, functools.partial(_register_copy, self.options)), args, state, *rest

    @property
    def model(self) -> nn.Module:
        model = self._model()
        if model is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
        return model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For inspect.signature, by which scripts find out which arguments this release of transformers takes."""
        model: Any = self.model
        return users_method(self.replaced) or types.MethodType(getattr(type(model), self.__name__), model)

    def __deepcopy__(self, memo: dict[int, Any]) -> SaveMethod:
        return SaveMethod(copy.deepcopy(self.model, memo), self.options, copy.deepcopy(self.replaced, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Where `reduce_model` has not left this object out, the pickle gets the method that it replaced."""
        if method := users_method(self.replaced):
            return operator.getitem, ([method], 0)
        return getattr, (self.model, self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model
        writer = functools.partial(write, model, self.options)
        override = users_method(self.replaced)
        if override is None and class_overrides(model):
            override = functools.partial(getattr(type(model), self.__name__), model)
        if override is None:
            return writer(*args, **kwargs)
        with redirected(model, writer):
            return call_with_real_folder(override, self.options, args, kwargs)
