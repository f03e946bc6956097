"""What a live loader and its sampler hold of a place, out of them and back in."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.compat import loaders
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data import iterating, shuffle
from dist_tiedsave.training.data.order import Order, has_own_state, length_of
from dist_tiedsave.training.data.place import Place, RankState


def described(place: Place, loader: Any, order: Order) -> Place:
    """With what a resume compares its own loader to."""
    return place.with_record(
        length=length_of(loaders.base_of(loader).dataset) if order.method == "index" else None,
        is_of_batches=order.is_of_batches,
        batch_size=order.batch_size,
        shares=order.shares,
        method=order.method,
        readers=order.shares if order.is_per_rank else None,
    )


def present_state(loader: Any, order: Order) -> RankState:
    state = RankState()
    if (generator := shuffle.generator_of(loaders.base_of(loader))) is not None:
        state["loader_generator"] = generator.get_state()
    if (generator := shuffle.generator_of(order.sampler)) is not None:
        state["sampler_generator"] = generator.get_state()
    if type(epoch := shuffle.attributes_of(order.sampler).get("epoch")) is int:
        state["sampler_epoch"] = epoch
    if (passes := loaders.passes_of(loader)) is not None:
        state["passes"] = passes
    return state


def restore_state(loader: Any, order: Order, place: Place) -> None:
    base, state = loaders.base_of(loader), place.state
    if "passes" in state and loaders.is_prepared(loader):
        loader.set_epoch(state["passes"])
    if "sampler_epoch" in state and "epoch" in shuffle.attributes_of(order.sampler):
        order.sampler.epoch = state["sampler_epoch"]
    if "own_state" in state and not place.is_inside_epoch:
        iterating.load_state_of_ended_epoch(loader, state["own_state"])
    elif order.method == "index" and has_own_state(base) and (place.record.samples or place.is_inside_epoch):
        base.load_state_dict({})  # drops the iterator that Accelerate has made in advance
    shuffle.set_state(shuffle.generator_of(base), state.get("loader_generator"))
    shuffle.set_state(shuffle.generator_of(order.sampler), state.get("sampler_generator"))


def batches_left(loader: Any, order: Order, record: DataRecord) -> int | None:
    """Of the epoch, from that place on. None if the loader cannot tell."""
    if record.is_at_end:
        return 0
    if order.method == "index":
        return order.batches_after(record.offset)
    length = length_of(loader)
    return None if length is None else max(0, length - record.offset // order.batch_size)
