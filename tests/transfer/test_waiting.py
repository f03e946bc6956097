"""A rank that is late or slow is waited for, and one that is stuck is named."""

import os
import pickle
import shutil
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.core.options import Options
from dist_tiedsave.transfer import connections
from dist_tiedsave.transfer.team import meet, team_of_one
from tests.support import faults
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.training import job


def rank_0_is_late(rank, seconds):
    """The other rank's clock moves on by `seconds` while it waits. Rank 0 comes after that."""
    store, clock = dist.distributed_c10d._get_default_store(), time.monotonic

    def jump():
        time.monotonic = lambda: clock() + seconds
        time.sleep(0.5)
        store.set("jumped", "")

    if rank == 0:
        store.wait(["jumped"])
        store.delete_key("jumped")
    else:
        threading.Timer(1, jump).start()


@pytest.mark.parametrize("engine", [sweep("ddp"), "zero3"])
def test_by_default_a_late_rank_0_is_waited_for_as_long_as_the_job_would(tmp_path, engine):
    def work(rank):
        live = job(engine)
        live.train([0])
        saved, state = live.weights(), torch.get_rng_state()
        rank_0_is_late(rank, 500)
        live.accelerator.save_state(tmp_path / "state")
        live.train([1])
        torch.manual_seed(5)
        live.accelerator.load_state(tmp_path / "state")
        assert_same(live.weights(), saved)
        assert torch.equal(torch.get_rng_state(), state)
        rank_0_is_late(rank, 500)
        dts.save_model(live.model, tmp_path / "model")
        return saved, list(warnings)

    (saved, _), (_, said) = run(work)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "model")), saved)
    if engine == "zero3":
        assert len(said) == 1 and "Rank 0 did not reach save_state within 300 s" in said[0]
    else:
        assert not (tmp_path / "state/tiedsave.rank1.json").exists()  # which a rank leaves that missed the commit


@pytest.mark.parametrize(("options", "limit"), [({}, 700), ({"timeout": 300.0}, 300)])
def test_an_absent_rank_is_named_after_the_timeout_given_or_else_the_jobs(tmp_path, options, limit):
    def work(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=700))
        if rank == 1:
            clock, began = time.monotonic, time.monotonic()
            time.monotonic = lambda: began + 1000 * (clock() - began)
            with pytest.raises(dts.RankError, match=f"Rank 0 did not reach load_model within {limit} s"):
                dts.load_model(llama(), tmp_path, **options)

    run(work)


def test_the_default_timeout_is_still_the_default_after_a_pickle():
    assert type(pickle.loads(pickle.dumps(Options())).timeout) is type(Options().timeout)
    assert Options().timeout == 300


def test_a_slow_flush_or_clean_up_is_progress(tmp_path):
    def work(rank):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        live = job("zero3", project_config=project)
        live.accelerator.save_state()
        dts.register(live.accelerator, timeout=1)
        faults.strike = lambda kind: time.sleep(2.5)

        def flushing(ending):
            stock, struck = os.fsync, []

            def slow(descriptor):
                if not struck and os.readlink(f"/proc/self/fd/{descriptor}").endswith(ending):
                    struck.append(True)
                    time.sleep(2.5)
                stock(descriptor)

            os.fsync = slow
            return struck

        if rank == 0:
            (tmp_path / "checkpoints/checkpoint_1/.tiedsave").mkdir(parents=True)
            slow = [flushing(ending) for ending in (".safetensors", ".pkl", "tiedsave.json")]
            slow.append(faults.inject(shutil, "rmtree", "slow", (tmp_path / "checkpoints/checkpoint_1").exists))
            slow.append(faults.inject(shutil, "rmtree", "slow", lambda: not list(tmp_path.rglob("*_0/tiedsave.json"))))
        dist.barrier()
        live.accelerator.save_state()
        assert rank == 1 or all(slow)

    run(work)
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


def test_foreign_reads_are_progress_until_the_jobs_own_timeout(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        dist.barrier()
        with team_of_one(1).foreign_reads():
            time.sleep(2.5 * rank)
        connections._LEAST_SECONDS = 2  # a wait may outlast the time that was allowed for connecting
        with meet("load", "", 1, alone=False) as team:
            with team.foreign_reads():
                time.sleep(0 if rank else 3)
            assert team.xor([1 << rank]) == [3]
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        with (
            pytest.raises(dts.RankError, match="Rank 1 died, or made no progress for 1 s"),
            meet("load", "", 1, alone=False) as team,
            team.foreign_reads(),
        ):
            deadline = time.monotonic() + 6
            while rank == 1 and not (tmp_path / "raised").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        (tmp_path / "raised").touch()

    run(work)
