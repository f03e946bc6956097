"""Lightning Fabric's wrapper, which comes under two package names. It imports neither."""

from __future__ import annotations

import sys

from dist_tiedsave.compat.base import loaded
from dist_tiedsave.compat.modules import Wrapper

_PACKAGES = {"lightning": "lightning.fabric.wrappers", "lightning_fabric": "lightning_fabric.wrappers"}


def wrappers() -> list[Wrapper]:
    """Another package may be called lightning, so nothing is asked of one that has not imported these modules."""
    imported = {name: module for name, module in _PACKAGES.items() if module in sys.modules}
    return [Wrapper(loaded(module, "_FabricModule"), "_forward_module", name) for name, module in imported.items()]


def is_lightnings(target: object) -> bool:
    """Whether it is Lightning's Trainer, its Fabric or anything else of its own."""
    packages = {cls.__module__.partition(".")[0] for cls in type(target).__mro__}
    return not packages.isdisjoint({*_PACKAGES, "pytorch_lightning"})
