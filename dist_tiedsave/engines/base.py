"""What the rest of the package asks of an engine.

An engine is one way of holding a model's tensors. To add one, subclass `Engine` in a file of its own, override what
applies, and list the class in `registry.ENGINES`. Each default here is the answer of an engine that is not involved.

Engines combine, as FSDP1 does with DTensors, so every engine is asked about every model. The static methods are about
a tensor, a class or an optimizer by itself. An instance is what the engine has to do with one model, which may be
nothing. All calls are local unless they say otherwise.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import nn

from dist_tiedsave.compat.modules import Wrapper
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.slots import Counters, Slot


class Purpose(enum.Enum):
    """Why a model is being described."""

    SAVE = enum.auto()
    # New values will be written to the pieces.
    FILL = enum.auto()
    # Only to learn which names are one tensor, for which no costly search is made.
    TIES = enum.auto()


class CannotLocateError(Exception):
    """An engine has split the model in a way that cannot be described. The message ends "it runs under ..."."""


class Engine:
    # Whether the tensors that it `holds` are empty placeholders, whose values it keeps somewhere else.
    leaves_placeholders: ClassVar[bool] = False
    # The kinds of parallelism that are accounted for once it has located a model's tensors.
    explains: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: nn.Module, purpose: Purpose) -> None:
        """Finds what the engine has of `model`, which may be given with its wrappers or without."""

    # Tensors and modules by themselves.

    @staticmethod
    def holds(value: object) -> bool:
        """Whether the value itself shows that it is this engine's."""
        return False

    @staticmethod
    def describe(value: Any) -> TensorSpec:
        """The placement and this rank's pieces of a value that it `holds`. It does not raise for one it cannot read."""
        raise NotImplementedError

    @staticmethod
    def shards(model: nn.Module) -> bool:
        """Whether it leaves rank 0 without some of the weights, told without describing them."""
        return False

    @staticmethod
    def wrappers() -> list[Wrapper]:
        """The modules that it puts around the user's."""
        return []

    @staticmethod
    def original_class(cls: type[nn.Module]) -> type[nn.Module]:
        """The class that a module had, if the engine has swapped it for `cls`."""
        return cls

    # Describing a model, in the order of the calls.

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> Mapping[int, TensorSpec]:
        """Sees each module, parents first, and may give its copy `bare` stand-ins for parameters that it took away.

        Returns the descriptions of those stand-ins, by their ids.
        """
        return {}

    def amend(self, value: torch.Tensor, tensor: TensorSpec) -> TensorSpec:
        """Corrects the description of a parameter or buffer by what only the engine knows."""
        return tensor

    def find_elsewhere(self, value: torch.Tensor, prefix: str, attribute: str) -> TensorSpec | None:
        """The values of a tensor on the meta device, if the engine keeps them under that tensor's name."""
        return None

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        """If it gives the ranks different tensors: where this rank's lie in the whole model, by their names here.

        It may leave out those that all ranks have alike. Raises CannotLocateError.
        """
        return None

    def parallelism(self) -> list[str]:
        """The kinds of parallelism under which it knows its ranks to hold different tensors."""
        return []

    def knows_parallelism(self) -> bool:
        """Whether `parallelism` overrules the marks that libraries leave on parameters."""
        return False

    # A state dict that the user or the stock code has gathered.

    def splits_nothing(self) -> bool:
        """Whether it knows that every group which would split the model has only one rank."""
        return False

    def check_gathered(self, name: str, shape: tuple[int, ...], live_shape: tuple[int, ...]) -> None:
        """Raises UnsupportedError if `shape` shows that an entry is still in a form of the engine's own."""

    # Loading.

    def filling(self, bare: nn.Module) -> AbstractContextManager[None]:
        """Around writes to the pieces, to drop whatever would still have the old values. Collective."""
        return nullcontext()

    def gathers_with_parent(self, module: nn.Module) -> bool:
        """Whether stock's load has the parameters of a child `module` whole while its parent's post-hooks run."""
        return False

    def masters(self) -> dict[Hashable, TensorSpec]:
        """Its master weights, by the key of their parameter. Raises NotPortableError if they cannot be reached."""
        return {}

    def check_refreshable(self) -> None:
        """Raises UnsupportedError unless `refresh_masters` would work."""

    def refresh_masters(self) -> None:
        """Copies the weights into masters that cannot be reached."""

    # Optimizers. These raise NotPortableError for state that cannot be told by parameter name.

    @staticmethod
    def open_optimizer(optimizer: Any) -> tuple[Any, list[Slot]] | None:
        """If `optimizer` is the engine's own wrapper, the optimizer inside it and its slots."""
        return None

    def slots(self) -> Mapping[int, Slot]:
        """A slot, as if in group 0, for each tensor of the engine's that an ordinary optimizer may hold, by its id."""
        return {}

    @staticmethod
    def check_unclaimed(param: torch.Tensor) -> None:
        """Sees each parameter of an ordinary optimizer for which no model has a slot."""

    def counters(self, optimizer: Any) -> Counters | None:
        """What the engine counts beside `optimizer`, if it is the one that steps it."""
        return None
