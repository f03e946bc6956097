"""A checkpoint of each of the four front ends, resumed by each."""

import functools
import os

import pytest
import torch
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.scripts import LENGTH, adamw, mean_over_ranks, script
from tests.support.training import batch, job, linear_decay

SAVED = 3
BEFORE, AFTER = range(SAVED), range(SAVED, LENGTH)
NAME = f"checkpoint-{SAVED}"


def through_accelerate(engine, out, resume):
    # Accelerate steps a scheduler once for each rank, so its scripts make the schedule that much longer.
    length = LENGTH * int(os.environ["WORLD_SIZE"])
    live = job(engine, seed=1 if resume else 0, optimizer=adamw, scheduler=linear_decay(length))
    if resume:
        live.accelerator.load_state(resume)
    else:
        live.train(BEFORE)
        live.accelerator.save_state(out / NAME)
    return live.train(AFTER)


class InOrder(Trainer):
    """Takes the batches of the other loops, and notes their losses."""

    losses = ()

    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, **_):
        loss = model(input_ids=inputs["input_ids"], labels=inputs["labels"])["loss"]
        self.losses += (mean_over_ranks(loss),)
        return loss


class Counting(TrainerCallback, ExportableState):
    """Trainer expects the state of such a callback in any checkpoint that it has resumed."""

    def state(self):
        return {"args": {}, "attributes": {}}


def through_trainer(engine, out, resume):
    rows = [{"input_ids": row, "labels": row} for step in range(LENGTH) for row in batch(step)["input_ids"].tolist()]
    options = {"max_steps": LENGTH, "warmup_steps": 0, "callbacks": [Counting()]}
    trainer = trainers.make(engine, out, llama(1 if resume else 0), cls=InOrder, rows=rows, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert (out / f"checkpoint-{2 * SAVED}").is_dir()  # it still saves as often as its arguments say
    assert len(trainer.losses) == (len(AFTER) if resume else LENGTH)
    return list(trainer.losses[-len(AFTER) :])


def through_checkpointer(engine, out, resume):
    live = script(engine, seed=1 if resume else 0)
    checkpointer = dts.Checkpointer(out, live.state())
    if resume:
        assert checkpointer.resume(resume).step == SAVED
    else:
        live.train(BEFORE)
        checkpointer.save(SAVED)
    return live.train(AFTER)


def through_deepspeed(engine, out, resume):
    live = script(engine, seed=1 if resume else 0)
    dts.register(live.model)
    if resume:
        live.model.load_checkpoint(resume.parent, resume.name)
        assert live.model.global_steps == SAVED
    else:
        live.train(BEFORE)
        live.model.save_checkpoint(out, NAME)
    return live.train(AFTER)


# Each front end's loop, with the engine and ranks on which it saves, and those on which it takes another's checkpoint.
FRONT_ENDS = {
    "accelerate": (through_accelerate, ("zero1", 2), ("fsdp1", 3)),
    "trainer": (through_trainer, ("ddp", 2), ("zero3", 3)),
    "checkpointer": (through_checkpointer, ("fsdp2", 2), ("single", 1)),
    "deepspeed": (through_deepspeed, ("zero3", 2), ("zero2", 3)),
}


def losses(loop, engine, ranks, out, resume=None):
    return run(lambda rank: loop(engine, out, resume), ranks)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A front end's checkpoint, and the losses with which its run went on."""

    @functools.cache
    def by(name):
        loop, set_up, _ = FRONT_ENDS[name]
        out = tmp_path_factory.mktemp(name)
        return out / NAME, losses(loop, *set_up, out)

    return by


@pytest.mark.parametrize("target", FRONT_ENDS)
@pytest.mark.parametrize("source", FRONT_ENDS)
def test_each_front_end_resumes_the_checkpoint_of_each(tmp_path, saved, source, target):
    checkpoint, unbroken = saved(source)
    loop, same, other = FRONT_ENDS[target]
    if source == target:
        assert losses(loop, *same, tmp_path, checkpoint) == unbroken
    else:
        assert losses(loop, *other, tmp_path, checkpoint) == pytest.approx(unbroken, abs=1e-5)


def test_on_the_same_engine_and_ranks_another_front_end_is_bit_identical(tmp_path, saved):
    checkpoint, unbroken = saved("deepspeed")
    for loop in (through_accelerate, through_trainer, through_checkpointer):
        assert losses(loop, "zero3", 2, tmp_path / loop.__name__, checkpoint) == unbroken, loop.__name__


def test_the_scheduler_tells_the_step_where_neither_accelerate_nor_the_optimizer_counts_it(tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    def first(rank):
        live = job("ddp", optimizer=sgd, scheduler=linear_decay(2 * LENGTH))
        live.train(BEFORE)
        live.accelerator.save_state(tmp_path / NAME)

    run(first)
    assert run(lambda rank: dts.Checkpointer(tmp_path, script("single", optimizer=sgd).state()).resume().step, 1) == [3]


def test_control_with_the_weights_alone_fails_the_comparison(saved):
    checkpoint, unbroken = saved("checkpointer")

    def weights_alone(rank):
        live = script("single", seed=1)
        dts.load_model(live.model, checkpoint)
        return live.train(AFTER)

    found = run(weights_alone, 1)[0]
    assert found[0] == pytest.approx(unbroken[0], abs=1e-5)
    assert found != pytest.approx(unbroken, abs=1e-3)
