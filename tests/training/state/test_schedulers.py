"""Learning rates and random states after a change of world size."""

import itertools
import random

import numpy
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader

from tests.support.models import TiedNet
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


def rates_on_this_rank(path, scheduler, steps, *, load=False, batch=None):
    live = job("ddp", model=TiedNet, scheduler=scheduler)
    if batch:
        live.accelerator.prepare(DataLoader(range(99), batch_size=batch))
    if load:
        live.accelerator.load_state(path)
    found = live.rates(steps[:3])
    live.accelerator.save_state(path)
    return found + live.rates(steps[3:])


def rates(path, ranks, scheduler, steps, **options):
    return run(lambda rank: (rates_on_this_rank(path, scheduler, steps, **options), warnings), ranks)[0]


CASES = list(itertools.product(SCHEDULES, [True, False]))


@pytest.fixture(scope="module")
def rates_by_ranks(tmp_path_factory):
    """Each case begins on two ranks, goes on from step 3 on three, and from step 6 on one. All share the ranks."""
    folder = tmp_path_factory.mktemp("rates")

    def every_case(ranks, first_step):
        found = {}
        for kind, scaled in CASES:
            schedule = SCHEDULES[kind](20 * ranks if scaled else 40)
            path, steps = folder / f"{kind}-{scaled}", range(first_step, 9)
            found[kind, scaled] = rates_on_this_rank(path, schedule, steps, load=first_step > 0)
        return found

    return {
        2: run(lambda rank: every_case(2, 0), 2)[0],
        3: run(lambda rank: every_case(3, 3), 3)[0],
        1: run(lambda rank: every_case(1, 6), 1)[0],
    }


@pytest.mark.parametrize(("kind", "scaled"), CASES)
def test_the_rates_are_those_of_the_unbroken_run(rates_by_ranks, kind, scaled):
    unbroken = rates_by_ranks[2][kind, scaled]
    assert rates_by_ranks[3][kind, scaled] == pytest.approx(unbroken[3:])
    assert rates_by_ranks[1][kind, scaled] == pytest.approx(unbroken[6:])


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
        job(engine, model=TiedNet).accelerator.save_state(tmp_path)
        return draws()

    def resumed(rank, seed):
        job(engine, model=TiedNet, seed=seed).accelerator.load_state(tmp_path)
        return draws()

    saved, once = run(first, 2), run(lambda rank: resumed(rank, 1), 4)
    assert once[:2] == saved and run(lambda rank: resumed(rank, 2), 4) == once
    assert len({value for rank in once[1:] for value in rank}) == 9
