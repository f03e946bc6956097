"""DeepSpeed's AutoTP: each rank has a slice of some layers, and DeepSpeed's own map says which."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dist_tiedsave.compat import deepspeed_parallel as upstream
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.compat.parallel import is_split
from dist_tiedsave.core.affine import blocks_of, fits_map
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.slices import Block
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.base import CannotLocateError, Engine
from dist_tiedsave.engines.kinds import DEEPSPEED_TENSOR, MARKED_TENSOR


class AutoTP(Engine):
    explains = (DEEPSPEED_TENSOR, MARKED_TENSOR)

    @staticmethod
    def shards(model: nn.Module) -> bool:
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
            for param in filter(lambda p: p is not None and id(p) not in slices, parameters_of(module).values()):
                if is_split(param) and id(param) in by_key:
                    raise _unmapped(by_key[id(param)])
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
    if (
        affine_map is None
        or (blocks := blocks_of(affine_map, rank)) is None
        or not fits_map(tensor.shape, affine_map, rank)
    ):
        raise _unmapped(tensor)
    return shape, blocks


def _unmapped(tensor: TensorSpec) -> CannotLocateError:
    return CannotLocateError(f"{DEEPSPEED_TENSOR} with no map of how {tensor.name} is split")
