"""Whole jobs on one GPU: every engine under NCCL, two ranks that share the GPU over gloo, Trainer and the doctor.

`make test-gpu` runs these. With TIEDSAVE_DRY_RUN=1 the same code runs on the CPU, which checks the tests themselves.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import engines, trainers
from tests.support.environment import ON_GPU
from tests.support.launchers import launch
from tests.support.models import assert_same, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.training import job

pytestmark = [] if os.environ.get("TIEDSAVE_DRY_RUN") else pytest.mark.gpu

DEVICE, BACKEND = ("cuda", "nccl") if ON_GPU else ("cpu", "gloo")
BEFORE, AFTER = range(2), range(2, 5)
LIMIT = 150


def on_cpu(tensors):
    return {name: value.cpu() for name, value in tensors.items()}


def save_and_resume(live, folder):
    """Saves in the foreground and in the background. Returns the weights that both checkpoints should have."""
    accelerator, saved = live.accelerator, on_cpu(live.weights())
    assert accelerator.device.type == DEVICE

    def go_on():
        return torch.rand(8, device=accelerator.device).tolist(), live.train(AFTER)

    for name in ("foreground", "background"):
        with dts.register(accelerator, background=name == "background"):
            accelerator.save_state(folder / name)
            draws, losses = go_on()
            accelerator.load_state(folder / name)
            assert_same(live.weights(), saved)
            resumed_draws, resumed_losses = go_on()
            assert resumed_draws == draws
            assert resumed_losses == pytest.approx(losses, abs=1e-3)  # GPU kernels add in no fixed order
            accelerator.load_state(folder / name)
    assert not warnings  # no save has fallen back, and no memory was refused
    return saved


def on_one_rank(engine, folder):
    def work(rank):
        live = job(engine, "bf16", model=trainers.noisy, register=None)
        assert BACKEND in dist.get_backend()
        live.train(BEFORE)
        return save_and_resume(live, folder)

    return run(work, 1, limit=LIMIT)[0]


def on_two_ranks(engine, folder):
    """NCCL refuses two ranks on one GPU. gloo takes them, but has only some collectives for CUDA tensors."""
    stock_works = folder / "stock works"

    def work(rank):
        os.environ["LOCAL_RANK"] = "0"  # the engines take it for the number of the GPU
        dist.init_process_group("gloo")
        live = job(engine, model=trainers.noisy, register=None)
        live.train(BEFORE)
        live.weights()
        dist.barrier()
        stock_works.touch()
        return save_and_resume(live, folder)

    try:
        return run(work, 2, limit=LIMIT)[0]
    except AssertionError as error:
        # DDP needs only what gloo is documented to have, so a fault in this set-up cannot skip every engine.
        if ON_GPU and engine != "ddp" and not stock_works.exists():
            errors = [line for line in str(error).splitlines() if "Error" in line] or str(error).splitlines()[:1]
            pytest.skip(f"without dist_tiedsave, {engine} does not train on a GPU over gloo: {errors[-1]}")
        raise


def with_trainer(engine, folder):
    """Returns the unbroken run's final weights and the resumed run's. The model has dropout."""

    def work(seed, resume):
        trainer = trainers.make(engine, folder, trainers.noisy(seed), register={"background": True})
        trainer.train(resume_from_checkpoint=resume)
        engines.assert_wrapped(engine, trainer.model_wrapped)
        assert trainer.args.device.type == DEVICE
        return on_cpu(engines.gathered(trainer.model_wrapped))

    unbroken = run(lambda rank: work(0, None), 1, limit=LIMIT)[0]
    return unbroken, run(lambda rank: work(1, str(folder / "checkpoint-3")), 1, limit=LIMIT)[0]


def with_doctor(launcher, folder):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 1]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else []), "-m", "dist_tiedsave", "doctor"]
    output = launch(*command, folder, "--json", "--size", "64MB")
    return json.JSONDecoder().raw_decode(output[output.index('{\n  "folder"') :])[0]


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    """Starts the jobs of all selected tests, several at a time: each spends most of its life on imports."""
    cases = [item.callspec.params for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(max(1, min(8, len(os.sched_getaffinity(0)) // 2))) as pool:
        started = {}
        for case in cases:
            folder = tmp_path_factory.mktemp(case["variant"])
            started[case["start"], case["variant"]] = pool.submit(case["start"], case["variant"], folder), folder
        yield started


@pytest.fixture
def outcome(launches, start, variant):
    """What `start(variant, folder)` returned, and the folder."""
    future, folder = launches[start, variant]
    return future.result(), folder


@pytest.mark.parametrize("variant", ["zero3", "fsdp2"])
@pytest.mark.parametrize("start", [with_trainer])
def test_trainer_resumes_to_the_unbroken_runs_weights(outcome):
    (unbroken, resumed), _ = outcome
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", engines.ENGINES)
@pytest.mark.parametrize("start", [on_one_rank, on_two_ranks])
def test_every_engine_resumes_with_its_devices_random_state(outcome):
    saved, folder = outcome
    for name in ("foreground", "background"):
        assert_same(weights(stock_model(LlamaForCausalLM, folder / name)), saved)


@pytest.mark.parametrize("variant", ["alone", "torchrun"])
@pytest.mark.parametrize("start", [with_doctor])
def test_the_doctor_finds_the_device_healthy(outcome, variant):
    found, folder = outcome
    assert found["failure"] is None and found["ranks"][0]["device"].startswith(DEVICE)
    assert found["backend"] == (BACKEND if variant == "torchrun" else None)
    assert not list(folder.iterdir())
