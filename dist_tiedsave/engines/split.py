"""A model of which the ranks hold different tensors, where the engines can say how those make up the whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from torch import nn

from dist_tiedsave.core.shares import Location, as_share, by_name, combined
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.autoep import AutoEP
from dist_tiedsave.engines.base import CannotLocateError, SplittingEngine
from dist_tiedsave.engines.load_hooks import Site
from dist_tiedsave.engines.splitters import AutoTP, Moe, PipelineModule, TransformersStage

# Of two engines that locate one tensor, the earlier wins. Experts come first, since the others locate all tensors.
SPLITTING: tuple[SplittingEngine, ...] = (AutoEP(), Moe(), AutoTP(), PipelineModule(), TransformersStage())


@dataclass(frozen=True)
class Split:
    # The kinds of parallelism that it accounts for. The first goes into messages.
    kinds: tuple[str, ...]
    # What state_dict() names on this rank, and where those lie that are not simply the same on all ranks.
    own: Mapping[str, TensorSpec]
    locations: Mapping[str, Location]
    # By the key of each such tensor: its location, and the key of the tensor that it is a share of.
    by_key: Mapping[Hashable, tuple[Location, Hashable]]

    def share_of(self, tensor: TensorSpec) -> TensorSpec:
        """Describes this rank's tensor, or its master or one of its moments, as a share of the whole model's."""
        if tensor.key not in self.by_key:
            return tensor
        location, key = self.by_key[tensor.key]
        return replace(as_share(tensor, location), key=key)

    def shares_by_key(self, tensors: Iterable[TensorSpec]) -> dict[Hashable, TensorSpec]:
        shares: dict[Hashable, list[TensorSpec]] = {}
        for tensor in map(self.share_of, tensors):
            shares.setdefault(tensor.key, []).append(tensor)
        return {key: combined(same) for key, same in shares.items()}

    def tensors(self) -> dict[str, TensorSpec]:
        """This rank's shares, by their names in the whole model."""
        names = {name: location.name for name, location in self.locations.items()}
        return by_name(replace(self.share_of(t), name=names.get(name, name)) for name, t in self.own.items())

    def objects(self, own: Mapping[int, TensorSpec]) -> dict[int, TensorSpec]:
        """Two parameters that make one tensor both get all that this rank has of it."""
        shares = self.shares_by_key(tensor for tensor in own.values() if tensor.key in self.by_key)
        return {at: shares[self.by_key[t.key][1]] if t.key in self.by_key else t for at, t in own.items()}

    def cuts(self, key: Hashable) -> bool:
        """Whether this rank's tensor is only some of a larger one."""
        return key in self.by_key and self.by_key[key][0].blocks is not None


def find_split(model: nn.Module, modules: Mapping[str, nn.Module], tensors: Mapping[str, TensorSpec]) -> Split | None:
    """How the engines have split the model, or None if none has. Raises CannotLocateError."""
    kinds: list[str] = []
    locations: dict[str, Location] = {}
    for engine in SPLITTING:
        found = engine.locate(modules, tensors)
        if found is not None:
            kinds += engine.explains
            locations = {**found, **locations}
    if not kinds:
        return None
    # A module's own load code needs its tensors whole and by the names in the files, and here it has neither.
    if site := next((site for site in Site("", model).walk() if site.adapts(lambda _: True)), None):
        raise CannotLocateError(f"{kinds[0]} with load code of its own in {site.title}")
    keys: dict[str, Hashable] = {}
    by_key: dict[Hashable, tuple[Location, Hashable]] = {}
    for name, location in locations.items():
        key = tensors[name].key
        by_key.setdefault(key, (location, keys.setdefault(location.name, key)))
    return Split(tuple(kinds), tensors, locations, by_key)
