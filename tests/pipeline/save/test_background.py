"""register(background=True)."""

import subprocess
import sys
import threading

import pytest

import dist_tiedsave as dts
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.pipeline.save import phases
from tests.support import faults, models
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, optimizer_state
from tests.support.ranks import run
from tests.support.training import job


def hold_the_write():
    """The write does not begin until the returned event is set."""
    go, stock = threading.Event(), phases.write_files
    phases.write_files = lambda *args: go.wait() and stock(*args)
    return go


def several_chunks(seed):
    return models.llama(seed, vocab_size=CHUNK // 30 + 1)


@pytest.mark.parametrize(
    ("engine", "model"),
    [
        ("ddp", models.llama),
        ("zero2", models.mixtral),
        sweep("zero3", several_chunks),
        sweep("fsdp1", models.llama),
        ("fsdp2", several_chunks),
    ],
)
def test_same_bytes_from_one_writer_several_and_a_save_behind_training(tmp_path, engine, model):
    def work(rank):
        live = job(engine, model=model)
        live.train([0])
        for writers in (1, 2, "auto"):
            dts.register(live.accelerator, writers=writers, max_shard_size="30MB")
            live.accelerator.save_state(tmp_path / str(writers))
        dts.register(live.accelerator, background=True, max_shard_size="30MB")
        go = hold_the_write()
        live.accelerator.save_state(tmp_path / "background")
        unbroken = live.train([1, 2])
        assert not (tmp_path / "background/tiedsave.json").exists()
        live.accelerator.wait_for_everyone()
        go.set()
        live.accelerator.load_state(tmp_path / "background")
        assert live.train([1, 2]) == unbroken
        live.accelerator.save_state(tmp_path / "last")
        live.accelerator.end_training()
        return rank > 0 or (tmp_path / "last/tiedsave.json").exists()

    assert all(run(work, 3))
    assert digests(tmp_path / "1") == digests(tmp_path / "2")
    assert digests(tmp_path / "auto") == digests(tmp_path / "background")
    assert digests(tmp_path / "1", "model*") == digests(tmp_path / "auto", "model*")
    assert_same(optimizer_state(tmp_path / "1"), optimizer_state(tmp_path / "auto"))


@pytest.mark.parametrize(("engine", "call"), [("zero3", "save_state"), ("zero3", "load_state"), ("ddp", "load_state")])
def test_a_failure_is_raised_once_on_every_rank_at_the_next_call(tmp_path, engine, call):
    def work(rank):
        live = job(engine, register={"background": True})
        if rank == 0:
            faults.inject(phases, "write_files", "full disk")
        live.accelerator.save_state(tmp_path)
        live.train([0])
        with pytest.raises(dts.TiedSaveError, match=r"background save failed.*No space left"):
            getattr(live.accelerator, call)(tmp_path)
        live.accelerator.save_state(tmp_path)
        live.accelerator.load_state(tmp_path)

    run(work)


SCRIPT = """
import sys, time, torch, accelerate, dist_tiedsave as dts
from dist_tiedsave.pipeline.save import phases
stock = phases.write_files
phases.write_files = lambda *args: time.sleep(0.5) or (stock(*args) if sys.argv[2] == "fine" else 1 / 0)
accelerator = accelerate.Accelerator(cpu=True)
dts.register(accelerator, background=True)
accelerator.prepare(torch.nn.Linear(2, 2))
accelerator.save_state(sys.argv[1])
"""


@pytest.mark.parametrize("outcome", ["fine", "failing"])
def test_exit_waits_and_reports_a_failure_in_its_status(tmp_path, outcome):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, outcome], capture_output=True, text=True)
    assert done.returncode == (outcome == "failing") == ("background save failed" in done.stderr)
    assert (tmp_path / "tiedsave.json").exists() == (outcome == "fine")
