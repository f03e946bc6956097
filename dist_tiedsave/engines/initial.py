"""Asks a model's own code what a tensor starts as. That code runs on a copy, and never sees a live tensor."""

from __future__ import annotations

import functools
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dist_tiedsave.compat import initializers, peft
from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.compat.modules import buffers_of, parameters_of
from dist_tiedsave.compat.transformers import model_classes
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import DescribedModel

# A bool that holds this byte has not been written.
_UNSET_BOOL = 2


class InitialValues:
    """Whole tensors on the CPU, for one module at a time. They depend only on `seed`, so all ranks get the same.

    The module and then each module above it runs its `reset_parameters()` and transformers' `_init_weights`, since a
    parent may set its children's tensors. For a buffer that they leave unset, as they do in transformers 4 and in much
    remote code, a transformers or diffusers model is built once more, with its parameters on the meta device.
    """

    def __init__(self, model: DescribedModel, seed: int) -> None:
        self._model, self._seed = model, seed
        self._built_again: dict[str, dict[str, nn.Module]] = {}

    def of(self, name: str, attributes: Collection[str]) -> dict[str, torch.Tensor]:
        """The values of these tensors of the module `name`, less those that no code sets."""
        module = self._copies[name]
        with _with_own_rng(self._seed + zlib.crc32(name.encode())):
            found = self._initialized(name, [a for a in attributes if a in parameters_of(module) | buffers_of(module)])
            for attribute in attributes:
                if attribute not in found and attribute not in parameters_of(module):
                    value: Any = getattr(self._constructed(name), attribute, None)
                    if _has_values(value, like=getattr(module, attribute)):
                        found[attribute] = value
        return found

    @functools.cached_property
    def _copies(self) -> dict[str, nn.Module]:
        skeleton = self._model.skeleton()
        for tensor in (*nn.Module.parameters(skeleton), *nn.Module.buffers(skeleton)):
            initializers.spare_from_transformers(tensor)
        return dict(nn.Module.named_modules(skeleton, remove_duplicate=False))

    def _initialized(self, name: str, attributes: Collection[str]) -> dict[str, torch.Tensor]:
        module = self._copies[name]
        layer = next((above for above in _upwards(name) if initializers.is_adapter_layer(self._copies[above])), None)
        if layer is None or peft.is_in_a_layer(name.removeprefix(layer)):
            return self._set_by(self._initializers(name), name, attributes)
        buffers = [attribute for attribute in attributes if attribute not in parameters_of(module)]
        found = self._set_by(self._initializers(name), name, buffers)
        configs = next(filter(None, (peft.configs_of(self._copies[above]) for above in _upwards(layer))), {})
        for attribute in attributes:
            adapter = peft.adapter_of_matrix(f"{name}.{attribute}")
            if adapter and adapter in configs and peft.is_plain_lora(configs[adapter]):
                reset = functools.partial(peft.reset_lora, self._copies[layer], adapter, configs[adapter])
                found |= self._set_by([reset], name, [attribute])
        return found

    def _initializers(self, name: str) -> Iterator[Callable[[], object]]:
        for above in _upwards(name):
            if reset := initializers.torch_initializer(self._copies[above]):
                yield reset
            if (owner := self._owner(above, model_classes())) is not None:
                yield functools.partial(initializers.transformers_initializer(self._copies[owner]), self._copies[above])

    def _set_by(
        self, code: Iterable[Callable[[], object]], name: str, attributes: Collection[str]
    ) -> dict[str, torch.Tensor]:
        """Those of the module's `attributes` that `code` sets in full."""
        if not attributes:
            return {}
        module = self._copies[name]
        on_meta = {attribute: getattr(module, attribute) for attribute in attributes}
        for attribute, like in on_meta.items():
            setattr(module, attribute, _unset(like))
        for initialize in code:
            _attempt(initialize)
        values = {attribute: getattr(module, attribute) for attribute in attributes}
        for attribute, like in on_meta.items():
            setattr(module, attribute, like)
        return {a: value.detach() for a, value in values.items() if _has_values(value, on_meta[a]) and _is_set(value)}

    def _constructed(self, name: str) -> nn.Module | None:
        """The module `name` as the constructor of its model makes it, if there is one that does."""
        owner = self._owner(name, initializers.configured_classes())
        if owner is None or initializers.is_inside_zero_init():
            return None
        if owner not in self._built_again:
            built = _built_again(self._copies[owner])
            self._built_again[owner] = {} if built is None else dict(built.named_modules(remove_duplicate=False))
        return self._built_again[owner].get(name.removeprefix(owner).removeprefix("."))

    def _owner(self, name: str, classes: tuple[type[Any], ...]) -> str | None:
        """The nearest model of these classes that is or holds the module."""
        return next((above for above in _upwards(name) if isinstance(self._copies[above], classes)), None)


def draw_seed() -> int:
    """The seed follows from the script's own. Drawing it leaves the script's random numbers as they would have been."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**62, (), device="cpu"))


def placeholder_for(tensor: TensorSpec) -> torch.Tensor:
    """The value for a tensor that no code sets. NaN shows in the first loss, where stale bytes might not."""
    has_nan = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return torch.full(tensor.shape, torch.nan if has_nan else 0, dtype=tensor.dtype, device="cpu")


def _upwards(name: str) -> list[str]:
    """For "a.b", that is "a.b", "a" and ""."""
    words = name.split(".") if name else []
    return [".".join(words[:count]) for count in range(len(words), -1, -1)]


@contextmanager
def _with_own_rng(seed: int) -> Iterator[None]:
    """Code inside runs on the CPU, with random numbers that leave the script's own sequence where it is."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(_: nn.Module, __: str, param: nn.Parameter) -> Any:
        if param.is_meta or threading.get_ident() != thread:  # torch's hook is for the whole process
            return param
        return nn.Parameter(param.to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


def _attempt(code: Callable[[], Any]) -> Any:
    """The model's code may need values that the copy lacks. What it then leaves unset is named to the user."""
    try:
        return code()
    except VersionError:
        raise
    except Exception as error:
        logger.debug("The model's own initialization failed on a copy: %r", error)
        return None


def _unset(like: torch.Tensor) -> torch.Tensor:
    """A tensor in which `_is_set` can tell each element that is not written to. Narrow floats are rounded later."""
    if like.dtype == torch.bool:
        value = torch.full(like.shape, _UNSET_BOOL, dtype=torch.uint8).view(torch.bool)
    elif like.is_floating_point() or like.is_complex():
        value = torch.full(like.shape, torch.nan, dtype=torch.float32 if like.dtype.itemsize < 4 else like.dtype)
    else:
        value = torch.full(like.shape, torch.iinfo(like.dtype).max, dtype=like.dtype)
    return nn.Parameter(value, requires_grad=False) if isinstance(like, nn.Parameter) else value


def _is_set(value: torch.Tensor) -> bool:
    if value.dtype == torch.bool:
        return not (value.view(torch.uint8) == _UNSET_BOOL).any()
    if value.is_floating_point() or value.is_complex():
        return not value.isnan().any()
    return not (value == torch.iinfo(value.dtype).max).any()


def _has_values(value: Any, like: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and value.shape == like.shape


def as_constructed(model: nn.Module) -> nn.Module | None:
    """What a transformers or diffusers model's class builds from its config, with no weights. None if that fails."""
    if initializers.is_inside_zero_init():
        return None
    with _with_own_rng(0):
        return _built_again(model)


def _built_again(model: nn.Module) -> nn.Module | None:
    with _parameters_on_meta():
        built: nn.Module | None = _attempt(functools.partial(initializers.build_again, model))
    return built
