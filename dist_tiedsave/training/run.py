"""The live objects that a front end hands over."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.core.names import numbered
from dist_tiedsave.engines.optimizer import is_optimizer
from dist_tiedsave.format.run_state import FrontEnd, Names
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.state.schedulers import Schedule

# Reads one of the host's pickles.
Unpickle = Callable[[Path], Any]


@dataclass(frozen=True)
class Run:
    front_end: FrontEnd
    models: Sequence[nn.Module]
    # None where a load is to leave them as they are.
    optimizers: Sequence[Any] | None
    schedules: Sequence[Schedule] | None
    # The engine that has files of its own, such as "DeepSpeed ZeRO-2" or "FSDP2"; otherwise PLAIN.
    engine: str
    # Samples per optimizer step over all ranks, if the data loaders tell.
    batch_size: int | None = None
    scaler: Any = None
    # Anything else with state_dict() and load_state_dict(), by name.
    objects: Mapping[str, Any] = field(default_factory=dict)
    # What the script calls its models, optimizers and schedulers, if it names them.
    names: Names | None = None
    loaders: Sequence[Follower] = ()
    # The options of a resume.
    fresh: frozenset[str] = frozenset()
    strict: bool = True

    @property
    def fresh_models(self) -> set[int]:
        return {number for number, name in enumerate(self.names.models if self.names else ()) if name in self.fresh}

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

    @property
    def has_stock_save(self) -> bool:
        """Whether the front end has a host whose own save the lower rungs can call."""
        return self.front_end != "checkpointer"

    @property
    def may_pickle(self) -> bool:
        """A host pickles whatever it is given, and so must we in its place."""
        return self.has_stock_save

    @property
    def unpickles_objects_in_full(self) -> bool:
        """Accelerate does so for what is given to register_for_checkpointing, and DeepSpeed for its client_state."""
        return self.front_end in ("accelerate", "deepspeed")

    def real_optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self.optimizers or () if is_optimizer(optimizer)]


def model_folders(count: int) -> list[str]:
    """The first model is at the checkpoint's root."""
    return [numbered("model", index) if index else "" for index in range(count)]
