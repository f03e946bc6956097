"""Learning rates and random states after a change of world size."""

import itertools
import random

import numpy
import pytest
import torch
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.support.marks import sweep
from tests.support.models import TiedNet, assert_same, weights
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
    "chained": lambda n: lambda o: ChainedScheduler([LinearLR(o, 0.1, 1, n // 4), LinearLR(o, 1, 0.1, n)]),
    "functions in stages": lambda n: lambda o: SequentialLR(o, [linear_decay(n // 2)(o), linear_decay(n)(o)], [n // 4]),
}


def rates_on_this_rank(path, scheduler, steps, *, load=False, batch=None, **options):
    live = job("ddp", model=TiedNet, scheduler=scheduler, register=options)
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


def test_a_schedule_that_fits_at_neither_scale_is_refused_and_each_way_on_works(tmp_path):
    def first(rank):
        for name in ("refused", "strict", "lr", "cosine"):
            rates_on_this_rank(tmp_path / name, SCHEDULES["cosine" if name == "cosine" else "linear"](40), range(3))
        rates_on_this_rank(tmp_path / "samples", linear_decay(40), range(3), batch=2)

    def resumed(name, schedule=None, **options):
        return rates_on_this_rank(tmp_path / name, schedule or linear_decay(17), range(3, 6), load=True, **options)

    def second(rank):
        live = job("ddp", model=TiedNet, seed=1, scheduler=linear_decay(17))
        with pytest.raises(dts.MismatchError, match=r'at either scale.*fresh=\["lr"\].*strict=False'):
            live.accelerator.load_state(tmp_path / "refused")
        assert_same(live.weights(), weights(TiedNet(1)))
        unbroken = live.rates(range(6))[3:]
        assert resumed("lr", fresh=["lr"]) == pytest.approx(unbroken)
        cosine = SCHEDULES["cosine"](60)
        unbroken = job("ddp", model=TiedNet, scheduler=cosine).rates(range(6))[3:]
        assert resumed("cosine", cosine, fresh=["lr"]) == pytest.approx(unbroken)

        from_saved_position = pytest.approx([0.01 * (1 - position / 17) for position in (9, 12)])
        assert resumed("samples", batch=2)[1:] == from_saved_position
        assert resumed("strict", strict=False)[1:] == from_saved_position
        return warnings

    run(first, 2)
    assert "may differ from the uninterrupted run's" in run(second, 3)[0][-1]


@pytest.mark.parametrize("is_stretched", [True, sweep(False)])
def test_a_checkpointer_goes_on_with_the_rates_that_accelerate_had_on_two_ranks(tmp_path, is_stretched):
    def first(rank):
        return {kind: rates_on_this_rank(tmp_path / kind, make(20), range(9)) for kind, make in SCHEDULES.items()}

    def resumed(kind, path):
        model = TiedNet()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = SCHEDULES[kind](10 if is_stretched else 20)(optimizer)
        checkpointer = dts.Checkpointer(tmp_path / f"{kind}-on", {"m": model, "o": optimizer, "s": scheduler})
        step, found = checkpointer.resume(path).step, []
        for _ in range(3):
            found.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        checkpointer.save(step + 3)
        return found

    for kind, unbroken in run(first, 2)[0].items():
        if is_stretched and kind == "functions in stages":
            continue  # its milestone, 5 of 20, has no half
        assert resumed(kind, tmp_path / kind) + resumed(kind, None) == pytest.approx(unbroken[3:]), kind


def test_a_checkpointer_does_not_speed_up_a_scheduler_that_accelerate_still_steps(tmp_path):
    def work(rank):
        cosine = SCHEDULES["cosine"](20)
        unbroken = rates_on_this_rank(tmp_path / "first", cosine, range(6))
        live = job("ddp", model=TiedNet, scheduler=cosine, register=None)
        state = {"m": live.model, "o": live.optimizer.optimizer, "s": live.scheduler.scheduler}
        dts.Checkpointer(tmp_path / "on", state).resume(tmp_path / "first")
        assert live.rates(range(3, 6)) == pytest.approx(unbroken[3:])

    run(work, 2)


def test_a_stock_checkpoint_that_does_not_tell_the_position_is_refused(tmp_path):
    def first(rank):
        live = job("ddp", model=TiedNet, scheduler=plateau(40), register=None)
        live.train(range(3))
        live.accelerator.save_state(tmp_path / "stock")

    def resumed(**options):
        model = TiedNet()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = plateau(26)(optimizer)
        dts.Checkpointer(tmp_path / "on", {"m": model, "o": optimizer, "s": scheduler}, **options).resume(
            tmp_path / "stock"
        )
        return scheduler.last_epoch

    run(first, 2)
    with pytest.raises(dts.MismatchError, match="does not tell whether the script stretches"):
        resumed()
    assert resumed(strict=False) == resumed(fresh=["lr"]) == 3


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_accelerates_own_load_on_other_ranks_keeps_the_rates_or_is_refused_first(tmp_path, optimizer):
    def start(schedule, **options):
        return job(
            "ddp", model=TiedNet, optimizer=lambda m: optimizer(m.parameters(), 0.01), scheduler=schedule, **options
        )

    def unbroken(rank):
        found = {}
        for kind in ("linear", "plateau"):
            live = start(SCHEDULES[kind](52), register=None)
            live.train(range(3))
            live.accelerator.save_state(tmp_path / kind)
            found[kind] = live.rates(range(3, 9))
        return found

    def resumed(rank):
        live = start(plateau(26), seed=1)
        before = weights(live.model)
        with pytest.raises(dts.MismatchError, match="does not tell whether the script stretches"):
            live.accelerator.load_state(tmp_path / "plateau")
        assert_same(weights(live.model), before)
        found = {}
        for kind, options in [("linear", {}), ("plateau", {"fresh": ["lr"]})]:
            live = start(SCHEDULES[kind](26), register=options)
            live.accelerator.load_state(tmp_path / kind)
            found[kind] = live.rates(range(3, 9))
        return found

    expected, found = run(unbroken, 2)[0], run(resumed, 1)[0]
    assert found == {kind: pytest.approx(rates) for kind, rates in expected.items()}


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
