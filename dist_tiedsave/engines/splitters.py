"""The engines that split a model over ranks, except AutoEP, which has a file of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from torch import nn

from dist_tiedsave.compat import deepspeed_parallel as upstream
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.compat.parallel import is_split
from dist_tiedsave.compat.transformers import is_pipeline_stage
from dist_tiedsave.core.deepspeed_shares import CLASSIC_EXPERT, blocks_of, fits_map
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.slices import Block
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines import base
from dist_tiedsave.engines.base import CannotLocateError


class AutoTP:
    """DeepSpeed's AutoTP. Each rank has a slice of some layers, and DeepSpeed's own map says which."""

    explains = (base.DEEPSPEED_TENSOR, base.MARKED_TENSOR)

    def shards(self, model: nn.Module) -> bool:
        return any(map(_is_split_layer, model.modules()))

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        layers = {name: module for name, module in modules.items() if _is_split_layer(module)}
        if not layers:
            return None
        by_key = {tensor.key: tensor for tensor in tensors.values()}
        slices = {
            id(param): _slice_of(param, by_key[id(param)], upstream.tensor_parallel_place(layer)[0])
            for layer in layers.values()
            for param in layer.parameters()
            if id(param) in by_key
        }
        for module in modules.values():
            for param in parameters_of(module).values():
                if id(param) in by_key and id(param) not in slices and is_split(param):
                    _refuse_unmapped(by_key[id(param)])
        # The others are whole on every rank, but where they lie in ZeRO's buffers depends on the slices before them.
        return {
            name: Location(name, *slices.get(tensor.key, ()))  # type: ignore[call-overload]
            for name, tensor in tensors.items()
            if tensor.is_parameter
        }


def _is_split_layer(module: nn.Module) -> bool:
    return isinstance(module, upstream.autotp_classes()) and upstream.tensor_parallel_place(module)[1] > 1


def _slice_of(param: nn.Parameter, tensor: TensorSpec, rank: int) -> tuple[tuple[int, ...], tuple[Block, ...]]:
    """The shape of the whole tensor, and this rank's blocks of it."""
    shape, affine_map = upstream.split_record(param) or ((), None)
    if affine_map is None:
        _refuse_unmapped(tensor)
    blocks = blocks_of(affine_map, rank)
    if blocks is None or not fits_map(tensor.shape, affine_map, rank):
        _refuse_unmapped(tensor)
    return shape, blocks


def _refuse_unmapped(tensor: TensorSpec) -> NoReturn:
    raise CannotLocateError(f"{base.DEEPSPEED_TENSOR} with no map of how {tensor.name} is split")


class Moe:
    """`deepspeed.moe` layers, in which each rank numbers its own experts from 0."""

    explains = (base.DEEPSPEED_EXPERTS, base.MARKED_EXPERTS)

    def shards(self, model: nn.Module) -> bool:
        classes = upstream.moe_classes()
        return any(isinstance(module, classes) and module.ep_size > 1 for module in model.modules())

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        classes = upstream.moe_classes()
        firsts = {
            f"{name}.experts.deepspeed_experts".lstrip("."): upstream.first_expert(module)
            for name, module in modules.items()
            if isinstance(module, classes)
        }
        if not firsts:
            return None
        locations = {}
        for name in tensors:
            if (found := CLASSIC_EXPERT.fullmatch(name)) and found["list"] in firsts:
                first = firsts[found["list"]]
                if first is None:
                    raise CannotLocateError(f"{base.DEEPSPEED_EXPERTS} with no engine yet")
                if tensors[name].kind == "derived":
                    raise CannotLocateError(f"{base.DEEPSPEED_EXPERTS} with experts that have extra state")
                locations[name] = Location(f"{found['list']}.{first + int(found['number'])}.{found['rest']}")
        return locations


class PipelineModule:
    """DeepSpeed's PipelineModule.

    A stage has its own layers under their numbers in the whole model, and a tied layer under `tied_modules.<key>`.
    """

    explains = (base.DEEPSPEED_PIPELINE,)

    def shards(self, model: nn.Module) -> bool:
        classes = upstream.pipeline_classes()
        return any(isinstance(module, classes) and module.num_stages > 1 for module in model.modules())

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        classes = upstream.pipeline_classes()
        pipelines = {f"{name}." if name else "": m for name, m in modules.items() if isinstance(m, classes)}
        if not pipelines:
            return None
        locations: dict[str, Location] = {}
        for prefix, pipeline in pipelines.items():
            locations |= {name: Location(name) for name in tensors if name.startswith(prefix)}
            for layer, attributes in upstream.kept_equal(pipeline).items():
                inside = f"{prefix}{layer}."
                equal = {tensors[inside + attribute].key for attribute in attributes}
                for name in (name for name in tensors if name.startswith(inside)):
                    locations[name] = Location(name, may_differ=tensors[name].key not in equal)
        return locations


class TransformersStage:
    """transformers' `pp_size`. A stage keeps the model's names, and has stand-ins for the layers of the others."""

    explains = (base.TRANSFORMERS_PIPELINE,)

    def shards(self, model: nn.Module) -> bool:
        return any(map(is_pipeline_stage, model.modules()))

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        if not any(map(is_pipeline_stage, modules.values())):
            return None
        # What is outside the list of layers may be on several stages, as a tied embedding is. Nothing keeps it equal.
        lists = tuple(f"{name}." for name, module in modules.items() if isinstance(module, nn.ModuleList))
        return {name: Location(name, may_differ=not name.startswith(lists)) for name in tensors}
