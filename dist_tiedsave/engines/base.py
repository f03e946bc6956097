"""The two protocols of engines.

| an engine that          | is a              | and is listed in  | examples                           |
|-------------------------|-------------------|-------------------|------------------------------------|
| holds a model's tensors | `HoldingEngine`   | `model.py`        | DDP, ZeRO, FSDP, CPU offload       |
| splits the model        | `SplittingEngine` | `split.py`        | tensor, expert, pipeline parallel  |

Engines combine, as FSDP1 does with DTensors or AutoTP with ZeRO, so every engine is asked about every model. What only
one engine has, such as DeepSpeed's master weights, is a method of that engine alone. All calls are local unless they
say otherwise.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn

from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec

# The kinds of model parallelism that a SplittingEngine may describe, in words that go into a message.
DEEPSPEED_TENSOR = "DeepSpeed tensor parallelism"
DEEPSPEED_EXPERTS = "DeepSpeed expert parallelism"
DEEPSPEED_PIPELINE = "DeepSpeed pipeline parallelism"
TRANSFORMERS_PIPELINE = "transformers' pipeline parallelism"
# These two are told by the marks on parameters, where there is no DeepSpeed engine to ask.
MARKED_TENSOR = "tensor parallelism with plain tensors"
MARKED_EXPERTS = "expert parallelism"


class Purpose(enum.Enum):
    """Why a model is being described."""

    SAVE = enum.auto()
    # New values will be written to the pieces.
    FILL = enum.auto()
    # Only to learn which names are one tensor, for which no costly search is made.
    TIES = enum.auto()


class HoldingEngine:
    """One way of holding tensors. An instance is made for one model. Each default is that of an uninvolved engine."""

    @staticmethod
    def shards(model: nn.Module) -> bool:
        """Whether it leaves rank 0 without some of the weights. This is quicker than describing them."""
        return False

    @staticmethod
    def holds(value: object) -> bool:
        """Whether the value itself shows that it is this engine's."""
        return False

    @staticmethod
    def describe(value: Any) -> TensorSpec:
        """The placement and this rank's pieces of a value that it `holds`. It does not raise for one it cannot read."""
        raise NotImplementedError

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> Mapping[int, TensorSpec]:
        """Sees each module, parents first, and may give its copy `bare` stand-ins for parameters that it took away.

        Returns the descriptions of those stand-ins, by their ids.
        """
        return {}

    def amend(self, value: torch.Tensor, tensor: TensorSpec) -> TensorSpec:
        """Corrects the description of a parameter or buffer by what only the engine knows."""
        return tensor

    def filling(self, bare: nn.Module) -> AbstractContextManager[None]:
        """Around writes to the pieces, to drop whatever would still have the old values. Collective."""
        return nullcontext()


class CannotLocateError(Exception):
    """An engine has split the model in a way that cannot be described. The message ends "it runs under ..."."""


class SplittingEngine(Protocol):
    """One way of giving the ranks different tensors. It keeps no state."""

    @property
    def explains(self) -> tuple[str, ...]:
        """The kinds of parallelism that are accounted for once it has located a model's tensors."""

    def shards(self, model: nn.Module) -> bool:
        """Whether it leaves rank 0 without some of the weights. This is quicker than describing them."""

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        """Where this rank's tensors lie in the whole model, by their names here. None if it has not split the model.

        It may leave out the tensors that all ranks have alike. Raises CannotLocateError.
        """
