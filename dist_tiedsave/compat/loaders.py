"""The insides of torch's, torchdata's and Accelerate's data loaders."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from dist_tiedsave.compat.base import imported, loaded, need

# The modules whose code starts a data loader's workers.
STARTS_WORKERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
# The libraries whose code runs between a script and us when it prepares a loader.
MAKE_LOADERS = ("accelerate", "torch")
_TORCHDATAS_SAMPLERS = "torchdata.stateful_dataloader.sampler"
# Keys in the state_dict() of torchdata's StatefulDataLoader.
_COUNTS = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step", "_steps_since_snapshot")
_SNAPSHOTS = ("_snapshot", "_main_snapshot")


def after_worker_sets_handlers(call: Callable[[], None]) -> None:
    """Arranges for `call` to run then. Use it only in a newly forked worker, since the patch is never taken back."""
    home = imported("torch.utils.data._utils", "signal_handling")
    stock = need(home, "_set_worker_signal_handlers", library="torch")

    def set_handlers() -> None:
        stock()
        call()

    home._set_worker_signal_handlers = set_handlers


def is_prepared(loader: Any) -> bool:
    return is_dispatcher(loader) or fetches_ahead(loader)


def is_dispatcher(loader: Any) -> bool:
    """Whether rank 0 fetches every rank's batch."""
    return isinstance(loader, loaded("accelerate.data_loader", "DataLoaderDispatcher"))


def fetches_ahead(loader: Any) -> bool:
    """Whether it fetches the next batch from `base_of(loader).__iter__()` before it hands one over."""
    return isinstance(loader, loaded("accelerate.data_loader", "DataLoaderShard"))


def sets_its_state_back(loader: Any) -> bool:
    """Older releases take a batch for each other rank off a stateful loader's count. Only a dispatcher needs that."""
    if not fetches_ahead(loader):
        return False
    adapter = imported("accelerate.data_loader", "DataLoaderAdapter")
    adjusts = need(type(loader), "adjust_state_dict_for_prefetch", library="accelerate")
    return adjusts is adapter.adjust_state_dict_for_prefetch


def is_batch_shard(sampler: Any) -> bool:
    """Whether it goes through all batches of its `batch_sampler`, and gives this rank's."""
    return isinstance(sampler, loaded("accelerate.data_loader", "BatchSamplerShard"))


def base_of(loader: Any) -> Any:
    """The loader that has the sampler and the workers."""
    return need(loader, "base_dataloader", library="accelerate") if is_prepared(loader) else loader


def iterates_as_usual(loader: Any) -> bool:
    """Whether each pass takes its indices from the sampler, as a subclass with its own __iter__ need not."""
    known: tuple[Any, ...] = loader_classes()
    return is_prepared(loader) or any(type(loader).__iter__ is kind.__iter__ for kind in known)


def is_strided(sampler: Any) -> bool:
    """Whether it gives every n-th sample of one order, as a DistributedSampler does."""
    known: tuple[Any, ...] = (DistributedSampler, *loaded(_TORCHDATAS_SAMPLERS, "StatefulDistributedSampler"))
    return any(type(sampler).__iter__ is kind.__iter__ for kind in known)


def is_torchdatas(sampler: Any) -> bool:
    return type(sampler).__module__ == _TORCHDATAS_SAMPLERS


def loader_classes() -> tuple[type, ...]:
    """Those that define how a loader is iterated."""
    return (DataLoader, *loaded("torchdata.stateful_dataloader", "StatefulDataLoader"))


def draws_its_own_seed(loader: Any, sampler: Any) -> bool:
    """Accelerate and torchdata seed a sampler's generator from the global one, as the loader is made."""
    return is_prepared(loader) or (is_torchdatas(sampler) and loader.generator is None)


def is_out_of_order(loader: Any) -> bool:
    """Whether its workers' batches come as they get ready. torch has had the option since 2.6."""
    return bool(loader.num_workers > 1 and not need(loader, "in_order", library="torch"))


def samples_behind(batches: Any) -> Iterator[Any]:
    """The stream's own iterator, from which an iterator with no workers takes the samples of its batches."""
    samples: Iterator[Any] = need(need(batches, "_dataset_fetcher", library="torch"), "dataset_iter", library="torch")
    return samples


def set_collate_function(batches: Any, collate: Callable[[Any], Any]) -> None:
    """For an iterator with no workers."""
    need(batches, "_dataset_fetcher", library="torch").collate_fn = collate


def unused_iterators(loader: Any) -> list[Any]:
    """Those that were made of `loader` and have given no batch. The loader itself keeps no list of them."""
    kind = imported("torch.utils.data.dataloader", "_BaseDataLoaderIter")
    sampler, own = need(loader, "_index_sampler", library="torch"), need(loader, "_iterator", library="torch")
    found = [value for value in gc.get_objects() if issubclass(type(value), kind) and value is not own]
    return [one for one in found if vars(one).get("_index_sampler") is sampler and vars(one).get("_num_yielded") == 0]


def has_shuffle_buffer(dataset: Any) -> bool:
    """A stream of the `datasets` library leaves that buffer out of its state."""
    if not isinstance(dataset, loaded("datasets.iterable_dataset", "IterableDataset")):
        return False
    buffered = imported("datasets.iterable_dataset", "BufferShuffledExamplesIterable")
    stages = [need(dataset, "_ex_iterable", library="datasets")]
    for stage in stages:  # each wraps one other stage, or several, or is a source
        stages += [vars(stage)["ex_iterable"]] if "ex_iterable" in vars(stage) else vars(stage).get("ex_iterables", [])
    return any(isinstance(stage, buffered) for stage in stages)


def forget_loaded_state(dataset: Any) -> None:
    """A stream of the `datasets` library would begin each later pass at the state that was loaded into it."""
    if isinstance(dataset, loaded("datasets.iterable_dataset", "IterableDataset")):
        dataset.load_state_dict({})


def watch_queue(queue: Any, on_put: Callable[[], Any], on_get: Callable[[Any, Any], None]) -> Callable[[], None]:
    """What `on_put` returns for an item of a queue.Queue comes to `on_get` with that item. Returns what undoes it.

    Both are called under the queue's lock. An item that is there already comes with None.
    """
    kind, reference = type(queue), weakref.ref(queue)
    # The thread may fetch from two loaders. The class's own are not bound, which would keep the queue's items alive.
    stock_put = vars(queue).get("_put") or (lambda item: kind._put(reference(), item))
    stock_get = vars(queue).get("_get") or (lambda: kind._get(reference()))

    def put(item: Any) -> None:
        notes.append(on_put())
        stock_put(item)

    def get() -> Any:
        item = stock_get()
        on_get(notes.popleft() if notes else None, item)
        return item

    def undo() -> None:
        if (live := reference()) is not None:
            with live.mutex:
                for name, ours in (("_put", put), ("_get", get)):
                    if vars(live).get(name) is ours:
                        delattr(live, name)

    with queue.mutex:
        notes: deque[Any] = deque([None] * queue._qsize())
        queue._put, queue._get = put, get
    return undo


def starts_workers_as_usual(loader: Any) -> bool:
    return type(loader)._get_iterator is need(DataLoader, "_get_iterator", library="torch")


def passes_of(loader: Any) -> int | None:
    """The epoch that a prepared loader gives its sampler at the next pass."""
    return int(need(loader, "iteration", library="accelerate")) if is_prepared(loader) else None


def has_handed_over_all(loader: Any) -> bool:
    """Only a prepared loader knows this before it is asked for one more batch."""
    return is_prepared(loader) and bool(need(loader, "end_of_dataloader", library="accelerate"))


def has_torchdatas_state(loader: Any) -> bool:
    kinds = loaded("torchdata.stateful_dataloader", "StatefulDataLoader")
    return any(getattr(type(loader), "state_dict", None) is kind.state_dict for kind in kinds)


def batch_counts(state: Any) -> dict[str, Any]:
    """The counts of batches in such a state, by key. The loader may read that many again to get back to its place."""
    if not isinstance(state, dict):
        return {}
    counts = {key: state[key] for key in _COUNTS if key in state}
    for key in _SNAPSHOTS:
        counts |= batch_counts(state.get(key))
    return counts
