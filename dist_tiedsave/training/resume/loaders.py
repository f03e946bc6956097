"""Takes a run's data loaders to their saved places."""

from __future__ import annotations

from pathlib import Path

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.training.data.saved_places import saved_places
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run
from dist_tiedsave.transfer.job_store import world


def position_loaders(found: Resumable, files: Path, run: Run) -> None:
    places = saved_places(found.state, files, run) if found.state else {}
    for follower in run.loaders:
        if follower in places:
            follower.go_to(places[follower])
        else:
            follower.start_anew()
    if world()[0] > 0 or "data" in run.fresh:
        return
    if not places and any(follower.name not in run.fresh for follower in run.loaders):
        logger.warning(
            "%s does not record a place in the data, so the loaders start from epoch 0 and repeat what was trained on.",
            found.path,
        )
    elif found.state:
        _warn_of_other_loaders(found.state, {place.record.name for place in places.values()} | run.fresh)


def _warn_of_other_loaders(state: RunState, placed: set[str]) -> None:
    trained = [record for record in state.data if record.is_trained_on]
    if absent := [repr(record.name) for record in trained if record.name not in placed]:
        logger.warning(
            "The run was trained on the data loader %s, which this one does not have yet. A loader that is made after "
            "resume() begins at the start of its data. Make each one before it, and once for all epochs.",
            abbreviate(absent),
        )
    elif len({record.epoch for record in trained}) > 1:
        logger.warning(
            "Several data loaders were read between optimizer steps, and they are in different epochs: %s. Each goes "
            "on from its own place. The Position is that of the first, so put first the one whose epochs you count.",
            ", ".join(f"{record.name!r} in {record.epoch}" for record in trained),
        )
