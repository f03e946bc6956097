"""Finds the place of each of a run's data loaders in a checkpoint, and takes them there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.training.data.derived import place_after
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.data.saved_places import saved_places, waiting_places
from dist_tiedsave.training.run import Run
from dist_tiedsave.transfer.job_store import world


@dataclass(frozen=True)
class Places:
    of_loaders: dict[Follower, Place] = field(default_factory=dict)
    # By the name of a loader that the script has not made yet.
    waiting: dict[str, Place] = field(default_factory=dict)
    # Set if the checkpoint records no place, and the training's follows from its step.
    derived: DataRecord | None = None

    def move_loaders(self, run: Run) -> None:
        for follower in run.loaders:
            if follower in self.of_loaders:
                follower.go_to(self.of_loaders[follower])
            else:
                follower.start_anew()
        if run.waiting_places is not None:
            run.waiting_places.clear()
            run.waiting_places.update(self.waiting)


def places_in(state: RunState | None, files: Path, run: Run, progress: Callable[[], tuple[int | None, int]]) -> Places:
    """Refuses a loader that cannot take its place. Nothing live changes.

    `progress` gives the steps that were done, if the checkpoint tells, and the ranks that did them. It is collective.
    """
    if "data" in run.fresh or run.waiting_places is None:
        return Places()
    if state and state.data:
        if world()[0] == 0:
            _mention_epochs(state)
        return Places(saved_places(state, files, run), waiting_places(state, files, run))
    followers = [follower for follower in run.loaders if follower.name not in run.fresh]
    if not followers:
        return Places()
    # Nothing tells which loader was trained on. One for evaluation is usually the shorter.
    follower = max(followers, key=lambda follower: length_of(follower.loader) or math.inf)
    place = _derived_place(follower, run, *progress())
    return Places({follower: place}, derived=place.record) if place else Places()


def _derived_place(follower: Follower, run: Run, steps: int | None, saved_ranks: int) -> Place | None:
    if steps == 0:
        return None
    if steps is None:
        cause = "nor how many steps were done"
    elif run.accumulation is None:
        cause = "and nothing tells how many batches a step took"
    elif saved_ranks != world()[1]:
        cause = f"nor the batch size that its {saved_ranks} ranks had"
    else:
        length = length_of(follower.loader)
        epoch, steps = divmod(steps, math.ceil(length / run.accumulation)) if length else (0, steps)
        return place_after(follower, epoch, steps * run.accumulation, run)
    Place(DataRecord(follower.name), strict=run.strict).refuse(
        f"the checkpoint does not record a place in the data, {cause}",
        "it starts from epoch 0, and repeats what was trained on",
    )
    return None


def _mention_epochs(state: RunState) -> None:
    trained = [record for record in state.data if record.is_trained_on]
    if len({record.epoch for record in trained}) > 1:
        logger.warning(
            "Several data loaders were read between optimizer steps, and they are in different epochs: %s. Each goes "
            "on from its own place. The Position is that of the first, so put first the one whose epochs you count.",
            abbreviate([f"{record.name!r} in {record.epoch}" for record in trained]),
        )
