"""`deepspeed.moe` layers, in which each rank numbers its own experts from 0."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dist_tiedsave.compat import deepspeed_parallel as upstream
from dist_tiedsave.core.experts import CLASSIC_EXPERT
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.base import CannotLocateError, Engine
from dist_tiedsave.engines.kinds import DEEPSPEED_EXPERTS, MARKED_EXPERTS


class Moe(Engine):
    explains = (DEEPSPEED_EXPERTS, MARKED_EXPERTS)

    @staticmethod
    def shards(model: nn.Module) -> bool:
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
                    raise CannotLocateError(f"{DEEPSPEED_EXPERTS} with no engine yet")
                if tensors[name].kind == "derived":
                    raise CannotLocateError(f"{DEEPSPEED_EXPERTS} with experts that have extra state")
                locations[name] = Location(f"{found['list']}.{first + int(found['number'])}.{found['rest']}")
        return locations
