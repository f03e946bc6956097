"""Resumes of state that is not portable: from the engine's own files, and from stock ones."""

import json

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.engines import FSDP
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.training import job, linear_decay
from tests.training.resume.test_resume import AFTER, BEFORE, resumed_run, saved_run, with_unused


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def test_state_that_is_not_element_wise_is_portable_without_sharding(tmp_path):
    unbroken = saved_run(tmp_path, "ddp", 2, optimizer=adafactor)
    assert resumed_run(tmp_path, "single", 1, optimizer=adafactor) == pytest.approx(unbroken, abs=1e-5)

    def work(rank):
        live = job("fsdp2", optimizer=adafactor, seed=1)
        with pytest.raises(dts.MismatchError, match="not element-wise"):
            live.accelerator.load_state(tmp_path)
        return live.weights()

    assert_same(run(work)[0], weights(llama(1)))


def test_sharded_state_that_is_not_element_wise_falls_back_and_says_so_once(tmp_path):
    from transformers import Adafactor

    def optimizer(model):
        return Adafactor(model.parameters())

    def work(rank):
        live = job("zero2", optimizer=optimizer)
        live.train(BEFORE)
        for _ in range(2):
            live.accelerator.save_state(tmp_path)
        return live.train(AFTER), warnings

    unbroken, said = run(work)[0]
    assert len(said) == 1 and "engine's own files" in said[0]
    assert "Adafactor" in json.loads((tmp_path / "tiedsave.json").read_text())["state"]["native"]
    assert resumed_run(tmp_path, "zero2", 2, optimizer=optimizer) == unbroken
    assert stock_model(LlamaForCausalLM, tmp_path)

    def elsewhere(rank):
        with pytest.raises(dts.MismatchError, match="DeepSpeed ZeRO-2 on 2 ranks, and this is DeepSpeed ZeRO-2 on 3"):
            job("zero2", optimizer=optimizer).accelerator.load_state(tmp_path)

    run(elsewhere, 3)


@pytest.mark.skipif(
    not at_least("deepspeed", "0.19.6"),
    reason="this DeepSpeed cannot load its own fp32 checkpoint of experts",
)
def test_parallelism_that_is_not_described_keeps_the_engines_files(tmp_path):
    def with_load_code(seed):
        from deepspeed.moe.layer import MoE

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2))
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    def work(rank):
        live = job("zero0", model=with_load_code)
        saved = weights(live.model.module)
        live.accelerator.save_state(tmp_path)
        for param in live.model.parameters():
            param.data.zero_()
        live.accelerator.load_state(tmp_path)
        assert_same(weights(live.model.module), saved)

    run(work)
    assert "expert parallelism" in json.loads((tmp_path / "tiedsave.json").read_text())["state"]["native"]
    assert not stock_read(tmp_path)


@pytest.mark.parametrize("engine", [sweep("ddp"), "zero3", sweep("fsdp1"), "fsdp2"])
def test_native_keeps_the_engines_checkpoint_which_stock_loads(tmp_path, engine):
    unbroken = saved_run(tmp_path, engine, 2, "bf16", register={"native": True}, scheduler=linear_decay(40))
    assert stock_model(LlamaForCausalLM, tmp_path) and not (tmp_path / "optimizer").exists()
    assert resumed_run(tmp_path, engine, 2, "bf16", scheduler=linear_decay(40)) == unbroken
    if engine == "fsdp2" and not at_least("accelerate", "1.15"):
        pytest.skip("this stock Accelerate drops the moments when it loads FSDP2's sharded files, even its own")
    assert resumed_run(tmp_path, engine, 2, "bf16", register=None, scheduler=linear_decay(40)) == unbroken


@pytest.mark.parametrize("engine", ["ddp", "zero2", "fsdp2"])
def test_a_stock_folder_loads_and_is_then_replaced_whole(tmp_path, engine):
    def work(rank):
        live = job(engine, register=None)
        live.train(BEFORE)
        live.accelerator.save_state(tmp_path / "ckpt")
        unbroken = live.train(AFTER)
        live.accelerator.wait_for_everyone()
        dts.register(live.accelerator)
        live.accelerator.load_state(tmp_path / "ckpt")
        assert live.train(AFTER) == unbroken
        for name in ("ckpt", "fresh"):
            live.accelerator.save_state(tmp_path / name)

    run(work)
    assert set(digests(tmp_path / "ckpt", "*")) == set(digests(tmp_path / "fresh", "*"))


@pytest.mark.parametrize("engine", FSDP)
def test_stocks_sharded_optimizer_files_resume_with_their_moments(tmp_path, engine):
    # Where Accelerate reads FSDP2's files itself, it refuses those in which a parameter has no state.
    model = llama if engine == "fsdp2" and at_least("accelerate", "1.15") else with_unused
    options = {"model": model, "fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}}
    unbroken = saved_run(tmp_path, engine, 2, register=None, **options)
    assert resumed_run(tmp_path, engine, 2, **options) == unbroken


def test_stocks_sharded_files_of_an_optimizer_without_state_resume(tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    options = {"optimizer": sgd, "fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}}
    unbroken = saved_run(tmp_path, "fsdp1", 2, register=None, **options)
    assert resumed_run(tmp_path, "fsdp1", 2, **options) == unbroken


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_fsdp2s_own_files_resume_with_a_parameter_that_gets_its_first_gradient_later(tmp_path, state_dict_type):
    def work(rank, seed):
        options = {"register": {"native": True}, "fsdp": {"state_dict_type": state_dict_type}}
        live = job("fsdp2", model=with_unused, seed=seed, **options)
        if seed == 0:
            live.train(BEFORE)
            live.accelerator.save_state(tmp_path)
        else:
            live.accelerator.load_state(tmp_path)
        live.model.unused.grad = torch.ones_like(live.model.unused)
        live.optimizer.step()
        live.optimizer.zero_grad()
        live.train(AFTER)
        return live.weights()

    unbroken = run(lambda rank: work(rank, 0))[0]
    assert_same(run(lambda rank: work(rank, 1))[0], unbroken)
