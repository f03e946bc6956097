"""Loops that end an epoch without reading the loader to its end. The oracle is the same script, run without a stop."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import dist_tiedsave as dts
from tests.support.loops import Rows
from tests.training.data.scripts import check

BATCHES = 5


def shuffled():
    return DataLoader(Rows(2 * BATCHES), 2, shuffle=True)


def by_range(loader, steps):
    return (batch for _, batch in zip(range(steps), loader, strict=False))


@pytest.mark.parametrize("limited", [itertools.islice, by_range])
@pytest.mark.parametrize("per_epoch", [3, BATCHES])
def test_a_loop_that_counts_the_steps_left_in_its_epoch(tmp_path, limited, per_epoch):
    def script(live):
        loader = shuffled()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            start = checkpointer.resume()
            step = start.step
            for epoch in range(start.epoch, 4):
                for batch in limited(loader, per_epoch * (epoch + 1) - step):
                    live.train(batch)
                    step += 1
                    if live.stops(checkpointer, step):
                        return

    check(script, tmp_path, [2], [per_epoch], [per_epoch, per_epoch + 1, 2 * per_epoch, 3 * per_epoch])


@pytest.mark.parametrize(("asks", "histories"), [(True, [[1], [1, 2, 3]]), (False, [[2], [2, 3]])])
def test_a_save_after_an_epoch_that_was_broken_off_goes_on_with_the_next(tmp_path, asks, histories):
    def script(live):
        loader = shuffled()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}, every=1e-9) as checkpointer:
            for epoch in range(checkpointer.resume().epoch, 4):
                for number, batch in enumerate(loader):
                    live.train(batch)
                    if number == 2:
                        break
                if (not asks or checkpointer.due()) and live.stops(checkpointer, epoch + 1):
                    return

    check(script, tmp_path, *histories)


def test_a_loop_that_breaks_off_because_a_save_is_due_gets_the_rest_of_its_epoch(tmp_path):
    def script(live):
        loader = shuffled()
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}, every=1e-9) as checkpointer:
            start = checkpointer.resume()
            step = start.step
            for _ in range(start.epoch, 2):
                for batch in loader:
                    live.train(batch)
                    step += 1
                    if checkpointer.due() and step == live.stop:
                        break
                if checkpointer.due() and live.stops(checkpointer, step):
                    return

    check(script, tmp_path, [2], [1, 3, 7])


@pytest.mark.parametrize("per_epoch", [3, BATCHES])
def test_a_script_may_work_out_the_epoch_from_the_step(tmp_path, per_epoch):
    def script(live):
        rows = Rows(2 * BATCHES)
        loader = DataLoader(rows, 2, sampler=DistributedSampler(rows, 1, 0))
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            step = checkpointer.resume().step
            for epoch in range(step // per_epoch, 3):
                loader.sampler.set_epoch(epoch)
                for batch in loader:
                    live.train(batch)
                    step += 1
                    if live.stops(checkpointer, step):
                        return
                    if step % per_epoch == 0:
                        break

    check(script, tmp_path, [per_epoch], [2, per_epoch, 2 * per_epoch])


def test_several_looks_at_a_batch_end_no_epoch(tmp_path):
    def script(live):
        loader = DataLoader(Rows(2 * BATCHES), 2)
        with dts.Checkpointer(live.folder, {**live.state, "data": loader}) as checkpointer:
            start = checkpointer.resume()
            step = start.step
            assert torch.stack([next(iter(loader)) for _ in range(3)]).shape == (3, 2)
            for _ in range(start.epoch, 2):
                for batch in loader:
                    live.train(batch)
                    step += 1
                    if live.stops(checkpointer, step):
                        return

    check(script, tmp_path, [2], [3, 7], same_weights=False)  # each look draws a random number
