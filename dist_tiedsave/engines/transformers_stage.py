"""transformers' `pp_size`. A stage keeps the model's names, and has stand-ins for the layers of the others."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dist_tiedsave.compat.transformers import is_pipeline_stage
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.base import Engine
from dist_tiedsave.engines.kinds import TRANSFORMERS_PIPELINE


class TransformersStage(Engine):
    explains = (TRANSFORMERS_PIPELINE,)

    @staticmethod
    def shards(model: nn.Module) -> bool:
        return any(map(is_pipeline_stage, model.modules()))

    def locate(self, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> dict[str, Location] | None:
        if not any(map(is_pipeline_stage, modules.values())):
            return None
        # What is outside the list of layers may be on several stages, as a tied embedding is. Nothing keeps it equal.
        lists = tuple(f"{name}." for name, module in modules.items() if isinstance(module, nn.ModuleList))
        return {name: Location(name, may_differ=not name.startswith(lists)) for name in tensors}
