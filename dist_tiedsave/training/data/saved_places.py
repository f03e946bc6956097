"""The loaders' places, into a checkpoint and out of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dist_tiedsave.compat.loaders import base_of
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.format.malformed import decoding
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import saved_through
from dist_tiedsave.storage import disk
from dist_tiedsave.training.data import rank_file
from dist_tiedsave.training.data.fitting import fitted
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.resume.checks.loader import check_own_state
from dist_tiedsave.training.run import Run
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team

# The key of a place that the first loader to arrive takes, whatever its name.
ANY_NAME = ""


def rank_files(places: Sequence[Place], run: Run) -> dict[str, bytes]:
    """This rank's file, if it has anything to keep."""
    states = {place.record.name: place.state for place in places if place.state}
    if not states:
        return {}
    return {rank_file.name_of(world()[0]): rank_file.encode(states, refuses_objects=not run.front_end.has_stock_save)}


def records_of(team: Team, places: Sequence[Place]) -> list[DataRecord]:
    """For the manifest, with the number of different parts that the ranks have read. Collective."""
    records = [place.record for place in places]
    if team.size == 1:
        return records
    own = {place.record.name: place.state.get("digests", (None, None))[1] for place in places if place.record.readers}
    alike = team.decide(own, _read_alike)
    return [msgspec.structs.replace(record, readers=1) if record.name in alike else record for record in records]


def _read_alike(of_ranks: list[dict[str, int | None]]) -> set[str]:
    """The loaders whose last batch was the same on all ranks."""
    first = {name: digest for name, digest in of_ranks[0].items() if digest is not None}
    return {name for name, digest in first.items() if all(other.get(name) == digest for other in of_ranks)}


def saved_places(state: RunState, files: Path, run: Run, *, only_epoch: bool = False) -> dict[Follower, Place]:
    """The place for each loader that has one. Refuses one that would not be exact. Nothing live changes.

    With `only_epoch`, a place inside an epoch is that epoch's start.
    """
    records = _records(state, run)
    places = _read_places(state, files, run, list(records.values()), list(records))
    for follower, record in records.items():
        if follower.track.has_filled_prefetcher and record.samples:
            places[record.name].refuse(
                "a prefetcher has already taken its first batches. Make the prefetcher after resume()",
                "those batches are trained on once more",
            )
    if only_epoch:
        places = {name: one if one.record.is_at_end else one.with_record(offset=0) for name, one in places.items()}
    return {
        follower: fitted(places[record.name], follower.loader, follower.order()) for follower, record in records.items()
    }


def waiting_places(state: RunState, files: Path, run: Run) -> dict[str, Place]:
    """The places of loaders that the run does not have yet, by the name under which one will take its own."""
    if "data" in run.fresh:
        return {}
    if saved_through(state) is run.front_end:
        present = {follower.name for follower in run.loaders} | run.fresh
        return _read_places(state, files, run, [record for record in state.data if record.name not in present], [])
    if run.loaders or state.training_data is None:
        return {}
    return {ANY_NAME: _read_places(state, files, run, [state.training_data], [])[state.training_data.name]}


def _read_places(
    state: RunState, files: Path, run: Run, records: list[DataRecord], followers: list[Follower]
) -> dict[str, Place]:
    """From this rank's file, or else rank 0's. Refuses one that is malformed, or would run code. Local."""
    rank, ranks = world()
    path, states = _file_to_read(state, files), {}
    if records and disk.exists(path):
        sources = [part for one in followers for part in (base_of(one.loader).dataset, one.order().sampler)]
        states = rank_file.read(path, state, sources)
    with decoding(path):
        for follower, record in zip(followers, records, strict=False):
            if "own_state" in states.get(record.name, {}):
                check_own_state(states[record.name]["own_state"], record, base_of(follower.loader))

    places = {}
    for record in records:
        place = Place(
            record,
            states.get(record.name, RankState(passes=record.epoch)),
            run.strict,
            is_from_other_ranks=state.ranks != ranks,
        )
        if _has_own_file(state, files):
            place = place.with_record(**place.state.get("record", {}))
        elif rank > 0 and record.readers != 1 and (record.readers or record.method != "index"):
            # Rank 0 has saved alone. This rank has taken as many batches, and of its data we know no more.
            place = place.with_record(length=None).without(
                "opening", "digests", "earlier_digests", "own_state", "dataset_state", "worker_states"
            )
        if not _has_own_file(state, files) or "rng" in run.fresh:
            place = place.without("before_fetch", "before_fetches")
        places[record.name] = place
    return places


def check_rank_file(state: RunState, files: Path, dataset: Any) -> None:
    """For a front end that has not made its loader yet. Local."""
    if disk.exists(path := _file_to_read(state, files)):
        rank_file.read(path, state, [dataset])


def _has_own_file(state: RunState, files: Path) -> bool:
    rank, ranks = world()
    return state.ranks == ranks and disk.exists(files / rank_file.name_of(rank))


def _file_to_read(state: RunState, files: Path) -> Path:
    return files / rank_file.name_of(world()[0] if _has_own_file(state, files) else 0)


def _records(state: RunState, run: Run) -> dict[Follower, DataRecord]:
    """Of the loaders that are to go back to a saved place."""
    wanted = [follower for follower in run.loaders if not run.fresh & {"data", follower.name}]
    return {follower: record for follower in wanted if (record := _record_for(follower, state, run))}


def _record_for(follower: Follower, state: RunState, run: Run) -> DataRecord | None:
    """Each front end has its own names for loaders. Across them, the first loader gets the place of the training."""
    if saved_through(state) is run.front_end:
        return next((record for record in state.data if record.name == follower.name), None)
    return state.training_data if follower is run.loaders[0] else None
