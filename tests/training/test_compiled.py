"""DeepSpeed's own optimizers and NVMe offload. They need a C++ compiler, so they have their own target."""

import json

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder, FusedAdamBuilder
from transformers import LlamaForCausalLM

from tests.support.models import llama, stock_model
from tests.support.ranks import run
from tests.support.training import job
from tests.training.resume.test_resume import OFFLOAD, resumed_run, saved_run

pytestmark = pytest.mark.compiled


def cpu_adam(model):
    return DeepSpeedCPUAdam(model.parameters(), lr=0.01, weight_decay=0.01)


def fused_adam(model):
    return FusedAdam(model.parameters(), lr=0.01, weight_decay=0.01)


SETUPS = {
    "CPUAdam, ZeRO-2": ("zero2", 2, {"optimizer": cpu_adam, **OFFLOAD}),
    "CPUAdam, ZeRO-3": ("zero3", 3, {"optimizer": cpu_adam, **OFFLOAD}),
    "FusedAdam, ZeRO-0": ("zero0", 2, {"optimizer": fused_adam}),
    "FusedAdam, ZeRO-3": ("zero3", 2, {"optimizer": fused_adam}),
    "AdamW, FSDP2": ("fsdp2", 3, {}),
}


@pytest.fixture(scope="module", autouse=True)
def built():
    run(lambda rank: [bool(builder().load()) for builder in (CPUAdamBuilder, FusedAdamBuilder)], 1, limit=600)


@pytest.mark.parametrize("source", SETUPS)
def test_the_adams_take_each_others_state(tmp_path, source):
    engine, ranks, options = SETUPS[source]
    unbroken = saved_run(tmp_path, engine, ranks, **options)
    for target, (engine, ranks, options) in SETUPS.items():
        expected = unbroken if target == source else pytest.approx(unbroken, abs=1e-5)
        assert resumed_run(tmp_path, engine, ranks, **options) == expected, target


def test_cpu_adam_keeps_its_state_in_fp32_beside_bf16_weights(tmp_path):
    def work(rank):
        def trained(dtype):
            live = job("single", model=lambda seed: llama(seed).to(dtype), optimizer=cpu_adam)
            live.train(range(2))
            return live

        def moments(live):
            return [state["exp_avg"] for state in live.optimizer.state.values()]

        saved, ours, stock = trained(torch.float32), trained(torch.bfloat16), trained(torch.bfloat16)
        saved.accelerator.save_state(tmp_path)
        ours.accelerator.load_state(tmp_path)
        stock.optimizer.load_state_dict(saved.optimizer.state_dict())
        torch.testing.assert_close(moments(ours), moments(stock), rtol=0, atol=0)

    run(work, 1)
    assert not json.loads((tmp_path / "tiedsave.json").read_text())["state"].get("native")


def test_a_subclass_of_cpu_adam_with_load_code_of_its_own_keeps_the_engines_files(tmp_path):
    def own_adam(model):
        class OwnAdam(DeepSpeedCPUAdam):
            def load_state_dict(self, state_dict):
                super().load_state_dict(state_dict)

        return OwnAdam(model.parameters())

    saved_run(tmp_path, "zero2", 1, optimizer=own_adam, **OFFLOAD)
    assert "OwnAdam has code of its own" in json.loads((tmp_path / "tiedsave.json").read_text())["state"]["native"]


@pytest.mark.parametrize("width", [20, 512], ids=["too small to swap", "swapped"])
def test_nvme_offload_keeps_the_engines_files(tmp_path, width):
    if not run(lambda rank: AsyncIOBuilder().is_compatible() and bool(AsyncIOBuilder().load()), 1, limit=600)[0]:
        pytest.skip("needs libaio")
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    options = {"optimizer": cpu_adam, "zero": {"offload_optimizer": nvme, "sub_group_size": 10**8}}
    options["model"] = lambda seed: llama(seed, hidden_size=width)
    saved_run(tmp_path / "ckpt", "zero3", 2, "bf16", **options)
    assert "NVMe" in json.loads((tmp_path / "ckpt/tiedsave.json").read_text())["state"]["native"]
    assert any((tmp_path / "ckpt").rglob("*.swp")) == (width > 20)
    assert stock_model(LlamaForCausalLM, tmp_path / "ckpt")
    # DeepSpeed's own resume from NVMe does not give the unbroken run's losses, so it is the oracle here.
    saved_run(tmp_path / "stock", "zero3", 2, "bf16", register=None, **options)
    stock = resumed_run(tmp_path / "stock", "zero3", 2, "bf16", register=None, **options)
    assert resumed_run(tmp_path / "ckpt", "zero3", 2, "bf16", **options) == stock
