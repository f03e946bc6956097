"""The loaders' places, into a checkpoint and out of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dist_tiedsave.compat.loaders import base_of
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.format.malformed import decoding
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import saved_through
from dist_tiedsave.storage import disk
from dist_tiedsave.training.data import rank_file
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.resume.checks.loader import check_own_state
from dist_tiedsave.training.run import Run
from dist_tiedsave.transfer.job_store import world


def rank_files(places: Sequence[Place], run: Run) -> dict[str, bytes]:
    """This rank's file, if it has anything to keep."""
    states = {place.record.name: place.state for place in places if place.state}
    if not states:
        return {}
    return {rank_file.name_of(world()[0]): rank_file.encode(states, refuses_objects=not run.front_end.has_stock_save)}


def saved_places(state: RunState, files: Path, run: Run) -> dict[Follower, Place]:
    """The place for each loader that has one, with a warning where it is not exact. Nothing live changes."""
    rank, ranks = world()
    has_own = _has_own_file(state, files)
    states = rank_states(state, files, run)
    places = {}
    for follower, record in _records(state, run).items():
        own = states.get(record.name, RankState())
        if not has_own or "rng" in run.fresh:
            own.pop("before_fetch", None)
        place, fault = _fitted(Place(record, own), follower, is_on_same_ranks=state.ranks == ranks)
        places[follower] = place
        if fault and rank == 0:
            logger.warning("The data loader %r, in epoch %d: %s", follower.name, record.epoch, fault)
    return places


def rank_states(state: RunState, files: Path, run: Run) -> dict[str, RankState]:
    """From this rank's file, or else rank 0's. Refuses one that is malformed, or would run code. Local."""
    records = _records(state, run)
    path = _file_to_read(state, files)
    if not records or not disk.exists(path):
        return {}
    sources = [part for follower in records for part in (base_of(follower.loader).dataset, follower.order().sampler)]
    states = rank_file.read(path, state, sources)
    with decoding(path):
        for follower, record in records.items():
            if "own_state" in states.get(record.name, {}) and follower.order().method == "own state":
                check_own_state(states[record.name]["own_state"], record, base_of(follower.loader))
    return states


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


def _fitted(place: Place, follower: Follower, *, is_on_same_ranks: bool) -> tuple[Place, str | None]:
    """The place as the live loader can take it, and what is then repeated or skipped."""
    record, order, state = place.record, follower.order(), place.state
    if order.method != "own state":
        state.pop("own_state", None)
    if not record.offset or record.is_at_end:
        return place, None
    done = f"{record.offset} {'batches' if record.is_of_batches else 'samples'}"
    length = length_of(base_of(follower.loader).dataset)
    is_same_batch = record.batch_size == order.batch_size and is_on_same_ranks

    if record.is_of_batches != order.is_of_batches or (record.length is not None and record.length != length):
        change = "its sampler has changed" if record.length == length else f"it has {length} rows, not {record.length}"
        fault = f"{change}. The epoch begins again, and may repeat the {done} that were done."
        return Place(msgspec.structs.replace(record, offset=0)), fault

    if "own_state" in state:
        if is_same_batch:
            return place, None
        return place, (
            f"its own state is from other ranks or another batch size (a global batch of {record.batch_size}, and now "
            f"{order.batch_size}). Unless it allows for that, up to the {done} that were done are repeated, and some "
            "of the rest are skipped."
        )

    if order.method != "index":
        repeated = record.offset % order.batch_size
        fault = f"it has no index and no state of its own, so the {done} that were done are read again and dropped."
        if is_same_batch:
            return place, f"{fault} If it gives them in another order than before, some are repeated and some skipped."
        return Place(_moved_back(record, repeated), state), (
            f"{fault} With another global batch, {repeated} of them are repeated. If it divides its data among ranks "
            "or workers, more are repeated and some are skipped."
        )

    if "shuffle" not in state:
        return place, f"its order was not recorded. If it shuffles, up to {done} are repeated and as many skipped."
    if record.shares != order.shares and order.shares > 1 and not order.is_strided:
        return place, (
            f"each rank has an order of its own, and there are {order.shares} ranks and not {record.shares}. Up to "
            f"{done} are repeated and as many skipped. A DistributedSampler holds on any number of ranks."
        )
    if (
        record.is_of_batches
        and not is_same_batch
        and state["shuffle"]["settings"].get("batch_size") != getattr(order.sampler, "batch_size", None)
    ):
        return place, f"its sampler makes batches of another size, and skips {done}. Some are repeated or skipped."
    return place, None


def _moved_back(record: DataRecord, count: int) -> DataRecord:
    return msgspec.structs.replace(record, offset=record.offset - count, samples=record.samples - count)
