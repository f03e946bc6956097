"""Takes a loader to its place by skipping indices. No sample is loaded on the way, and no list of them is kept."""

from __future__ import annotations

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy

from dist_tiedsave.training.data import shuffle
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order, length_of
from dist_tiedsave.training.data.trail import WITNESSES
from dist_tiedsave.training.state import rng

_ITEMS_AT_A_TIME = 1 << 14


def indices(one: Pass, order: Order) -> Iterator[Any]:
    """Stands in for the sampler's items. A sampler that draws in iter() does so now, as it would without us."""
    draws_at_once = not one.is_resumed and not inspect.isgeneratorfunction(type(order.sampler).__iter__)
    return _after_leftover(one, order, _drawn(one, order, _begin(one, order) if draws_at_once else None))


def _begin(one: Pass, order: Order) -> Iterator[Any]:
    one.state["shuffle"] = shuffle.capture(order.sampler)
    items: Iterator[Any] = iter(order.sampler)
    return items


def _after_leftover(one: Pass, order: Order, drawn: Iterator[Any]) -> Iterator[Any]:
    """Drops what is left over of a batch at the place.

    `later_batches` goes on to skip whole batches, after the loader's own padding, so that at the same batch size the
    last batch is the unbroken run's.
    """
    offset, before = one.start.record.offset, one.first_position
    items = _noting(one, order, drawn)
    count = order.own_items_after(offset)
    if count is None:
        yield from itertools.islice(items, before % order.per_batch, None)
        return
    # This rank may have one item fewer than another. It makes that up as the sampler itself would.
    first = list(itertools.islice(items, 1))
    yield from itertools.islice(itertools.chain(first, items, first), before % order.per_batch, before + count)
    deque(items, maxlen=0)


def later_batches(one: Pass, order: Order, batches: Any, *, repeats_first: bool) -> Iterator[Any]:
    """Stands in for the batches of indices. With `repeats_first`, the epoch's first batch comes before the rest."""
    items, steps = iter(batches), one.first_position // order.per_batch
    if repeats_first:
        yield from list(itertools.islice(items, order.fetches))
        steps -= 1
    deque(itertools.islice(items, steps * order.fetches), maxlen=0)
    yield from items


def _drawn(one: Pass, order: Order, begun: Iterator[Any] | None) -> Iterator[Any]:
    """The sampler's items. Those that were drawn before the save are drawn again, from the generators of that time."""
    if not one.is_resumed:
        items = _begin(one, order) if begun is None else begun
        first = list(itertools.islice(items, 1))
        if 0 in one.trail.generators:  # a resume draws the order apart from the first batch
            one.trail.generators[0] = one.state["before_first_fetch"] = rng.cpu_states()
        yield from itertools.chain(first, items)
        return

    saved = one.start.state
    left = total = max(one.first_position, saved.get("drawn", 0))
    with _replaying(one, order):
        items = _begin(one, order)
        some, states = list(itertools.islice(items, min(left, _ITEMS_AT_A_TIME))), rng.cpu_states()
    while some:
        is_last, left = left <= _ITEMS_AT_A_TIME, left - len(some)
        # The generator is now past these. The next checkpoint must say so, even if the loader has asked for fewer.
        one.trail.drawn = total if is_last else total - left
        if is_last and "drawn" in saved:  # the loader may have drawn its workers' seed from that generator since
            shuffle.set_state(shuffle.generator_of(order.sampler), saved.get("sampler_generator"))
        yield from some
        if not left:
            break
        with rng.borrowed(states):
            some, states = list(itertools.islice(items, min(left, _ITEMS_AT_A_TIME))), rng.cpu_states()
    yield from items


def _replaying(one: Pass, order: Order) -> AbstractContextManager[None]:
    if saved := one.start.state.get("shuffle"):
        return shuffle.replayed(saved, order.sampler, is_of_batches=order.is_of_batches)
    return rng.borrowed(rng.cpu_states())


def _noting(one: Pass, order: Order, items: Iterator[Any]) -> Iterator[Any]:
    """Keeps the witness of the next checkpoint, and compares that of the last."""
    stride, first = (order.shares, order.share) if order.is_strided else (1, 0)
    trail, before = one.trail, one.first_position
    expected = dict(one.start.state.get("opening", {}))
    # The padding at the end depends on the number of ranks.
    padding_from = order.length if order.is_strided else None
    position = -1
    for position, item in enumerate(items):
        trail.drawn = max(trail.drawn, position + 1)
        if one.samples_before is not None:
            one.samples_before.append(one.samples_before[-1] + (length_of(item) or 1))
        in_order = first + position * stride
        is_noted = position < WITNESSES or position >= before - WITNESSES or in_order in expected
        if is_noted and (padding_from is None or in_order < padding_from) and (index := _index_of(item)) is not None:
            if position < WITNESSES:
                one.state["opening"][in_order] = index
            trail.indices.append((position, in_order, index))
            if position < before and expected.get(in_order, index) != index:
                expected.clear()
                _refuse_order(one)
        yield item
    trail.drawn = max(trail.drawn, position + 2)  # it was asked once more


def _index_of(item: Any) -> int | None:
    index = item[0] if isinstance(item, list) and item else item
    return int(index) if isinstance(index, int | numpy.integer) else None


def _refuse_order(one: Pass) -> None:
    one.start.refuse(
        "its sampler has not drawn the order that this epoch had. A sampler can do that if it draws from the global "
        "generators, from a torch.Generator in its attribute `generator`, or from a seed and its `epoch`",
        f"the first {one.start.record.offset} of the new order are left out, so up to that many samples are repeated "
        "in this epoch and as many are skipped",
        is_of_this_rank=True,
    )
