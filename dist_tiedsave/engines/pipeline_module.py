"""DeepSpeed's PipelineModule. A stage has its own layers under their numbers in the whole model, and a tied layer
under `tied_modules.<key>` wherever it is used.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dist_tiedsave.compat import deepspeed_parallel as upstream
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.base import Engine
from dist_tiedsave.engines.kinds import DEEPSPEED_PIPELINE


class PipelineModule(Engine):
    explains = (DEEPSPEED_PIPELINE,)

    @staticmethod
    def shards(model: nn.Module) -> bool:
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
