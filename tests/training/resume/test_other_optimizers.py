"""Muon, ZeroRedundancyOptimizer and state that all ranks have alike, on other ranks. The oracle is the unbroken run."""

import json

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines
from tests.support.marks import sweep
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.training import batch, job, linear_decay
from tests.training.resume.test_resume import AFTER, BEFORE, resumed_run, saved_run


def assert_portable(folder):
    assert json.loads((folder / "tiedsave.json").read_text())["state"]["native"] is None


def mean_loss(loss):
    total = loss.detach().double()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def deepspeeds_muon(folder, stage, ranks, action, zero=None, precision="no"):
    """The losses after the save. `action` is "save", "stock" for a stock save, "resume", or "fresh" for the control."""

    def work(rank):
        torch.compiler.set_stance("force_eager")  # its update is compiled, which takes a minute
        engines.start_process_group(f"zero{stage}")
        muon = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
        config = engines.zero_config(stage, precision, {"reduce_scatter": False, **(zero or {})}, optimizer=muon)
        model = llama(int(action in ("resume", "fresh")))
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

        def train(steps):
            losses = []
            for step in steps:
                loss = engine(**batch(step, rank, ranks)).loss
                engine.backward(loss)
                engine.step()
                losses.append(mean_loss(loss))
            return losses

        checkpointer = dts.Checkpointer(folder, {"model": engine}, fresh=["optimizer"] if action == "fresh" else [])
        if action in ("resume", "fresh"):
            checkpointer.resume(folder / "checkpoint-3")
        else:
            train(BEFORE)
            checkpointer.save(3) if action == "save" else engine.save_checkpoint(str(folder / "checkpoint-3"))
        return train(AFTER)

    return run(work, ranks)[0]


needs_muon = pytest.mark.skipif(not at_least("deepspeed", "0.20.3"), reason="an older DeepSpeed's Muon falls back")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@needs_muon
@pytest.mark.parametrize(
    ("stage", "action", "zero", "others"),
    [
        (2, "save", None, [(3, 3)]),
        sweep(2, "stock", None, [(1, 3)]),
        sweep(1, "save", {"round_robin_gradients": True}, [(1, 3), (2, 1), (0, 1)]),
        sweep(2, "save", OFFLOAD, [(2, 3)]),
        sweep(3, "save", None, [(3, 3), (2, 3), (3, 1)]),
        sweep(2, "stock", OFFLOAD, [(2, 3)]),
        sweep(3, "stock", None, [(3, 3), (2, 1)]),
    ],
)
def test_deepspeeds_muon_resumes_on_other_ranks(tmp_path, stage, action, zero, others):
    unbroken = deepspeeds_muon(tmp_path, stage, 2, action, zero)
    if action == "save":
        assert_portable(tmp_path / "checkpoint-3")
        assert deepspeeds_muon(tmp_path, stage, 2, "resume", zero) == unbroken
    for other, ranks in others:
        assert deepspeeds_muon(tmp_path, other, ranks, "resume") == pytest.approx(unbroken, abs=1e-5)
    assert deepspeeds_muon(tmp_path, stage, 1, "fresh") != pytest.approx(unbroken, abs=1e-4)


@needs_muon
@pytest.mark.sweep
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_muon_is_bit_exact_in_bf16(tmp_path, stage):
    unbroken = deepspeeds_muon(tmp_path, stage, 3, "save", precision="bf16")
    assert_portable(tmp_path / "checkpoint-3")
    assert deepspeeds_muon(tmp_path, stage, 3, "resume", precision="bf16") == unbroken


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.sweep
def test_torchs_muon_and_its_adam_half_resume_on_other_ranks(tmp_path):
    def losses(ranks, *, resume, fresh=()):
        def work(rank):
            dist.init_process_group("gloo")
            model = llama(int(resume))
            model = torch.distributed.fsdp.fully_shard(model) if ranks > 1 else model
            is_matrix = {param: "proj" in name for name, param in model.named_parameters()}
            muon = torch.optim.Muon([param for param in is_matrix if is_matrix[param]], lr=0.02)
            adam = torch.optim.AdamW([param for param in is_matrix if not is_matrix[param]], lr=0.01)
            checkpointer = dts.Checkpointer(tmp_path, {"model": model, "muon": muon, "adam": adam}, fresh=fresh)
            found = []
            for step in range(checkpointer.resume().step, AFTER.stop):
                loss = model(**batch(step, rank, ranks)).loss
                loss.backward()
                muon.step()
                adam.step()
                model.zero_grad()
                found.append(mean_loss(loss))
                if step == BEFORE[-1]:
                    checkpointer.save(step + 1)
            return found[-len(AFTER) :]

        return run(work, ranks)[0]

    unbroken = losses(2, resume=False)
    assert_portable(tmp_path / "checkpoint-3")
    assert losses(2, resume=True) == unbroken
    for ranks in (3, 1):
        assert losses(ranks, resume=True) == pytest.approx(unbroken, abs=1e-5)
    assert losses(1, resume=True, fresh=["muon"]) != pytest.approx(unbroken, abs=1e-4)


# Accelerate can prepare it only if it need not move its state.
ZERO_REDUNDANCY = {
    "optimizer": lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01),
    "device_placement": False,
}


def test_zero_redundancy_resumes_on_other_ranks_and_as_plain_adam(tmp_path):
    options = {**ZERO_REDUNDANCY, "scheduler": linear_decay(40)}
    unbroken = saved_run(tmp_path, "ddp", 2, **options)
    assert_portable(tmp_path)
    assert resumed_run(tmp_path, "ddp", 2, **options) == unbroken
    assert resumed_run(tmp_path, "ddp", 3, **options) == pytest.approx(unbroken, abs=1e-5)
    assert resumed_run(tmp_path, "single", 1, scheduler=linear_decay(40)) == pytest.approx(unbroken, abs=1e-5)


@pytest.mark.sweep
def test_zero_redundancy_that_the_script_gathers_is_still_saved_by_the_main_process_alone(tmp_path):
    def work(rank):
        live = job("ddp", **ZERO_REDUNDANCY)
        live.train(BEFORE)
        live.optimizer.optimizer.consolidate_state_dict()
        if rank == 0:
            live.accelerator.save_state(tmp_path)
        return live.train(AFTER)

    assert run(work)[0] == resumed_run(tmp_path, "ddp", 2, **ZERO_REDUNDANCY)


class Wandering(torch.optim.Optimizer):
    """Its rate follows a small vector of its own, which with `by_rank` is another on each rank."""

    def __init__(self, params, by_rank=False):
        super().__init__(params, {"lr": 0.1})
        self.start = 1.0 + (dist.get_rank() if by_rank else 0)

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for group in self.param_groups for param in group["params"]):
            factors = self.state[param].setdefault("factors", torch.linspace(self.start, 3.0, 5))
            factors.copy_(factors.roll(1))
            param.add_(param.grad, alpha=-0.1 * float(factors[0]))


@pytest.mark.parametrize("engine", ["fsdp2", sweep("zero2")])
def test_state_that_all_ranks_have_alike_is_portable_and_other_state_is_not(tmp_path, engine):
    options = {"optimizer": lambda model: Wandering(model.parameters())}
    unbroken = saved_run(tmp_path / "alike", engine, 2, **options)
    assert_portable(tmp_path / "alike")
    for other, ranks in ((engine, 3), ("single", 1)):
        assert resumed_run(tmp_path / "alike", other, ranks, **options) == pytest.approx(unbroken, abs=1e-5)
    saved_run(tmp_path / "apart", engine, 2, optimizer=lambda model: Wandering(model.parameters(), by_rank=True))
    assert "differs from rank to rank" in (tmp_path / "apart/tiedsave.json").read_text()
