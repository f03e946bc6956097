"""Batches that wait in a script's own prefetcher come again. The oracle is the same script, run without a stop."""

import collections
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.support import engines
from tests.support.loops import Rows, Stream, noisy_collate
from tests.support.marks import sweep
from tests.support.ranks import run
from tests.training.data.scripts import Script, check


class Preloading:
    """As the prefetchers that copy to a GPU, it keeps nothing of the loader's own batch."""

    def __init__(self, loader):
        self.batches = iter(loader)
        self.preload()

    def preload(self):
        batch = next(self.batches, None)
        self.ahead = None if batch is None else batch.clone()

    def __iter__(self):
        return self

    def __next__(self):
        batch = self.ahead
        if batch is None:
            raise StopIteration
        self.preload()
        return batch


def three_ahead(loader):
    batches = iter(loader)
    ahead = collections.deque(batch.clone() for batch in itertools.islice(batches, 3))
    for batch in batches:
        ahead.append(batch.clone())
        yield ahead.popleft()
    yield from ahead


def one_behind(loader):
    earlier = None
    for batch in loader:
        if earlier is not None:
            yield earlier
        earlier = batch
    if earlier is not None:
        yield earlier


def one_copy_behind(loader):
    """As timm's, which keeps only copies and takes all batches at one line."""
    earlier = None
    for batch in loader:
        batch = batch.clone()
        if earlier is not None:
            yield earlier
        earlier = batch
    if earlier is not None:
        yield earlier


def copies_in_a_queue(loader):
    ahead = collections.deque()
    for batch in loader:
        ahead.append(batch.clone())
        if len(ahead) > 2:
            yield ahead.popleft()
    yield from ahead


def in_a_thread(loader, kind=queue.Queue):
    """The training begins once the thread has run ahead."""
    ready, is_ahead = kind(), threading.Event()

    def fetch():
        for batch in loader:
            ready.put(batch)
            if ready.qsize() >= 4:
                is_ahead.set()
                room.acquire()
        ready.put(None)
        is_ahead.set()

    room = threading.Semaphore(0)
    threading.Thread(target=fetch, daemon=True).start()
    is_ahead.wait()
    while (batch := ready.get()) is not None:
        room.release()
        yield batch


def in_an_executor(loader):
    with ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        ahead = pool.submit(next, batches, None)
        while True:
            ahead.exception()
            if (batch := ahead.result()) is None:
                return
            ahead = pool.submit(next, batches, None)
            ahead.exception()
            yield batch


def without_some(loader, skipped=(0, 2, 10)):
    return (batch for batch in loader if int(batch[0]) not in skipped)


def after_a_first_skip(loader):
    batches = iter(loader)
    while (batch := next(batches, None)) is not None:
        while batch is not None and int(batch[0]) == 0:
            batch = next(batches, None)
        if batch is not None:
            yield batch


LOADERS = {
    "shuffled": lambda: DataLoader(Rows(16), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "noisy": lambda: DataLoader(Rows(16), 2, shuffle=True, collate_fn=noisy_collate),
    "in order": lambda: DataLoader(Rows(16), 2),
    "stream": lambda: DataLoader(Stream(15), 2),
}


def by_epochs(wrap, kind, accumulation=1):
    """Each epoch ends with a line that a resume must run just once."""

    def script(live):
        loader = LOADERS[kind]()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            start = checkpointer.resume()
            count = start.step * accumulation
            for epoch in range(start.epoch, 3):
                for batch in wrap(loader):
                    live.backward(batch)
                    count += 1
                    if count % accumulation == 0:
                        live.optimizer.step()
                        live.optimizer.zero_grad()
                        if live.stops(checkpointer, count // accumulation):
                            return
                live.seen.append(f"end of {epoch}")

    return script


@pytest.mark.parametrize(
    ("wrap", "kind"),
    [
        (Preloading, "noisy"),
        sweep(Preloading, "stream"),
        (one_copy_behind, "noisy"),
        (copies_in_a_queue, "shuffled"),
        (three_ahead, "noisy"),
        sweep(three_ahead, "shuffled"),
        (in_a_thread, "shuffled"),
        sweep(in_a_thread, "stream"),
        (in_an_executor, "shuffled"),
        (lambda loader: Preloading(in_a_thread(loader)), "shuffled"),
    ],
)
def test_what_a_prefetcher_holds_comes_again(tmp_path, wrap, kind):
    check(by_epochs(wrap, kind), tmp_path, [1, 2, 6, 7, 8, 9], [5, 15], [16])


def test_a_prefetcher_with_one_line_for_all_batches_is_told_by_what_it_holds(tmp_path):
    check(by_epochs(one_behind, "noisy"), tmp_path, [2, 3, 7, 8, 9], [12])


@pytest.mark.parametrize("wrap", [Preloading, three_ahead, in_a_thread])
def test_a_prefetcher_is_told_from_an_accumulation(tmp_path, wrap):
    check(by_epochs(wrap, "shuffled", accumulation=2), tmp_path, [1, 2, 3, 4, 5], [7])


@pytest.mark.parametrize(
    "wrap", [without_some, after_a_first_skip, lambda loader: Preloading(without_some(loader, (2, 10)))]
)
def test_batches_that_a_loop_skips_do_not_come_again(tmp_path, wrap):
    check(by_epochs(wrap, "in order"), tmp_path, [2, 4, 5, 6], [3, 9])


@pytest.mark.parametrize("wrap", [Preloading, three_ahead, in_a_thread])
def test_a_prefetcher_may_read_on_into_the_next_epoch(tmp_path, wrap):
    def script(live):
        loader = LOADERS["shuffled"]()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            first = checkpointer.resume().step + 1
            batches = wrap(batch for _ in itertools.count() for batch in loader)
            for step in range(first, 20):
                live.train(next(batches))
                if live.stops(checkpointer, step):
                    return

    check(script, tmp_path, [3, 6, 7, 8, 9, 15], [16])


def test_a_thread_that_is_less_far_ahead_than_at_the_save_before_leaves_the_next_epoch_as_it_was(tmp_path):
    """At its end, torch's RandomSampler draws once more. Only the first run's thread gets there."""

    def ahead_by(count, loader):
        ready, room = queue.Queue(), threading.Semaphore(count)

        def fetch():
            for batch in (batch for _ in itertools.count() for batch in loader):
                ready.put(batch)
                room.acquire()

        threading.Thread(target=fetch, daemon=True).start()
        while True:
            while ready.qsize() <= count:
                time.sleep(0.001)
            yield ready.get()
            room.release()

    def script(live):
        loader = LOADERS["shuffled"]()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            first = checkpointer.resume().step + 1
            batches = ahead_by(7 if first == 1 else 1, loader)
            for step in range(first, 12):
                live.train(next(batches))
                if live.stops(checkpointer, step):
                    return

    check(script, tmp_path, [3, 5])


def test_a_prefetcher_around_a_prepared_loader_with_a_save_before_the_step(tmp_path):
    def script(live):
        accelerator = engines.start("single")
        handle = dts.register(accelerator, folder=live.folder)
        live.model, live.optimizer, loader = accelerator.prepare(live.model, live.optimizer, LOADERS["noisy"]())
        start = handle.resume()
        step = start.step
        for _ in range(start.epoch, 2):
            for batch in three_ahead(loader):
                if step == live.stop:
                    accelerator.save_state()
                    return
                live.train(batch)
                step += 1

    run(lambda _: check(script, tmp_path, [3, 6, 8, 9]), 1)


def test_a_prefetcher_around_a_loader_for_each_epoch(tmp_path):
    def script(live):
        with dts.Checkpointer(live.folder, live.state) as checkpointer:
            start = checkpointer.resume()
            step = start.step
            for epoch in range(start.epoch, 2):
                live.state["data"] = DataLoader(Rows(16), 2, True, generator=torch.Generator().manual_seed(epoch))
                for batch in three_ahead(live.state["data"]):
                    live.train(batch)
                    step += 1
                    if live.stops(checkpointer, step):
                        return

    check(script, tmp_path, [6, 11])


def after_a_look(loader):
    batches = iter(loader)
    yield from itertools.islice(batches, 1)
    yield from batches


def test_a_wrapper_that_hands_out_its_first_batch_apart_is_no_prefetcher(tmp_path):
    check(by_epochs(after_a_look, "in order", accumulation=2), tmp_path, [1, 2, 3])


def test_a_prefetcher_that_was_filled_before_the_resume_is_refused(tmp_path):
    by_epochs(Preloading, "in order")(Script(tmp_path, 0, 2))
    live, loader = Script(tmp_path, 0, None), LOADERS["in order"]()
    with dts.Checkpointer(tmp_path, {**live.state, "data": loader}) as checkpointer:
        batches = Preloading(loader)
        with pytest.raises(dts.MismatchError, match=r"Make the prefetcher after resume\(\)"):
            checkpointer.resume()
        del batches
        assert checkpointer.resume().step == 2


def test_a_thread_whose_batches_cannot_be_followed_is_refused(tmp_path):
    script = by_epochs(lambda loader: in_a_thread(loader, queue.SimpleQueue), "in order")
    script(Script(tmp_path, 0, 2))
    with pytest.raises(dts.MismatchError, match=r"a thread had fetched its batches.*queue\.Queue.*strict=False"):
        script(Script(tmp_path, 0, None))
