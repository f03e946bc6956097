"""Describes a live model, under any engine, by the names that it had before it was wrapped."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat.modules import buffers_of, parameters_of
from dist_tiedsave.compat.tensors import is_packed
from dist_tiedsave.core.errors import UnsupportedError, UsageError
from dist_tiedsave.core.names import model_names_for
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import parallel
from dist_tiedsave.engines.base import CannotLocateError, HoldingEngine, Purpose
from dist_tiedsave.engines.dtensor import DTensors
from dist_tiedsave.engines.fsdp1 import Fsdp1
from dist_tiedsave.engines.modules import bare_copy
from dist_tiedsave.engines.offload import Offload
from dist_tiedsave.engines.plain import Plain
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.engines.split import SPLITTING, Split, find_split
from dist_tiedsave.engines.zero import Zero

# Plain is last, because it holds every value that the others have left.
_HOLDING: tuple[type[HoldingEngine], ...] = (DTensors, Zero, Fsdp1, Offload, Plain)


class Engines(NamedTuple):
    """The engines that hold tensors, each with whatever it has of one model. They are asked in this order."""

    dtensors: DTensors
    zero: Zero
    fsdp1: Fsdp1
    offload: Offload
    plain: Plain

    @classmethod
    def of(cls, model: nn.Module, purpose: Purpose) -> Engines:
        """`model` may be given with its wrappers or without."""
        return cls(DTensors(purpose), Zero(model, purpose), Fsdp1(model, purpose), Offload(purpose), Plain())


@dataclass(frozen=True)
class DescribedModel:
    # A copy of the module tree with no wrappers.
    bare: nn.Module
    # What state_dict() names.
    tensors: dict[str, TensorSpec]
    # Every parameter and buffer of `bare`, by its id.
    objects: dict[int, TensorSpec]
    engines: Engines
    # Set where ranks hold different tensors, and no engine can say how they make up the whole.
    parallelism: str | None
    # The module that each one of `bare` is a copy of, by name.
    modules: dict[str, nn.Module]
    # The model as it was given, with its wrappers.
    given: nn.Module
    # Set where ranks hold different tensors, and `tensors` has this rank's shares under the whole model's names.
    split: Split | None = None

    @property
    def is_sharded(self) -> bool:
        return self.is_split_over_ranks or any(tensor.sharding for tensor in self.tensors.values())

    @property
    def is_split_over_ranks(self) -> bool:
        return self.split is not None and dist.is_initialized() and dist.get_world_size() > 1

    @property
    def any_parallelism(self) -> str | None:
        """The kind under which ranks hold different tensors, whether it is described or not."""
        return self.parallelism or (self.split.kinds[0] if self.split else None)

    def skeleton(self) -> nn.Module:
        """The model on the meta device at full shapes, with no ties, for a layout to question."""

        def visit(_: nn.Module, __: str, bare: nn.Module) -> None:
            for name, param in parameters_of(bare).items():
                if param is not None:
                    parameters_of(bare)[name] = nn.Parameter(self.objects[id(param)].on_meta(), requires_grad=False)
            for name, buffer in buffers_of(bare).items():
                if buffer is not None:
                    buffers_of(bare)[name] = self.objects[id(buffer)].on_meta()

        return bare_copy(self.bare, visit)

    def masters(self) -> dict[Hashable, TensorSpec]:
        """The engine's master weights, by the key of their parameter."""
        masters = self.engines.zero.masters()
        return self.split.shares_by_key(masters.values()) if self.split else masters

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Around writes to the pieces. Collective."""
        with ExitStack() as stack:
            for engine in self.engines:
                stack.enter_context(engine.filling(self.bare))
            yield

    def masters_to_fill(self) -> dict[Hashable, TensorSpec] | None:
        """As `masters`, but None where they cannot be reached. The load then has to call `refresh_masters`."""
        try:
            return self.masters()
        except NotPortableError:
            self.engines.zero.check_refreshable()
            return None

    def refresh_masters(self) -> None:
        self.engines.zero.refresh_masters()

    def check_gathered(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses a state dict, given by its shapes, that is only this rank's share or is as an engine holds it."""
        own, kind = self.split.own if self.split else self.tensors, self.any_parallelism
        names = model_names_for(shapes, own)
        live = {name: own[names[name]].shape for name in shapes if names[name] in own}
        for name, live_shape in live.items():
            self.engines.zero.refuse_transposed(name, shapes[name], live_shape)
        if kind in (None, parallel.OUTSIDE_DDP) or self.engines.zero.splits_nothing():
            return
        # What is gathered from ranks that hold different tensors has a name or a shape that this rank lacks.
        if live == shapes:
            raise UnsupportedError(
                f"This model runs under {kind}, and the state dict has only this rank's share of it.",
                remedy="Gather the tensors of all ranks, and pass those as state_dict=.",
            )


def engine_of(value: object) -> type[HoldingEngine]:
    """The engine that can describe a parameter or buffer."""
    for engine in _HOLDING:
        if engine.holds(value):
            break
    return engine


def describe_value(value: object) -> TensorSpec:
    return engine_of(value).describe(value)


def describe_values(values: Mapping[str, object]) -> list[TensorSpec]:
    """Describes a dict of tensors as it stands: a ZeRO-3 placeholder stays the empty tensor that it is."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise UsageError(f"Expected a dict of tensors by name, and got {type(values).__name__} or other keys.")
    return [
        replace((DTensors if DTensors.holds(value) else Plain).describe(value), name=name, key=id(value))
        for name, value in values.items()
    ]


def is_sharded(model: object) -> bool:
    """Whether rank 0 lacks some of the weights. This is quicker than describing them."""
    if not isinstance(model, nn.Module):
        return False
    return any(engine.shards(model) for engine in _HOLDING) or any(engine.shards(model) for engine in SPLITTING)


def describe(model: nn.Module, *, to_fill: bool = False, only_ties: bool = False) -> DescribedModel:
    """Local: it starts no collective and moves no bytes. `only_ties` spares the search for an engine."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, and got {type(model).__name__}. For a dict, use save_file.")
    purpose = Purpose.SAVE
    if to_fill:
        purpose = Purpose.FILL
    elif only_ties:
        purpose = Purpose.TIES
    engines = Engines.of(model, purpose)
    walk = _Walk(engines)
    bare = bare_copy(model, walk.visit)

    tensors, split, failures = walk.state_dict_of(bare), None, []
    reported = engines.zero.parallelism()
    seen: Iterable[str] = ()
    if purpose is not Purpose.TIES:
        seen = parallel.unreported(list(walk.modules.values()), trusts_marks=not engines.zero.is_used)
        try:
            split = find_split(model, walk.modules, tensors)
        except CannotLocateError as error:
            failures.append(str(error))
    explained = split.kinds if split else ()
    parallelism = next((kind for kind in itertools.chain(failures, reported, seen) if kind not in explained), None)
    if split and not parallelism:
        objects = split.objects(walk.objects)
        return DescribedModel(bare, split.tensors(), objects, engines, None, walk.modules, model, split)

    # A load may go on under parallelism that no engine reports: a pipeline's stage can take its own tensors from a
    # whole checkpoint, and a plain shard is refused later, because it will not fit its shape.
    if reported or (parallelism and purpose is not Purpose.FILL):
        cause = f"is under {parallelism}, where ranks hold different tensors"
        tensors = {name: tensor.refused(cause, "Pass a gathered state_dict=.") for name, tensor in tensors.items()}
    return DescribedModel(bare, tensors, walk.objects, engines, parallelism, walk.modules, model)


class _Walk:
    """Collects what the engines say of each module while the tree is copied."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self.modules: dict[str, nn.Module] = {}
        self.objects: dict[int, TensorSpec] = {}
        # The meta tensors whose values are offloaded, by name.
        self._offloaded: dict[str, TensorSpec] = {}

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> None:
        self.modules[prefix.removesuffix(".")] = module
        for engine in self._engines:
            self.objects.update(engine.visit(module, prefix, bare))
        for name, value in (*parameters_of(bare).items(), *buffers_of(bare).items()):
            if value is None:
                continue
            if id(value) not in self.objects:
                self.objects[id(value)] = self._describe(value, is_parameter=name in parameters_of(bare))
            lacks_values = value.is_meta and self.objects[id(value)].problem
            if lacks_values and (found := self._engines.offload.find(value, prefix, name)):
                self._offloaded[prefix + name] = found

    def state_dict_of(self, bare: nn.Module) -> dict[str, TensorSpec]:
        tensors = {}
        # A tied tensor may be kept once under each of its names. All get the key of the first, and so stay tied.
        first_keys: dict[int, Hashable] = {}
        for name, value in bare.state_dict(keep_vars=True).items():
            if value is None:
                continue
            tensor = self.objects.get(id(value)) or replace(describe_value(value), kind="derived")
            if found := self._offloaded.get(name):
                key = first_keys.setdefault(id(value), found.key)
                tensor = replace(tensor, pieces=found.pieces, placement=found.placement, key=key)
            tensors[name] = tensor.but(name=name)
        return tensors

    def _describe(self, value: torch.Tensor, *, is_parameter: bool) -> TensorSpec:
        tensor = describe_value(value)
        if not is_parameter:
            tensor = tensor.but(key=id(value), kind="buffer")
        else:
            kind = "packed" if is_packed(value) else "parameter"
            tensor = tensor.but(key=id(value), kind=kind, trainable=value.requires_grad)
        for engine in self._engines:
            tensor = engine.amend(value, tensor)
        return tensor
