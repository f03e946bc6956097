"""One save, one save that fails and one resume, for each engine and each front end. `make quick` runs these."""

import resource
import signal

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

import dist_tiedsave as dts
from dist_tiedsave.core.errors import StorageError
from tests.support import engines, trainers
from tests.support.models import assert_same, llama
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job

pytestmark = pytest.mark.smoke


def fill_the_disk():
    """From now on the kernel refuses this rank a file as large as the weights."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))


def with_accelerate(engine, folder, seed):
    live = job(engine, seed=seed, register={"folder": folder})
    return live, lambda step: live.accelerator.save_state(), live.handle.resume


def with_checkpointer(engine, folder, seed):
    live = script(engine, seed=seed)
    checkpointer = dts.Checkpointer(folder, live.state())
    return live, checkpointer.save, checkpointer.resume


def with_deepspeed(engine, folder, seed):
    live = script(engine, seed=seed)
    dts.register(live.model)
    return live, lambda step: live.model.save_checkpoint(folder), lambda: live.model.load_checkpoint(folder)


@pytest.mark.parametrize(
    ("front_end", "engine"),
    [
        (with_accelerate, "single"),
        (with_accelerate, "zero1"),
        (with_accelerate, "fsdp1"),
        (with_accelerate, "fsdp1-flat"),
        (with_checkpointer, "ddp"),
        (with_checkpointer, "fsdp2"),
        (with_deepspeed, "zero0"),
        (with_deepspeed, "zero3"),
    ],
)
def test_after_a_failed_save_a_loop_resumes_from_the_one_before(tmp_path, front_end, engine):
    def first(rank):
        live, save, _ = front_end(engine, tmp_path, seed=0)
        live.train([0])
        save(1)
        losses = live.train([1, 2])
        fill_the_disk()
        with pytest.raises(StorageError, match="File too large"):
            save(3)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        return losses

    def second(rank):
        live, _, resume = front_end(engine, tmp_path, seed=1)
        resume()
        return live.train([1, 2])

    ranks = 1 if engine == "single" else 2
    unbroken = run(first, ranks)
    assert run(second, ranks) == unbroken


def test_after_a_failed_save_trainer_resumes_from_the_one_before(tmp_path):
    class FillsTheDisk(TrainerCallback):
        def on_save(self, *_, **__):
            fill_the_disk()

    def first(rank):
        trainer = trainers.make("zero2", tmp_path, llama(0), callbacks=[FillsTheDisk()])
        with pytest.raises(StorageError, match="File too large"):
            trainer.train()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert trainer.state.global_step == trainer.args.max_steps
        dist.barrier()
        return engines.gathered(trainer.model_wrapped)

    unbroken = run(first)[0]
    assert_same(trainers.train("zero2", 2, tmp_path, seed=1, resume=True), unbroken)
