"""An EMA of the weights where it is easily lost: frozen beside `trainable_only`, and partitioned by `zero.Init`."""

import copy

import deepspeed
import pytest
import torch
from torch import nn

import dist_tiedsave as dts
from tests.support import engines
from tests.support.models import TiedNet, assert_same, llama, stock_read, weights
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job


def nudge(module):
    for param in module.parameters():
        param.data.add_(0.25)


@pytest.mark.parametrize("is_inside", [False, True])
def test_trainable_only_keeps_a_frozen_ema_and_leaves_out_a_frozen_base(tmp_path, is_inside):
    def start(seed):
        model, ema = TiedNet(seed), TiedNet(seed).requires_grad_(False)
        state = {"model": model, "ema": ema, "base": llama().requires_grad_(False)}
        state = {"all": nn.ModuleDict(state)} if is_inside else state
        return ema, dts.Checkpointer(tmp_path, state, trainable_only=True)

    ema, checkpointer = start(0)
    nudge(ema)
    checkpointer.save(1)
    resumed, checkpointer = start(1)
    checkpointer.resume()
    assert_same(weights(resumed), weights(ema))
    stored = [name for path in tmp_path.rglob("*.safetensors") for name in stock_read(path.parent)]
    assert not any("q_proj" in name for name in stored)


def test_trainable_only_keeps_a_frozen_parameter_that_changed_in_one_shard(tmp_path):
    def frozen_first_layer(seed):
        model = llama()
        model.model.layers[0].requires_grad_(False)
        return model

    def work(rank):
        live = script("fsdp2", model=frozen_first_layer)
        local = live.model.model.layers[0].mlp.up_proj.weight.to_local().detach()
        checkpointer = dts.Checkpointer(tmp_path, live.state(), trainable_only=True)
        step = checkpointer.resume().step
        if step == 0 and rank == 1:
            local[-1, -1] = 5
        checkpointer.save(step + 1)
        return live.weights()

    unbroken = run(work)[0]
    assert_same(run(work)[0], unbroken)
    for step in (1, 2):
        frozen = [name for name in stock_read(tmp_path / f"checkpoint-{step}") if "layers.0" in name]
        assert frozen == ["model.layers.0.mlp.up_proj.weight"]


class Average:
    def __init__(self, module, prepare=dict):
        self.module, self.prepare = module, prepare

    def state_dict(self):
        return {"weights": self.prepare(self.module.state_dict()), "decay": 0.9}

    def load_state_dict(self, state):
        self.module.load_state_dict(state["weights"])


def partitioned(seed):
    with deepspeed.zero.Init(config_dict_or_path=engines.zero_config(3), dtype=torch.float32):
        return llama(seed).requires_grad_(False)


def test_an_ema_under_zero_init_resumes_partitioned_and_whole(tmp_path):
    def work(rank):
        live = job("zero3")
        average, module = Average(partitioned(1)), partitioned(2)
        live.accelerator.register_for_checkpointing(average, module)
        live.train([0])
        live.accelerator.save_state(tmp_path)
        for ema in (average.module, module):
            dts.load_model(ema, llama(3).name_or_path)
        live.accelerator.load_state(tmp_path)
        assert_same(engines.gathered(average.module), weights(llama(1)))
        assert_same(engines.gathered(module), weights(llama(2)))

    def alone(rank):
        live, average, module = job("single"), Average(llama(3)), llama(3)
        live.accelerator.register_for_checkpointing(average, module)
        live.accelerator.load_state(tmp_path)
        assert_same(weights(average.module), weights(llama(1)))
        assert_same(weights(module), weights(llama(2)))

    run(work)
    run(alone, 1)


def test_copies_of_placeholders_are_refused_at_the_dry_run(tmp_path):
    def work(rank):
        model = partitioned(0).requires_grad_()
        shadow = {name: param.detach().clone() for name, param in model.named_parameters()}
        for ema in (copy.deepcopy(model), shadow, Average(partitioned(1), copy.deepcopy)):
            with pytest.raises(dts.UnsupportedError, match=r"has copies of ZeRO-3's placeholders.*hold no weights"):
                dts.Checkpointer(tmp_path, {"model": model, "ema": ema}).resume()
        dts.Checkpointer(tmp_path, {"model": model, "queue": {"keys": torch.empty(0)}}).resume()

    run(lambda rank: (deepspeed.init_distributed("gloo"), work(rank)))
