"""The engines, in the order in which they are asked."""

from __future__ import annotations

from dist_tiedsave.engines.autoep import AutoEP
from dist_tiedsave.engines.autotp import AutoTP
from dist_tiedsave.engines.base import Engine
from dist_tiedsave.engines.dtensor import DTensors
from dist_tiedsave.engines.fsdp1 import Fsdp1
from dist_tiedsave.engines.moe import Moe
from dist_tiedsave.engines.offload import Offload
from dist_tiedsave.engines.pipeline_module import PipelineModule
from dist_tiedsave.engines.plain import Plain
from dist_tiedsave.engines.transformers_stage import TransformersStage
from dist_tiedsave.engines.zero import Zero

# Plain is last, because it takes every value that the others have left.
_HOLDING: tuple[type[Engine], ...] = (DTensors, Zero, Fsdp1, Offload, Plain)
# These give the ranks different tensors. Experts come first, since the others take all that is left to them.
_SPLITTING: tuple[type[Engine], ...] = (AutoEP, Moe, AutoTP, PipelineModule, TransformersStage)
ENGINES = (*_HOLDING, *_SPLITTING)


def engine_of(value: object) -> type[Engine]:
    """The engine that can describe a parameter or buffer."""
    return next(engine for engine in _HOLDING if engine.holds(value))


def engine_of_contents(value: object) -> type[Engine]:
    """The engine that can describe what is in `value` itself. To it, a placeholder is the empty tensor that it is."""
    return next(engine for engine in _HOLDING if not engine.leaves_placeholders and engine.holds(value))
