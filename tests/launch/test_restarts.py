"""A restarted job finds in its store all that the dead attempt left there."""

import functools
import json
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.training.save import saver
from dist_tiedsave.transfer import job_store
from tests.support import faults
from tests.support.launchers import ROOT, launch
from tests.support.marks import sweep
from tests.support.models import assert_same, stock_model, weights
from tests.support.ranks import KILLED, free_port, run
from tests.support.restarts import renew_torchs_own_keys
from tests.support.training import job


@pytest.mark.launch
def test_torchrun_resumes_at_its_first_restart_whenever_a_rank_is_killed(tmp_path):
    kills = [("zero3", phase, culprit) for phase in ("arrival", *faults.PHASES) for culprit in (1, 0)]
    kills += [("ddp", "arrival", 1), ("ddp", "write", 0)]
    torchrun = [sys.executable, "-m", "tests.support.restarts", "--start-method", "fork", "--run-path"]
    options = ["--nproc-per-node", 2, "--max-restarts", len(kills), "--master-addr", "127.0.0.1"]
    script = [ROOT / "tests/launch/killed_job.py", tmp_path, json.dumps([*kills, ("ddp", None, None)])]
    launch(*torchrun, *options, "--master-port", free_port(), *script)

    assert not list(tmp_path.glob("*-survived"))
    for attempt, (_, phase, _) in enumerate(kills):
        for rank in range(2):
            old, new = ((tmp_path / f"{attempt}-{rank}-{event}").read_text() for event in ("old", "new"))
            resumed = (tmp_path / f"{attempt + 1}-{rank}-resumed").read_text()
            assert old != new and resumed == (new if phase in ("move", "prune") else old), kills[attempt]


@pytest.fixture
def attempt():
    """Runs ranks that share one store with those of earlier calls. They are not told that they are a restart."""
    server, made = dist.TCPStore("127.0.0.1", 0, is_master=True), []
    port = server.port

    def run_attempt(work):
        made.append(number := len(made))

        def on_rank(rank):
            os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
            os.environ.update(TORCHELASTIC_RESTART_COUNT="0")
            renew_torchs_own_keys(number)
            return work(rank)

        return run(on_rank, may_die=True)

    yield run_attempt
    del server


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("waited", [0, 1])
def test_a_rank_that_died_waiting_is_not_counted_as_present(tmp_path, attempt, waited, late):
    """The other rank dies before its first call, so it has left no trace by which to know the attempt for dead."""

    def dies(rank):
        live = job("zero3")
        if rank == waited:
            faults.inject(job_store.Heartbeat, "stalled", "kill")
            live.accelerator.save_state(tmp_path)
        faults.strike("kill")

    def saves(rank):
        live = job("zero3", register={"timeout": 20})
        time.sleep(0.5 if rank == late else 0)
        live.accelerator.save_state(tmp_path)
        return live.weights()

    assert attempt(dies) == [KILLED, KILLED]
    saved = attempt(saves)[0]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), saved)


@pytest.mark.parametrize("saved_before", [True, sweep(False)])
def test_under_ddp_a_rank_adds_its_files_to_the_live_save_and_not_to_the_dead_one(tmp_path, attempt, saved_before):
    def dies(rank):
        live = job("ddp")
        if saved_before:
            live.accelerator.save_state(tmp_path / "first")
        if rank == 0:
            faults.inject(saver, "begin_staging", "kill")
            live.accelerator.save_state(tmp_path / "second")
        faults.strike("kill")

    def saves(rank):
        live = job("ddp", register={"timeout": 20})
        live.accelerator.register_save_state_pre_hook(lambda _, __, folder: torch.save(rank, f"{folder}/{rank}.bin"))
        time.sleep(0 if rank else 0.5)
        live.accelerator.save_state(tmp_path / "second")

    assert attempt(dies) == [KILLED, KILLED]
    attempt(saves)
    committed = json.loads((tmp_path / "second/tiedsave.json").read_text())["files"]
    assert {"0.bin", "1.bin", "random_states_1.pkl"} <= set(committed)


def test_a_gathered_save_of_the_dead_attempt_excuses_no_rank_from_a_collective_one(tmp_path, attempt):
    def saves(rank, gathered):
        live = job("zero3", zero={"stage3_gather_16bit_weights_on_model_save": True})
        state = live.accelerator.get_state_dict(live.model)
        time.sleep(0 if rank else 0.5)
        dts.save_model(live.model, tmp_path, state_dict=state if gathered else None)
        return live.weights()

    attempt(functools.partial(saves, gathered=True))
    os.remove(tmp_path / "model.safetensors")
    saved = attempt(functools.partial(saves, gathered=False))[0]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), saved)
