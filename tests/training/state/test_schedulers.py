"""Learning rates and random states after a change of world size."""

import random

import numpy
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader

from tests.support.ranks import run, warnings
from tests.support.training import job, linear_decay


def plateau(length):
    """Flat at the step that is saved, so the rate there does not tell whether it was stretched."""
    return lambda optimizer: LambdaLR(optimizer, lambda step: 1.0 if step < length / 4 else 1 - step / length)


SCHEDULES = {
    "linear": linear_decay,
    "plateau": plateau,
    "cosine": lambda length: lambda optimizer: CosineAnnealingLR(optimizer, length),
    "one cycle": lambda length: lambda optimizer: OneCycleLR(optimizer, 0.01, total_steps=length),
    "sequential": lambda n: lambda o: SequentialLR(o, [LinearLR(o, 0.1, 1, n // 4), CosineAnnealingLR(o, n)], [n // 4]),
}


def rates(path, ranks, scheduler, steps, *, load=False, batch=None):
    def work(rank):
        live = job("ddp", scheduler=scheduler)
        if batch:
            live.accelerator.prepare(DataLoader(range(99), batch_size=batch))
        if load:
            live.accelerator.load_state(path)
        found = live.rates(steps[:3])
        live.accelerator.save_state(path)
        return found + live.rates(steps[3:]), warnings

    return run(work, ranks)[0]


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_rates_are_those_of_the_unbroken_run(tmp_path, kind, scaled):
    def schedule(ranks):
        return SCHEDULES[kind](20 * ranks if scaled else 40)

    unbroken, _ = rates(tmp_path, 2, schedule(2), range(9))
    assert rates(tmp_path, 3, schedule(3), range(3, 9), load=True)[0] == pytest.approx(unbroken[3:])
    assert rates(tmp_path, 1, schedule(1), range(6, 9), load=True)[0] == pytest.approx(unbroken[6:])


def test_a_schedule_that_counts_batches_speeds_up_with_the_global_batch(tmp_path):
    rates(tmp_path, 2, linear_decay(40), range(3), batch=2)
    found, said = rates(tmp_path, 3, linear_decay(40), range(3, 6), load=True, batch=2)
    assert found == pytest.approx([0.01 * (1 - position / 40) for position in (6, 9, 12)]) and not said


def test_a_schedule_that_fits_at_neither_scale_gets_a_warning(tmp_path):
    rates(tmp_path, 2, linear_decay(40), range(3))
    assert "check the learning rate" in rates(tmp_path, 3, linear_decay(17), range(3, 6), load=True)[1][0]


def test_another_kind_of_scheduler_is_stepped_to_the_same_point(tmp_path):
    unbroken, _ = rates(tmp_path, 2, linear_decay(40), range(6))
    found, said = rates(tmp_path, 2, lambda optimizer: LinearLR(optimizer, 1, 0, 40), range(3, 6), load=True)
    assert found == pytest.approx(unbroken[3:]) and "was a LambdaLR and is now a LinearLR" in said[0]


def draws():
    return random.random(), numpy.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_new_ranks_get_distinct_reproducible_random_states(tmp_path, engine):
    def first(rank):
        job(engine).accelerator.save_state(tmp_path)
        return draws()

    def resumed(rank, seed):
        job(engine, seed=seed).accelerator.load_state(tmp_path)
        return draws()

    saved, once = run(first, 2), run(lambda rank: resumed(rank, 1), 4)
    assert once[:2] == saved and run(lambda rank: resumed(rank, 2), 4) == once
    assert len({value for rank in once[1:] for value in rank}) == 9
