"""Whether a live loader can take a saved place exactly. What only its batches can tell is left to the witness.

| since the save                  | the place is exact if                                                        |
|---------------------------------|------------------------------------------------------------------------------|
| nothing has changed             | its workers keep their order                                                 |
| the dataset's length            | the save was between two epochs, as for all the rest                         |
| the number of ranks             | one order is shared among them, or they all read alike, or draw at random    |
| the batch size                  | the loader skips by index, or reads a stream in this process                 |
| the size of a sampler's batches | never                                                                        |
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler, WeightedRandomSampler

from dist_tiedsave.compat import loaders
from dist_tiedsave.training.data import shuffle
from dist_tiedsave.training.data.order import Order, has_own_state, length_of
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.transfer.job_store import world

_OF_THE_EPOCH = ("has_begun", "shuffle", "stream", "own_state", "dataset_state", "worker_states", "state_at")
_WITNESS = ("opening", "digests", "earlier_digests")
_FETCHED_AHEAD = ("drawn", "before_fetches", "before_fetch")


def fitted(place: Place, loader: Any, order: Order) -> Place:
    """The place as the live loader can take it. Raises MismatchError if that is not exact, and it has to be."""
    base, place = loaders.base_of(loader), _without_flaws(place)
    if not has_own_state(base):
        place = place.without("own_state")
    if place.record.batch_size != order.batch_size or place.is_from_other_ranks:
        place = place.without(*_FETCHED_AHEAD)
    if not place.record.offset:
        return place.without(*_OF_THE_EPOCH) if place.is_inside_epoch and place.is_from_other_ranks else place

    record = place.record
    done = f"{record.offset} {'batches' if record.is_of_batches else 'samples'}"
    length = length_of(base.dataset)
    if record.is_at_end:
        is_same = record.length in (None, length) and record.shares == order.shares
        return place if is_same else place.without(*_WITNESS)
    if record.shares != order.shares and _draws_with_replacement(order):
        # Any draw is as good as the saved one. Whole batches leave each rank as many as a whole epoch would.
        offset = record.offset - record.offset % order.batch_size
        return place.with_record(offset=offset).without(*_WITNESS, *_OF_THE_EPOCH)
    if record.is_of_batches != order.is_of_batches or record.length not in (None, length):
        change = f"it has {length} rows, not {record.length}" if record.length != length else "its sampler has changed"
        if record.shares != order.shares:
            change += f", on {order.shares} ranks that each have their own and not on {record.shares}"
        place.refuse(change, f"the epoch begins again, and may repeat the {done} that were done")
        return place.with_record(offset=0).without(*_OF_THE_EPOCH, *_WITNESS, *_FETCHED_AHEAD)

    if record.readers == 1 and record.shares != order.shares:
        place = _as_one_order(place, order)
    if loaders.is_dispatcher(loader) and world()[0] > 0:
        place = replace(place, state={"shuffle": shuffle.capture(order.sampler), **place.state})  # it has drawn none
    if cause := _misfit(place, base, order):
        place.refuse(cause, f"up to {done} are repeated in this epoch, and as many are skipped")
        return _nearest(place, order)
    return place


def _without_flaws(place: Place) -> Place:
    """Refuses a place that was known to be inexact when it was saved."""
    if place.state.get("has_unknown_lead"):
        place.refuse(
            "a thread had fetched its batches, and nothing told which of them were trained on. Have the thread "
            "pass them on through a queue.Queue or a Future, or give the loader workers instead",
            "the batches that the thread had fetched ahead are skipped",
        )
    if place.state.get("has_lost_gradients"):
        place.refuse(
            "the last epoch had ended inside a gradient accumulation, and a checkpoint has no gradients. One that was "
            "saved at the end of a step resumes exactly",
            "the batches since the last step are not trained on",
        )
    return place.without("has_unknown_lead", "has_lost_gradients")


def _draws_with_replacement(order: Order) -> bool:
    return isinstance(order.sampler, RandomSampler | WeightedRandomSampler) and order.sampler.replacement


def _as_one_order(place: Place, order: Order) -> Place:
    """All ranks read alike, so what one of them had read is the order."""
    record, shares = place.record, order.shares if order.is_per_rank else 1
    return place.with_record(
        offset=record.offset // record.shares * shares,
        samples=record.samples // record.shares * shares,
        batch_size=record.batch_size // record.shares * shares,
        shares=order.shares,
        readers=None,
    )


def _misfit(place: Place, base: Any, order: Order) -> str | None:
    record, state = place.record, place.state
    if loaders.is_out_of_order(base):
        return "with in_order=False, nothing tells which batches were trained on"
    if record.shares != order.shares and (order.is_per_rank or record.readers):
        return (
            f"each rank has an order of its own, and there are {order.shares} such ranks and not {record.shares}. "
            "A DistributedSampler holds on any number of ranks, and so does a loader that Accelerate dispatches"
        )
    has_other_batches = record.batch_size != order.batch_size
    if order.method != "index":
        if has_other_batches and not _can_skip_samples(base, order):
            return f"it skips whole batches, and its global batch was {record.batch_size}, not {order.batch_size}"
        return None
    if "shuffle" not in state:
        is_known = isinstance(order.sampler, SequentialSampler) or hasattr(order.sampler, "set_epoch")
        return None if is_known or ("own_state" in state and not has_other_batches) else "its order was not recorded"
    saved_size = state["shuffle"]["settings"].get("batch_size")
    if record.is_of_batches and saved_size != getattr(order.sampler, "batch_size", saved_size):
        return "its sampler makes batches of another size"
    return None


def _can_skip_samples(base: Any, order: Order) -> bool:
    """Whether the samples come in the same order at any batch size."""
    is_stream = isinstance(base.dataset, IterableDataset) and base.batch_sampler is not None
    is_cut_by_batches = hasattr(base.dataset, "num_processes")  # Accelerate deals each batch's samples out to the ranks
    return is_stream and base.num_workers == 0 and order.iterates_as_usual and not is_cut_by_batches


def _nearest(place: Place, order: Order) -> Place:
    place = place.without(*_WITNESS, *_FETCHED_AHEAD)
    if order.method == "index":
        return place
    record, repeated = place.record, place.record.offset % order.batch_size
    place = place.with_record(offset=record.offset - repeated, samples=record.samples - repeated)
    return place.without("own_state", "dataset_state", "worker_states", "state_at")
