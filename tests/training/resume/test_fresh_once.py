"""A job with `fresh=` that is requeued goes on as one that never was."""

import shutil

import pytest

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.loops import shuffled, with_accelerate, with_checkpointer
from tests.support.models import assert_same, weights
from tests.support.ranks import run
from tests.support.training import job

FRESH = ["optimizer", "data", "rng", "lr"]
DATA = shuffled(12, 2)


def checkpointer(folder, **options):
    return with_checkpointer(folder, DATA, **options)


def accelerate(folder, **options):
    return with_accelerate("single", folder, DATA, register=options)


@pytest.mark.parametrize("start", [checkpointer, accelerate])
def test_a_requeued_loop_is_not_reset_again(tmp_path, start):
    def work(rank):
        start(tmp_path / "a").run(2, stop=2)
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        unbroken = start(tmp_path / "a", fresh=FRESH).run(2).weights()
        for stop in (4, 5):
            start(tmp_path / "b", fresh=FRESH).run(2, stop=stop)
        assert_same(start(tmp_path / "b", fresh=FRESH).run(2).weights(), unbroken)

    run(work, 1)


def test_a_job_that_began_with_no_checkpoint_is_not_reset_either(tmp_path, caplog):
    unbroken = checkpointer(tmp_path / "a").run(2).weights()
    checkpointer(tmp_path / "b", fresh=FRESH).run(2, stop=3)
    assert_same(checkpointer(tmp_path / "b", fresh=FRESH).run(2).weights(), unbroken)
    assert "fresh=['data', 'optimizer', 'rng'], so that is not applied again" in caplog.text


@pytest.mark.parametrize(("folder", "fresh"), [("b", ["optimizer"]), ("a", ["optimizer", "rng"])])
def test_another_folder_or_another_fresh_applies_again(tmp_path, folder, fresh):
    checkpointer(tmp_path / "a", fresh=["optimizer"]).run(2, stop=3)
    loop = checkpointer(tmp_path / folder, fresh=fresh)
    assert loop.handle.resume(tmp_path / "a/checkpoint-3").step == 3 and not loop.optimizer.state


def test_a_script_that_names_its_checkpoints_is_reset_once(tmp_path):
    def work(rank):
        live = job("single")
        live.train([0])
        live.accelerator.save_state(tmp_path / "first")
        dts.register(live.accelerator, fresh=["optimizer"])
        live.accelerator.load_state(tmp_path / "first")
        live.train([1])
        live.accelerator.save_state(tmp_path / "second")
        requeued = job("single", seed=1, register={"fresh": ["optimizer"]})
        requeued.accelerator.load_state(tmp_path / "second")
        assert requeued.train([2, 3]) == live.train([2, 3])

    run(work, 1)


def test_a_requeued_trainer_is_not_reset_again(tmp_path):
    def train(resume, **options):
        trainer = trainers.make("single", tmp_path, trainers.noisy(0), save_steps=1, **options)
        trainer.train(resume and str(tmp_path / resume))
        return weights(trainer.model)

    def work(rank):
        train(None)
        unbroken = train("checkpoint-2", register={"fresh": FRESH})
        assert_same(train("checkpoint-4", register={"fresh": FRESH}), unbroken)

    run(work, 1)
