"""FSDP1, with original or flat parameters. Each unit is one flat buffer, cut evenly over its ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import fsdp1 as upstream
from dist_tiedsave.compat.base import instances
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.placement import Unrecognised
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.tensors import Piece, TensorSpec, in_stripe
from dist_tiedsave.engines.base import HoldingEngine, Purpose
from dist_tiedsave.engines.plain import why_out_of_reach
from dist_tiedsave.engines.slots import Slot

_TENSOR_PARALLEL = Unrecognised(
    "is under both FSDP1 and tensor parallelism", "Use FSDP2, or pass a gathered state_dict=."
)


class Fsdp1(HoldingEngine):
    """Its parameters do not show where their values are. Only their unit knows, so it `holds` no value by itself."""

    def __init__(self, model: nn.Module, purpose: Purpose) -> None:
        self._units = _find_units(model)
        if purpose is Purpose.FILL:
            for unit in filter(upstream.computes_with_copy, self._units):
                upstream.reshard(unit)
        self._parameters = _parameters(self._units)
        self._buffer_dtypes: dict[int, torch.dtype] = {}
        for unit in self._units:
            self._buffer_dtypes.update(upstream.buffer_dtypes(unit))

    @staticmethod
    def shards(model: nn.Module) -> bool:
        return any(map(upstream.is_sharded, _find_units(model)))

    def visit(self, module: nn.Module, prefix: str, bare: nn.Module) -> Mapping[int, TensorSpec]:
        """Takes out the flat buffer, and puts a meta parameter of the full shape where each original was."""
        params = parameters_of(bare)
        for name in [name for name, param in params.items() if upstream.is_flat(param)]:
            del params[name]
        stand_ins = {}
        for name, tensor in self._parameters.get(id(module), {}).items():
            vars(bare).pop(name, None)  # FSDP1's view is a plain attribute, which would hide the parameter
            params[name] = nn.Parameter(tensor.on_meta(), requires_grad=False)
            stand_ins[id(params[name])] = tensor
        return stand_ins

    def amend(self, value: torch.Tensor, tensor: TensorSpec) -> TensorSpec:
        """Mixed precision casts buffers in place. They are saved in the dtypes that they had."""
        if tensor.kind == "buffer" and id(value) in self._buffer_dtypes:
            return replace(tensor, dtype=self._buffer_dtypes[id(value)])
        return tensor

    def gathers_with_parent(self, module: nn.Module) -> bool:
        """Whether stock's load has the parameters of a child `module` whole while its parent's post-hooks run.

        A unit is gathered as a whole, down to the next units inside it.
        """
        return bool(self._units) and not isinstance(module, upstream.wrapper_classes())

    def slots(self) -> Mapping[int, Slot]:
        """A slot in group 0 for each tensor that an optimizer may hold, by its id: flat buffers and originals alike."""
        found = {}
        for unit in self._units:
            flat, shard = upstream.flat_parameter(unit), upstream.local_shard(unit)
            found[id(flat)] = Slot(flat, 0, functools.partial(_cut, unit), shard)
            for member, tensor in zip(upstream.members(unit), _cut(unit, shard), strict=True):
                param = member.original
                if param is None:
                    continue
                local = tensor.pieces[0].data if tensor.pieces else shard[:0]
                # NO_SHARD leaves the original shapes.
                like = local if upstream.is_sharded(unit) else local.view(tensor.shape)
                found[id(param)] = Slot(param, 0, functools.partial(_like, tensor), like, is_patchy=True)
        return found


def _find_units(model: nn.Module) -> list[Any]:
    """The FSDP1 units that own any of the model's parameters, inside it or above it."""
    classes = upstream.wrapper_classes()
    if not classes:
        return []
    modules = list(model.modules())
    found = [module for module in modules if isinstance(module, classes)]
    if not isinstance(model, classes) and any(map(_looks_flattened, modules)):
        ids = {id(module) for module in modules}
        found = instances(classes, lambda wrapper: any(id(module) in ids for module in wrapper.modules()))
        if not found and any(map(is_flattened, model.parameters())):
            raise UnsupportedError(
                "FSDP has flattened this model's parameters, but its wrapper cannot be found.",
                remedy="Pass the wrapped model.",
            )
    return [wrapper for wrapper in found if upstream.has_parameters(wrapper)]


def is_flattened(param: torch.Tensor) -> bool:
    """Whether it is a unit's flat buffer, or a view of one."""
    return upstream.is_flat(param) or upstream.is_flattened(param)


def _looks_flattened(module: nn.Module) -> bool:
    if any(map(upstream.is_flattened, parameters_of(module).values())):
        return True
    # A view stands where a parameter stood. Other modules keep plain tensors too, and the search walks the whole heap.
    return upstream.is_managed(module) and torch.Tensor in map(type, vars(module).values())


def _parameters(units: Iterable[Any]) -> dict[int, dict[str, TensorSpec]]:
    """The parameters that the units took, by the id of their module and then by attribute."""
    found: dict[int, dict[str, TensorSpec]] = {}
    for unit in units:
        pairs = list(zip(upstream.members(unit), _cut(unit, upstream.local_shard(unit)), strict=True))
        for member, tensor in pairs:
            found.setdefault(id(member.module), {})[member.name] = tensor
        for member, tensor in pairs:
            for module, name in member.aliases:
                found.setdefault(id(module), {})[name] = tensor
    return found


def _cut(unit: Any, stripe: torch.Tensor) -> list[TensorSpec]:
    flat = upstream.flat_parameter(unit)
    part, parts = upstream.stripe_position(unit)
    shard_index = ShardIndex(upstream.process_group(unit), part)
    problem = _TENSOR_PARALLEL if upstream.has_tensor_parallelism(unit) else why_out_of_reach(stripe)
    tensors = []
    for index, member in enumerate(upstream.members(unit)):
        param = member.original
        tensor = replace(
            in_stripe(member.shape, stripe, member.offset, parts, shard_index),
            key=(id(flat), index) if param is None else id(param),
            trainable=(flat if param is None else param).requires_grad,
        )
        if problem:
            tensor = tensor.refused(problem.cause, problem.remedy)
        elif not member.is_contiguous:
            tensor = tensor.refused(
                "is not contiguous (channels_last?), so FSDP1 holds it in another order", "Pass a gathered state_dict=."
            )
        tensors.append(tensor)
    return tensors


def _like(tensor: TensorSpec, local: torch.Tensor) -> list[TensorSpec]:
    return [replace(tensor, dtype=local.dtype, pieces=tuple(Piece(p.span, local.detach()) for p in tensor.pieces))]
