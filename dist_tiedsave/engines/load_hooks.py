"""Finds and runs the code that a module has for loading: its load hooks and its `_load_from_state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import fsdp1
from dist_tiedsave.compat.modules import (
    Wrapper,
    children_of,
    hook_function,
    incompatible_keys,
    load_overrides,
    load_own_tensors,
    load_post_hooks,
    load_pre_hooks,
    parameters_of,
    state_version,
    with_plain_loading,
    without_load_hooks,
)
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.modules import known_wrappers, unwrap

# FSDP's hooks gather and reshard for torch's own load. Ours writes the shards, so they are never run.
_FSDP_HOOKS = "torch.distributed."
# The code of these libraries takes in files of older releases, and does nothing to a file that already fits.
_MIGRATIONS = ("torch.nn.", "transformers.", "peft.", "deepspeed.", "bitsandbytes.")


@dataclass
class Keys:
    """The lists that torch passes to every module's load code, which may edit them."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def has_unmatched(self) -> bool:
        return bool(self.missing or self.unexpected)


@dataclass(frozen=True)
class Site:
    """A live module, with the wrapper that it may have, under the name that it has without wrappers."""

    name: str
    wrapped: nn.Module
    wrappers: list[Wrapper] = field(default_factory=known_wrappers, compare=False, repr=False)

    @functools.cached_property
    def module(self) -> nn.Module:
        return unwrap(self.wrapped, self.wrappers)

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""

    @property
    def title(self) -> str:
        return f"{self.name or 'the model'} ({type(self.module).__name__})"

    def children(self) -> list[Site]:
        children = children_of(self.module).items()
        return [Site(self.prefix + name, child, self.wrappers) for name, child in children if child is not None]

    def walk(self) -> Iterator[Site]:
        """Children before their parent, which is the order of torch's post-hooks."""
        for child in self.children():
            yield from child.walk()
        yield self

    def adapts(self, fits: Callable[[str], bool]) -> bool:
        """Whether it has code that must see the stored values. `fits` says if those under a prefix fit as they are."""
        code = [*self._wrappers_pre_hooks(), *load_pre_hooks(self.module), *load_overrides(self.module)]
        origins = [origin for origin in map(_defined_in, code) if not origin.startswith(_FSDP_HOOKS)]
        if not origins:
            return False
        return not all(origin.startswith(_MIGRATIONS) for origin in origins) or not fits(self.prefix)

    def has_own_load_state_dict(self) -> bool:
        """torch calls that method on the root alone."""
        return not _defined_in(self.module.load_state_dict).startswith((_FSDP_HOOKS, *_MIGRATIONS))

    def post_hooks(self) -> list[tuple[nn.Module, Any]]:
        """Each hook, with the module that it was registered on."""
        holders = dict.fromkeys([self.module, self.wrapped])
        hooks = [(holder, hook) for holder in holders for hook in load_post_hooks(holder)]
        return [(holder, hook) for holder, hook in hooks if not _defined_in(hook).startswith(_FSDP_HOOKS)]

    def load(self, entries: dict[str, torch.Tensor], keys: Keys, *, current_version: bool) -> None:
        """As `load_state_dict` does for this module and those below it, short of the post-hooks."""
        metadata = {"version": state_version(self.module)} if current_version else {}
        arguments = (entries, self.prefix, metadata, True, keys.missing, keys.unexpected, keys.errors)
        for hook in self._wrappers_pre_hooks():
            hook(*arguments)
        load_own_tensors(self.module, *arguments)
        # FSDP1 registers its flat buffer as a parameter, and torch takes that for one which the files lack.
        for name, param in parameters_of(self.module).items():
            if fsdp1.is_flat(param) and self.prefix + name in keys.missing:
                keys.missing.remove(self.prefix + name)
        for child in self.children():
            own = {name: value for name, value in entries.items() if name.startswith(child.prefix)}
            child.load(own, keys, current_version=current_version)

    def run_post_hooks(self, keys: Keys) -> None:
        for holder, hook in self.post_hooks():
            hook(holder, incompatible_keys(keys.missing, keys.unexpected))

    def _wrappers_pre_hooks(self) -> list[Any]:
        if self.wrapped is self.module:
            return []
        hooks = load_pre_hooks(self.wrapped)
        return [hook for hook in hooks if not _defined_in(hook).startswith(_FSDP_HOOKS)]


def outermost(site: Site, names: Collection[str]) -> list[Site]:
    """The named modules that are not inside another of them, in torch's order."""
    if site.name in names:
        return [site]
    return [found for child in site.children() for found in outermost(child, names)]


@contextmanager
def only_copying(root: Site, adapting: Collection[Site]) -> Iterator[None]:
    """Inside, `load_state_dict` runs none of the load code that has run already, and FSDP1 gathers nothing."""
    own_code = {id(inner.module) for site in adapting for inner in site.walk()}
    with ExitStack() as stack:
        for module in list(nn.Module.modules(root.module)):
            stack.enter_context(patched(module, **without_load_hooks(module, _is_torchs_own)))
            children = children_of(module)
            if units := {name: c for name, c in children.items() if isinstance(c, fsdp1.wrapper_classes())}:
                stack.callback(children.update, units)
                children.update({name: fsdp1.wrapper().inside(unit) for name, unit in units.items()})
            if id(module) in own_code or any(map(fsdp1.is_flat, parameters_of(module).values())):
                stack.enter_context(patched(module, **with_plain_loading(module)))
        yield


def _is_torchs_own(hook: Any) -> bool:
    return _defined_in(hook).startswith(_FSDP_HOOKS)


def after_post_hooks(sites: Collection[Site], copies: Mapping[str, nn.Module], keys: Keys) -> Keys:
    """What the post-hooks would leave of `keys`, learnt from `copies` of their modules that hold no values."""
    left = Keys(list(keys.missing), list(keys.unexpected))
    for site in sites:
        copy = copies.get(site.name)
        if copy is None:
            continue
        for holder, hook in site.post_hooks():
            is_bound = isinstance(hook, MethodType) and hook.__self__ is holder
            on_copy = MethodType(hook.__func__, copy) if is_bound else hook
            lists = incompatible_keys(left.missing, left.unexpected)
            try:
                on_copy(copy, lists)
            except Exception:  # a hook that needs values cannot answer here, so the lists stay as they are
                continue
    return left


def _defined_in(code: Any) -> str:
    """The Python module that defines a function or a hook."""
    return getattr(hook_function(code), "__module__", None) or ""
