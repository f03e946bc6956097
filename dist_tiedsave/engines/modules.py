"""Copies of a module tree that share its tensors but not its wrappers."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from dist_tiedsave.compat import deepspeed, fsdp1, lightning
from dist_tiedsave.compat.dtensor import fsdp2_classes
from dist_tiedsave.compat.modules import (
    BUFFERS,
    CHILDREN,
    COMPILED_CALL,
    FORWARD_HOOKS,
    PARAMETERS,
    STATE_DICT_HOOKS,
    STATE_DICT_PRE_HOOKS,
    Wrapper,
    buffers_of,
    children_of,
    parameters_of,
    state_dict_hooks,
    state_dict_pre_hooks,
    torch_wrappers,
)

# Gets a module, its name prefix and its copy, whose parameters and buffers it may replace.
Visit = Callable[[nn.Module, str, nn.Module], None]

_IS_COPY = "_tiedsave_is_copy"
# Set on an instance, these are bound to the live module.
_BOUND = ("state_dict", "save_pretrained", "__reduce_ex__", "forward", COMPILED_CALL)
_TREE = frozenset({CHILDREN, PARAMETERS, BUFFERS})
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set})
_SILENCED = (STATE_DICT_PRE_HOOKS, *FORWARD_HOOKS)


def known_wrappers() -> list[Wrapper]:
    """The modules that engines put around the user's."""
    return [deepspeed.wrapper(), fsdp1.wrapper(), *torch_wrappers(), *lightning.wrappers()]


def unwrap(module: nn.Module, wrappers: list[Wrapper] | None = None) -> nn.Module:
    wrappers = wrappers or known_wrappers()
    for wrapper in wrappers:
        if isinstance(module, wrapper.classes):
            return unwrap(wrapper.inside(module), wrappers)
    return module


def bare_copy(model: nn.Module, visit: Visit) -> nn.Module:
    """Copies the module tree without its wrappers.

    The copy's state_dict() has clean names, honours the model's own hooks, and starts no collective.

    The copy is inert. It has no finalizers, and its dicts, lists and sets are its own, so that neither using it nor
    dropping it reaches the live model. A copy of a copy runs no state-dict hooks: they have had their turn.
    """
    copier = _Copier(visit)
    root = copier.copy(model, "")
    copier.unshare()
    return root


class _Copier:
    def __init__(self, visit: Visit) -> None:
        self._visit, self._wrappers = visit, known_wrappers()
        self._classes: dict[type[nn.Module], type[nn.Module]] = {}
        self._pairs: list[tuple[nn.Module, nn.Module]] = []

    def copy(self, module: nn.Module, prefix: str) -> nn.Module:
        module = unwrap(module, self._wrappers)
        is_copy = _IS_COPY in vars(module)
        if not is_copy:
            # These hooks can swap parameters, as FSDP2's do to reshard, so they run before the copy is made.
            _run_pre_hooks(module, prefix)
        cls = type(module)
        if cls not in self._classes:
            self._classes[cls] = _without_finalizer(_original_class(cls))
        bare = object.__new__(self._classes[cls])
        attributes = vars(bare)
        attributes.update(vars(module))
        for name in _BOUND:
            attributes.pop(name, None)
        for name in _SILENCED:
            attributes[name] = OrderedDict()
        attributes[PARAMETERS] = dict(parameters_of(module).items())
        attributes[BUFFERS] = dict(buffers_of(module).items())
        attributes[_IS_COPY] = True
        if is_copy:
            attributes[STATE_DICT_HOOKS] = OrderedDict()
        elif has_own_pre_hooks(module):
            hooks = _LiveHooks(module)
            attributes.update({STATE_DICT_PRE_HOOKS: {0: hooks.before}, STATE_DICT_HOOKS: {0: hooks.after}})
        self._pairs.append((module, bare))
        self._visit(module, prefix, bare)
        children = children_of(module).items()
        attributes[CHILDREN] = {n: None if m is None else self.copy(m, f"{prefix}{n}.") for n, m in children}
        return bare

    def unshare(self) -> None:
        """Comes last, because an attribute can refer to any module of the tree."""
        copies: dict[int, Any] = {id(module): bare for module, bare in self._pairs}
        # A container's id stands for it only while it lives, so none is replaced until all are copied.
        replacements = [_own_attributes(bare, copies) for _, bare in self._pairs]
        for (_, bare), attributes in zip(self._pairs, replacements, strict=True):
            vars(bare).update(attributes)


def has_own_pre_hooks(module: nn.Module) -> bool:
    """Whether state_dict() first runs code of the user's, as opposed to FSDP's."""
    for hook in state_dict_pre_hooks(module):
        if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed."):
            return True
    return False


def _run_pre_hooks(module: nn.Module, prefix: str) -> None:
    for hook in state_dict_pre_hooks(module):
        hook(module, prefix, True)


class _LiveHooks:
    """Runs a copy's state-dict hooks on the live module, and in pairs.

    A post-hook may undo what a pre-hook did, such as swapping in averaged weights. Run on the copy, or twice, it
    would leave the live module changed.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._pre_hooks_have_run = True

    def before(self, _: nn.Module, prefix: str, __: bool) -> None:
        if not self._pre_hooks_have_run:
            _run_pre_hooks(self._module, prefix)

    def after(self, _: nn.Module, values: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
        self._pre_hooks_have_run = False
        for hook in state_dict_hooks(self._module):
            result = hook(self._module, values, prefix, metadata)
            values = values if result is None else result
        return values


def _original_class(cls: type[nn.Module]) -> type[nn.Module]:
    """fully_shard swaps a module's class for a subclass named FSDP<Class>."""
    marker = fsdp2_classes()
    return next(base for base in cls.__mro__ if issubclass(base, nn.Module) and not issubclass(base, marker))


def _without_finalizer(cls: type[nn.Module]) -> type[nn.Module]:
    """A finalizer releases what the live module still uses: PEFT's OSF layers remove their gradient hooks."""
    if not hasattr(cls, "__del__"):
        return cls
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "__del__": lambda self: None})


def _own_attributes(bare: nn.Module, copies: dict[int, Any]) -> dict[str, Any]:
    """The attributes that must not be shared with the live module. Most are empty tables of hooks."""
    own = {}
    for name, value in vars(bare).items():
        if type(value) not in _CONTAINERS:
            if id(value) in copies:
                own[name] = copies[id(value)]
        elif name not in _TREE:
            own[name] = _unshared(value, copies) if value else copies.setdefault(id(value), value.copy())
    return own


def _unshared(value: Any, copies: dict[int, Any]) -> Any:
    """`value` with containers of its own, and with the copies in place of the modules that it refers to."""
    if id(value) in copies:
        return copies[id(value)]
    kind = type(value)
    if kind not in _CONTAINERS:
        return value
    own = copies[id(value)] = value.copy()
    if kind is list:
        own[:] = [_unshared(item, copies) for item in value]
    elif kind is not set:
        for key, item in value.items():
            own[key] = _unshared(item, copies)
    return own
