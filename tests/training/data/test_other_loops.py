"""Loops of other shapes than the guide's. The oracle is the same script, run without a stop."""

import itertools
import json
import signal
import time
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.dataloader import RepeatingLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_tiedsave as dts
from tests.support import engines
from tests.support.loops import Rows, Stream, network, noisy_collate, shuffled, with_checkpointer
from tests.support.models import assert_same
from tests.support.ranks import run


class Script:
    """`train` takes one batch. A script is a function of this, and returns at its `stop`."""

    def __init__(self, folder, seed, stop):
        torch.manual_seed(seed)
        self.folder, self.stop, self.model, self.seen = folder, stop, network(), []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, 0.9)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def backward(self, batch):
        self.seen.append(batch.long().tolist())
        self.model(batch.float()[:, None] / 10).square().mean().backward()

    def train(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stops(self, checkpointer, step):
        if step == self.stop:
            checkpointer.save(step)
        return step == self.stop


def check(script, folder, *histories, same_weights=True):
    def once(folder, seed, stop):
        live = Script(folder, seed, stop)
        script(live)
        return live

    unbroken = once(folder / "unbroken", 0, None)
    for number, stops in enumerate(histories):
        parts = [once(folder / str(number), seed, stop) for seed, stop in enumerate([*stops, None])]
        assert [batch for part in parts for batch in part.seen] == unbroken.seen, stops
        if same_weights:
            assert_same(parts[-1].model.state_dict(), unbroken.model.state_dict())


def last_and_best(live):
    state = {**live.state, "data": DataLoader(Rows(12), 3, shuffle=True)}
    last, best = dts.Checkpointer(live.folder / "last", state), dts.Checkpointer(live.folder / "best", state)
    start = last.resume()
    best.resume()
    step = start.step
    for _ in range(start.epoch, 3):
        for batch in state["data"]:
            live.train(batch)
            step += 1
            if live.stops(last, step):
                return


def repeating(live, *, made_first):
    loader = DataLoader(Rows(12), 3, shuffle=True)
    batches = RepeatingLoader(loader) if made_first else None
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    batches = batches or RepeatingLoader(loader)
    for step in range(checkpointer.resume().step + 1, 12):
        live.train(next(batches))
        if live.stops(checkpointer, step):
            return


def made_each_epoch(live):
    checkpointer = dts.Checkpointer(live.folder, live.state)
    start = checkpointer.resume()
    step = start.step
    for epoch in range(start.epoch, 3):
        live.state["data"] = DataLoader(Rows(12), 3, shuffle=True, generator=torch.Generator().manual_seed(epoch))
        for batch in live.state["data"]:
            live.train(batch)
            step += 1
            if live.stops(checkpointer, step):
                return


def saving_before_the_step(live):
    loader = DataLoader(Rows(12), 3, shuffle=True, collate_fn=noisy_collate)
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    start = checkpointer.resume()
    step = start.step
    for _ in range(start.epoch, 3):
        for batch in loader:
            if live.stops(checkpointer, step):
                return
            live.train(batch)
            step += 1


def accumulating_over_epochs(live):
    loader = DataLoader(Rows(6), 3, shuffle=True)
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    start = checkpointer.resume()
    count = start.step * 5
    for _ in range(start.epoch, 30):
        for batch in loader:
            live.backward(batch)
            count += 1
            if count % 5 == 0:
                live.optimizer.step()
                live.optimizer.zero_grad()
                if live.stops(checkpointer, count // 5):
                    return


def by_hand(live, batch, *, through_data):
    """As SAM and a captured graph do, this steps without the optimizer's hooks."""
    live.backward(batch)
    with torch.no_grad():
        for param in live.model.parameters():
            (param.data if through_data else param).sub_(param.grad, alpha=0.05)
            param.grad.data.zero_()


def without_hooks(live, *, warm_up, through_data):
    loader = DataLoader(Rows(12), 3, shuffle=True)
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    start = checkpointer.resume()
    step = start.step
    for _ in range(start.epoch, 4):
        for batch in loader:
            if step < warm_up:
                live.train(batch)
            else:
                by_hand(live, batch, through_data=through_data)
            step += 1
            if live.stops(checkpointer, step):
                return


SCRIPTS = {
    "last and best": last_and_best,
    "RepeatingLoader": lambda live: repeating(live, made_first=False),
    "RepeatingLoader before the Checkpointer": lambda live: repeating(live, made_first=True),
    "a loader for each epoch": made_each_epoch,
    "a save before the step": saving_before_the_step,
    "an accumulation longer than an epoch": accumulating_over_epochs,
    "SAM": lambda live: without_hooks(live, warm_up=0, through_data=False),
    "a graph": lambda live: without_hooks(live, warm_up=0, through_data=True),
    "a graph after a warm-up": lambda live: without_hooks(live, warm_up=2, through_data=True),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_checkpointer_resumes_exactly(tmp_path, name):
    check(SCRIPTS[name], tmp_path, [1], [4], [5, 6], [2, 3, 10])


def test_a_save_before_the_step_may_come_again_right_after_the_resume(tmp_path):
    check(saving_before_the_step, tmp_path, [0, 0, 1], [5, 5, 6])


def prepared_late(live, *, each_epoch):
    accelerator = engines.start("single")
    handle = dts.register(accelerator, folder=live.folder)
    live.model, live.optimizer = accelerator.prepare(live.model, live.optimizer)
    start, loader = handle.resume(), None
    step = start.step
    for _ in range(start.epoch, 3):
        if each_epoch or loader is None:
            loader = accelerator.prepare(DataLoader(Rows(12), 3, shuffle=True))
        for batch in loader:
            live.train(batch)
            step += 1
            if step == live.stop:
                accelerator.save_state()
                return
        list(accelerator.prepare(DataLoader(Rows(5), 3)))


def test_accelerate_resumes_a_loader_that_is_prepared_late_or_for_each_epoch(tmp_path):
    def work(rank):
        for each in (False, True):
            check(lambda live, each=each: prepared_late(live, each_epoch=each), tmp_path / str(each), [4], [6, 8, 10])

    run(work, 1)


def own_shares(live, make):
    loader = make(dist.get_rank())
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    batches = (batch for _ in itertools.count() for batch in loader)
    for step in range(checkpointer.resume().step + 1, 12):
        live.train(next(batches))
        if live.stops(checkpointer, step):
            return


def test_ranks_with_shares_of_unequal_length_each_get_their_own_place(tmp_path):
    shares = {
        "rows": lambda rank: DataLoader(list(range(47))[rank::2], 4, shuffle=True),
        "streams": lambda rank: DataLoader(Stream(9 + 13 * rank, first=9 * rank), 2),
    }

    def work(rank):
        dist.init_process_group("gloo")
        for name, make in shares.items():
            # The ranks' models go their own ways here, and a checkpoint has rank 0's.
            check(lambda live, make=make: own_shares(live, make), tmp_path / name, [3], [6, 8], same_weights=False)

    run(work)
    for name, make in shares.items():
        with pytest.raises(dts.MismatchError, match="each rank has an order of its own"):
            dts.Checkpointer(tmp_path / name / "0", {"model": network(), "data": make(0)}).resume()


def test_ranks_that_read_alike_count_once(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        with_checkpointer(tmp_path, lambda: DataLoader(Rows(24), 4)).run(1, stop=2)

    run(work)
    rest = with_checkpointer(tmp_path, lambda: DataLoader(Rows(24), 4)).run(1)
    assert (rest.start.samples, rest.seen[0]) == (8, list(range(8, 24)))


def test_the_place_of_a_stock_checkpoint_follows_from_its_step(tmp_path):
    def adam_loop(make):
        accelerator, model = engines.start("single"), network()
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()), make())

    def work(rank):
        accelerator, model, optimizer, loader = adam_loop(lambda: DataLoader(Rows(15), 3))
        for batch in itertools.islice((batch for _ in range(3) for batch in loader), 12):
            accelerator.backward(model(batch.float()[:, None]).sum())
            optimizer.step()
        accelerator.save_state(tmp_path / "stock")

        accelerator, _, _, loader = adam_loop(lambda: DataLoader(Rows(15), 3))
        start = dts.register(accelerator).resume(tmp_path / "stock")
        assert (start.step, start.epoch, start.samples) == (12, 2, 36)
        assert [row for batch in loader for row in batch.tolist()] == list(range(6, 15))

        accelerator, model, _, _ = adam_loop(shuffled(15, 3))
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(dts.MismatchError, match="does not record how this epoch was shuffled"):
            dts.register(accelerator).resume(tmp_path / "stock")
        assert_same(model.state_dict(), before)

    run(work, 1)


@pytest.mark.parametrize("stop", [2, 6])
def test_itertools_cycle_is_refused(tmp_path, stop):
    def cycling(live):
        loader = DataLoader(Rows(12), 3, shuffle=True)
        checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
        for step, batch in enumerate(itertools.cycle(loader), checkpointer.resume().step + 1):
            live.train(batch)
            if live.stops(checkpointer, step):
                return

    cycling(Script(tmp_path, 0, stop))
    with pytest.raises(dts.MismatchError, match=r"itertools\.cycle keeps the batches"):
        cycling(Script(tmp_path, 0, stop + 1))


def test_workers_that_may_overtake_each_other_are_refused_before_anything_is_loaded(tmp_path):
    def make():
        return DataLoader(Rows(12), 3, num_workers=2, in_order=False)

    with_checkpointer(tmp_path, make).run(1, stop=2)
    rest = with_checkpointer(tmp_path, make, seed=1)
    before = {name: value.clone() for name, value in rest.model.state_dict().items()}
    with pytest.raises(dts.MismatchError, match="in_order=False"):
        rest.handle.resume()
    assert_same(rest.model.state_dict(), before)


class Unseeded(IterableDataset):
    def __iter__(self):
        return (time.perf_counter_ns() % 10**6 / 10**6 for _ in range(12))


def test_a_stream_that_is_random_by_design_goes_on(tmp_path, caplog):
    with_checkpointer(tmp_path, lambda: DataLoader(Unseeded(), 3)).run(1, stop=3)
    assert len(with_checkpointer(tmp_path, lambda: DataLoader(Unseeded(), 3)).run(1).seen[0]) == 3
    assert "random by design" in caplog.text


@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("shuffle_buffer", [None, 2])
def test_a_datasets_stream_takes_its_own_state_where_the_witness_agrees(
    tmp_path, monkeypatch, loader_class, shuffle_buffer
):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("dist_tiedsave.training.data.fetches._SHARE_OF_TIME", 1e9)
    read = []

    def rows(shards):
        for row in (row for shard in shards for row in range(shard * 10, shard * 10 + 10)):
            read.append(row)
            yield {"row": row}

    def make():
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(12))})
        stream = stream.shuffle(seed=1, buffer_size=shuffle_buffer) if shuffle_buffer else stream
        return loader_class(stream, 4, collate_fn=lambda rows: noisy_collate([row["row"] for row in rows]))

    def train(folder, seed=0, stop=None):
        loop = with_checkpointer(folder, make, seed=seed)
        loop.optimizer.param_groups[0]["lr"] = 1e-4
        return loop.run(2, stop=stop)

    unbroken, first = train(tmp_path / "unbroken"), train(tmp_path, stop=15)
    read.clear()
    rest = train(tmp_path, seed=1)
    assert {0: first.seen[0] + rest.seen[0], 1: rest.seen[1]} == unbroken.seen
    assert_same(rest.weights(), unbroken.weights())
    if not shuffle_buffer:
        assert read[0] == 40  # the start of the shard in which the witness begins


def test_skipping_indices_keeps_no_list_of_them(tmp_path):
    def make():
        return DataLoader(range(400_000), 1000, collate_fn=lambda rows: torch.tensor(rows[:1]))

    first = with_checkpointer(tmp_path, make)
    for _ in itertools.islice(first.loader, 300):
        first.optimizer.step()
    first.save(300)
    rest = with_checkpointer(tmp_path, make)
    rest.handle.resume()
    tracemalloc.start()
    try:
        assert next(iter(rest.loader)).tolist() == [300_000]
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_the_generator_that_stands_in_for_a_loaders_is_of_the_default_device(tmp_path, monkeypatch):
    devices, stock = [], torch.Generator

    class Noting(stock):
        def __new__(cls, *device):
            devices.extend(device)
            return stock()

    with_checkpointer(tmp_path, lambda: DataLoader(Rows(9), 3)).run(1, stop=1)
    rest = with_checkpointer(tmp_path, lambda: DataLoader(Rows(9), 3))
    rest.handle.resume()
    monkeypatch.setattr(torch, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "Generator", Noting)
    iter(rest.loader)
    assert torch.device("cuda") in devices


def replacing_the_optimizer(live, batch, step):
    if step == 2:
        live.optimizer = live.state["optimizer"] = torch.optim.SGD(live.model.parameters(), 0.01, 0.9)
    live.train(batch)


@pytest.mark.parametrize(
    "train",
    [
        replacing_the_optimizer,
        lambda live, batch, step: by_hand(live, batch, through_data=False),
        lambda live, batch, step: live.train(batch) if step < 2 else by_hand(live, batch, through_data=True),
    ],
    ids=["a new optimizer", "SAM", "a graph"],
)
def test_a_signal_ends_in_a_checkpoint_at_the_right_place(tmp_path, train):
    live = Script(tmp_path, 0, None)
    live.state["data"] = DataLoader(Rows(200), 2)
    with dts.Checkpointer(tmp_path, live.state, signals=["SIGUSR1"]) as checkpointer, pytest.raises(SystemExit):
        for step, batch in enumerate(live.state["data"], start=1):
            train(live, batch, step)
            if step == 5:
                signal.raise_signal(signal.SIGUSR1)
            if checkpointer.due():
                checkpointer.save(step)
    (manifest,) = tmp_path.glob("*/tiedsave.json")
    assert json.loads(manifest.read_text())["state"]["data"][0]["samples"] == 2 * len(live.seen)


def test_a_loader_class_is_as_it_was_once_no_checkpointer_is_left(tmp_path):
    def work(rank):
        stock = DataLoader.__iter__
        with dts.Checkpointer(tmp_path, {"model": network()}):
            assert [batch.tolist() for batch in DataLoader(Rows(2), 2)] == [[0, 1]]
        assert DataLoader.__iter__ is stock

    run(work, 1)
