"""The place in the data for a checkpoint that records none, as a stock one: it follows from the count of steps."""

from __future__ import annotations

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.place import Place, RankState
from dist_tiedsave.training.run import Run


def place_after(follower: Follower, epoch: int, batches: int, run: Run) -> Place:
    """`batches` of that epoch are done, at the live batch size. They may be more than a stream with no length has."""
    order, length = follower.order(), length_of(follower.loader)
    offset = batches * order.batch_size
    per_epoch = order.length or (length or 0) * order.batch_size
    record = DataRecord(
        follower.name,
        epoch=epoch,
        offset=offset,
        samples=epoch * per_epoch + offset,
        is_trained_on=True,
        is_of_batches=order.is_of_batches,
        batch_size=order.batch_size,
        shares=order.shares,
        method=order.method,
    )
    place = Place(record, RankState(passes=epoch), strict=run.strict, is_derived=length is None)
    is_random = isinstance(order.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if batches and is_random and not hasattr(order.sampler, "set_epoch"):
        place.refuse(
            "the checkpoint does not record how this epoch was shuffled",
            f"{offset} samples of a new shuffle are left out, so some are repeated in this epoch and some skipped",
        )
    return place
