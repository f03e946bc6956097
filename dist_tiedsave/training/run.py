"""The live objects that a front end hands over."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.core.names import numbered
from dist_tiedsave.engines.optimizer import is_optimizer
from dist_tiedsave.format.run_state import EngineName, Names
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.state.schedulers import Schedule

# Reads one of the front end's pickles.
Unpickle = Callable[[Path], Any]


@dataclass(frozen=True)
class Renamed:
    """A model, optimizer or scheduler that stands where one of another name was saved."""

    kind: str
    name: str
    saved_name: str


@dataclass(frozen=True)
class Run:
    front_end: FrontEnd
    models: Sequence[nn.Module]
    # None where a load is to leave them as they are.
    optimizers: Sequence[Any] | None
    schedules: Sequence[Schedule] | None
    engine: EngineName
    # Samples per optimizer step over all ranks, if the data loaders tell.
    batch_size: int | None = None
    scaler: Any = None
    # Anything else with state_dict() and load_state_dict(), by name.
    objects: Mapping[str, Any] = field(default_factory=dict)
    # What the script calls its models, optimizers and schedulers, if it names them.
    names: Names | None = None
    loaders: Sequence[Follower] = ()
    # Whether the script's own code loads the optimizer's and the scheduler's pickles.
    has_own_unpickling: bool = False
    # The front end's own dict of saved places whose loaders have not arrived. None if a resume is to move no loader.
    waiting_places: dict[str, Place] | None = None
    # The batches of one optimizer step, if the front end knows them.
    accumulation: int | None = None
    # The options of a resume.
    fresh: frozenset[str] = frozenset()
    strict: bool = True
    renamed: Sequence[Renamed] = ()

    @property
    def fresh_models(self) -> set[int]:
        names = self.names.models if self.names else []
        return {number for number, name in enumerate(names) if name in self.fresh}

    @property
    def fresh_optimizers(self) -> set[int]:
        return self._fresh("optimizer", len(self.real_optimizers()), self.names.optimizers if self.names else [])

    @property
    def fresh_schedulers(self) -> set[int]:
        return self._fresh("scheduler", len(self.schedules or ()), self.names.schedulers if self.names else [])

    def _fresh(self, kind: str, count: int, names: list[str]) -> set[int]:
        """The numbers of those that `fresh` names, one by one or all together."""
        if kind in self.fresh:
            return set(range(count))
        return {number for number, name in enumerate(names[:count]) if name in self.fresh}

    def real_optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self.optimizers or () if is_optimizer(optimizer)]


def model_folders(count: int) -> list[str]:
    """The first model is at the checkpoint's root."""
    return [numbered("model", index) if index else "" for index in range(count)]
