"""How a data loader goes through its data, in terms that do not depend on the batch size or the number of ranks.

An epoch is one *order* of samples. Each step trains on the next global batch of it, so a run's place in the epoch is
one number, its *offset*. Where a sampler makes whole batches, the order and the offset are of those.

| the loader                         | a rank's sampler gives          | shares |
|------------------------------------|---------------------------------|--------|
| is prepared by Accelerate          | the whole order                 | 1      |
| has a DistributedSampler           | every n-th sample, from its own | n      |
| is any other, on n ranks           | a part that we know nothing of  | n      |
"""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from dist_tiedsave.compat import loaders
from dist_tiedsave.format.data_record import Method
from dist_tiedsave.transfer.job_store import world


@dataclass(frozen=True)
class Order:
    method: Method
    # The sampler is this attribute of `owner`.
    owner: Any
    attribute: str
    sampler: Any
    is_of_batches: bool
    # How many of the sampler's items go into each batch that the script gets.
    per_batch: int
    drop_last: bool
    shares: int
    share: int
    # How many of the base loader's batches make up one that the script gets. A dispatcher fetches for every rank.
    fetches: int = 1
    # Whether the loader's __iter__ is torch's, torchdata's or Accelerate's.
    iterates_as_usual: bool = True

    @property
    def per_fetch(self) -> int:
        return self.per_batch // self.fetches

    @property
    def is_per_rank(self) -> bool:
        """Whether each rank reads a part of its own, of which nothing proves how it lies in a whole."""
        return self.shares > 1 and not self.is_strided

    @property
    def batch_size(self) -> int:
        """Over all ranks."""
        return self.per_batch * self.shares

    @property
    def is_strided(self) -> bool:
        return loaders.is_strided(self.sampler)

    @property
    def length(self) -> int | None:
        """Without the padding that makes the ranks' shares equal."""
        own = length_of(self.sampler)
        if own is None:
            return None
        return min(own * self.shares, len(self.sampler.dataset)) if self.is_strided else own * self.shares

    def own_offset(self, offset: int) -> int:
        """How many of this rank's items come before `offset`."""
        if self.is_strided:
            return _divided_up(offset - self.share, self.shares)
        return offset // self.shares

    def own_items_after(self, offset: int) -> int | None:
        """The same on all ranks, since they have to take equally many steps. None where that needs no care."""
        if not self.is_strided or offset % self.shares == 0:
            return None
        left = len(self.sampler.dataset) - offset
        return left // self.shares if self.sampler.drop_last else _divided_up(left, self.shares)

    def batches_after(self, offset: int) -> int | None:
        length = self.length
        if length is None or offset > length:
            return None  # an endless sampler may have a nominal length
        items = self.own_items_after(offset)
        if items is None:
            items = _divided_up(length - offset, self.shares)
        return items // self.per_batch if self.drop_last else _divided_up(items, self.per_batch)


def order_of(loader: Any, *, iterates_as_usual: bool) -> Order:
    base = loaders.base_of(loader)
    rank, ranks = world()
    # How many of the base loader's batches make up one step's, on all ranks together.
    batches = fetches = 1 if not loaders.is_dispatcher(loader) or loader.split_batches else ranks
    shares = 1 if loaders.is_prepared(loader) else ranks

    owner, attribute = base, index_attribute(base)
    sampler = getattr(owner, attribute)
    if loaders.is_batch_shard(sampler):
        batches = 1 if sampler.split_batches else sampler.num_processes
        owner, attribute, sampler = sampler, "batch_sampler", sampler.batch_sampler
    drop_last = getattr(sampler, "drop_last", False) is True
    is_of_batches, size = attribute == "batch_sampler" or isinstance(sampler, BatchSampler), 1
    is_torchs = type(sampler).__iter__ is BatchSampler.__iter__
    if is_torchs or (isinstance(sampler, BatchSampler) and base.batch_size and has_own_state(base)):
        is_of_batches, size = False, sampler.batch_size
        owner, attribute, sampler = sampler, "sampler", sampler.sampler
    elif not is_of_batches:
        drop_last = False  # a loader that makes no batches drops none

    is_stream = isinstance(base.dataset, IterableDataset)
    if is_stream and loaders.fetches_ahead(loader):
        shares = getattr(base.dataset, "num_processes", ranks)
    if loaders.is_strided(sampler):
        shares, rank = sampler.num_replicas, sampler.rank

    method: Method = "index" if iterates_as_usual and not is_stream else "reading"
    # An index is exact wherever the order can be drawn again. A stateful loader's own state may lose the shuffle.
    has_hidden_state = has_own_state(base.dataset) or (has_own_state(sampler) and not loaders.is_torchdatas(sampler))
    if has_own_state(base) and (method != "index" or has_hidden_state):
        method = "own state"
    per_batch, share = size * batches, rank % shares
    return Order(
        method,
        owner,
        attribute,
        sampler,
        is_of_batches,
        per_batch,
        drop_last,
        shares,
        share,
        fetches,
        iterates_as_usual,
    )


def index_attribute(base: Any) -> str:
    """The attribute from which a torch loader takes what to fetch for each batch."""
    return "sampler" if base.batch_sampler is None else "batch_sampler"


def has_own_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def length_of(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):  # a wrapper has the method, and what it wraps has no length
        return None


def _divided_up(number: int, by: int) -> int:
    return -(-number // by)
