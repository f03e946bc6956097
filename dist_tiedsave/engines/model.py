"""Describes a live model, under any engine, by the names that it had before it was wrapped."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import offload
from dist_tiedsave.compat.deepspeed import full_shape, is_partitioned
from dist_tiedsave.compat.deepspeed_optimizers import refresh_masters, wraps_optimizer
from dist_tiedsave.compat.fsdp1 import is_flat
from dist_tiedsave.compat.fsdp1 import is_sharded as is_sharded_unit
from dist_tiedsave.compat.modules import buffers_of, parameters_of
from dist_tiedsave.compat.tensors import is_packed
from dist_tiedsave.core.errors import UnsupportedError, UsageError
from dist_tiedsave.core.names import model_names_for
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import dtensor, fsdp1, parallel, plain, wrappers, zero
from dist_tiedsave.engines.modules import bare_copy
from dist_tiedsave.engines.slots import NotPortableError


@dataclass(frozen=True)
class DescribedModel:
    # A copy of the module tree with no wrappers.
    bare: nn.Module
    # What state_dict() names.
    tensors: dict[str, TensorSpec]
    # Every parameter and buffer of `bare`, by its id.
    objects: dict[int, TensorSpec]
    deepspeed: list[Any]
    fsdp1: list[Any]
    # Set where ranks hold different tensors under one name.
    parallelism: str | None
    # The module that each one of `bare` is a copy of, by name.
    modules: dict[str, nn.Module]
    # The model as it was given, with its wrappers.
    given: nn.Module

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
        slots = [slot for optimizer in self._deepspeed_optimizers() for slot in zero.slots(optimizer)]
        return {tensor.key: tensor for slot in slots for tensor in slot.members}

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Around writes to the pieces. Collective."""
        with zero.filling(self.deepspeed, [p for p in self.bare.parameters() if is_partitioned(p)]):
            yield
        for param in self.bare.parameters():
            wrappers.forget_cached_scale(dtensor.local(param))

    def masters_to_fill(self) -> dict[Hashable, TensorSpec] | None:
        """None where they cannot be reached, and `refresh_masters` has to stand in."""
        try:
            return self.masters()
        except NotPortableError:
            for optimizer in self._deepspeed_optimizers():
                zero.check_refreshable(optimizer)
            return None

    def refresh_masters(self) -> None:
        for optimizer in self._deepspeed_optimizers():
            refresh_masters(optimizer)

    def check_gathered(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses a state dict, given by its shapes, that is only this rank's share or is as ZenFlow holds it."""
        names = model_names_for(shapes, self.tensors)
        live = {name: self.tensors[names[name]].shape for name in shapes if names[name] in self.tensors}
        if any(map(zero.holds_transposed, self.deepspeed)):
            for name, shape in live.items():
                if shapes[name] != shape and shapes[name] == shape[::-1]:
                    zero.TRANSPOSED.refuse(name)
        is_whole = bool(self.deepspeed) and all(map(zero.splits_nothing, self.deepspeed))
        # What is gathered from ranks that hold different tensors has a name or a shape that this rank lacks.
        if self.parallelism not in (None, parallel.OUTSIDE_DDP) and not is_whole and live == shapes:
            raise UnsupportedError(
                f"This model runs under {self.parallelism}, and the state dict has only this rank's share of it.",
                remedy="Gather the tensors of all ranks, and pass those as state_dict=.",
            )

    def _deepspeed_optimizers(self) -> list[Any]:
        return [engine.optimizer for engine in self.deepspeed if wraps_optimizer(engine.optimizer)]


def describe_value(value: object) -> TensorSpec:
    if dtensor.is_dtensor(value):
        return dtensor.describe(value)
    return zero.describe(value) if is_partitioned(value) else plain.describe(value)


def describe_values(values: Mapping[str, object]) -> list[TensorSpec]:
    """Describes a dict of tensors as it stands: a ZeRO-3 placeholder stays the empty tensor that it is."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise UsageError(f"Expected a dict of tensors by name, and got {type(values).__name__} or other keys.")
    return [
        replace(
            dtensor.describe(value) if dtensor.is_dtensor(value) else plain.describe(value), name=name, key=id(value)
        )
        for name, value in values.items()
    ]


def is_sharded(model: object) -> bool:
    """Whether rank 0 lacks some of the weights, told without describing them."""
    if not isinstance(model, nn.Module):
        return False
    if any(dtensor.is_dtensor(param) or is_partitioned(param) for param in model.parameters()):
        return True
    # After a forward pass with no backward, FSDP2's root holds gathered copies in place of its DTensors.
    if any(dtensor.original_class(module) is not type(module) for module in model.modules()):
        return True
    return any(map(is_sharded_unit, fsdp1.find_wrappers(model)))


def describe(model: nn.Module, *, to_fill: bool = False, only_ties: bool = False) -> DescribedModel:
    """Local: it starts no collective and moves no bytes. `only_ties` spares the search for an engine."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, and got {type(model).__name__}. For a dict, use save_file.")
    units = fsdp1.find_wrappers(model)
    engines = [] if only_ties else zero.find_engines(model)
    if to_fill:
        fsdp1.reshard(units)
    flattened = fsdp1.parameters(units)
    buffer_dtypes = fsdp1.buffer_dtypes(units)
    objects: dict[int, TensorSpec] = {
        id(param): replace(zero.describe_transposed(param), key=id(param), trainable=param.requires_grad)
        for engine in filter(zero.holds_transposed, engines)
        for param in engine.parameters()
        if len(full_shape(param)) == 2
    }
    offload_maps: list[tuple[str, offload.Store]] = []
    offloaded: dict[str, TensorSpec] = {}
    modules: dict[str, nn.Module] = {}

    def visit(module: nn.Module, prefix: str, bare: nn.Module) -> None:
        modules[prefix.removesuffix(".")] = module
        offload_maps.extend((prefix, weights) for weights in offload.stores(module))
        for name in [name for name, param in parameters_of(bare).items() if is_flat(param)]:
            del parameters_of(bare)[name]
        for name, tensor in flattened.get(id(module), {}).items():
            vars(bare).pop(name, None)
            parameters_of(bare)[name] = stand_in = nn.Parameter(tensor.on_meta(), requires_grad=False)
            objects[id(stand_in)] = tensor
        for name, value in (*parameters_of(bare).items(), *buffers_of(bare).items()):
            if value is not None and id(value) not in objects:
                objects[id(value)] = _describe_object(value, name in parameters_of(bare), buffer_dtypes)
            if value is not None and value.is_meta and objects[id(value)].problem:
                for owner, weights in reversed(offload_maps):
                    relative = (prefix + name).removeprefix(owner)
                    if prefix.startswith(owner) and (
                        found := plain.describe_offloaded(value, weights, relative, to_fill=to_fill)
                    ):
                        offloaded[prefix + name] = found
                        break

    bare = bare_copy(model, visit)
    of_engine = next(filter(None, map(zero.parallelism, engines)), None)
    parallelism = of_engine
    if not parallelism and not only_ties:
        parallelism = parallel.without_deepspeed(list(modules.values()), bool(engines))
    tensors = {}
    first_keys: dict[int, Hashable] = {}
    for name, value in bare.state_dict(keep_vars=True).items():
        if value is None:
            continue
        tensor = objects.get(id(value)) or replace(describe_value(value), kind="derived")
        if found := offloaded.get(name):
            tensor = replace(
                tensor, pieces=found.pieces, key=first_keys.setdefault(id(value), found.key), placement=found.placement
            )
        # A pipeline's stage can take its own tensors from a whole checkpoint. A plain shard will not fit its shape.
        if of_engine or (parallelism and not to_fill):
            tensor = tensor.refused(
                f"is under {parallelism}, where ranks hold different tensors", "Pass a gathered state_dict=."
            )
        tensors[name] = replace(tensor, name=name)
    return DescribedModel(bare, tensors, objects, engines, units, parallelism, modules, model)


def _describe_object(value: torch.Tensor, is_parameter: bool, buffer_dtypes: Mapping[int, torch.dtype]) -> TensorSpec:
    tensor = replace(describe_value(value), key=id(value))
    if not is_parameter:
        return replace(tensor, kind="buffer", dtype=buffer_dtypes.get(id(value), tensor.dtype))
    return replace(tensor, kind="packed" if is_packed(value) else "parameter", trainable=value.requires_grad)
