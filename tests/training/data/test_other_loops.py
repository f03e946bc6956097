"""Loops of other shapes than the guide's. The oracle is the same script, run without a stop."""

import itertools
import tracemalloc

import pytest
import torch
from deepspeed.runtime.dataloader import RepeatingLoader
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.support import engines
from tests.support.loops import Rows, network, noisy_collate, shuffled, with_checkpointer
from tests.support.models import assert_same
from tests.support.ranks import run
from tests.training.data.scripts import Script, by_hand, check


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


def test_a_loader_class_is_as_it_was_once_no_checkpointer_is_left(tmp_path):
    def work(rank):
        stock = DataLoader.__iter__
        with dts.Checkpointer(tmp_path, {"model": network()}):
            assert [batch.tolist() for batch in DataLoader(Rows(2), 2)] == [[0, 1]]
        assert DataLoader.__iter__ is stock

    run(work, 1)
