"""A resumed run against the unbroken one."""

import itertools
import json

import deepspeed
import pytest
import torch
from accelerate.utils import DummyOptim, DummyScheduler
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.engines import ENGINES, FSDP, ZERO
from tests.support.marks import matrix
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.training import job, linear_decay, two_groups

BEFORE, AFTER = range(3), range(3, 7)


def saved_run(path, engine, ranks, precision="no", before=BEFORE, **options):
    """Saves midway, and returns the losses with which the run then went on."""

    def work(rank):
        live = job(engine, precision, **options)
        live.train(before)
        live.accelerator.save_state(path)
        losses = live.train(AFTER)
        if live.handle:
            live.handle.wait()
        return losses

    return run(work, ranks)[0]


def resumed_run(path, engine, ranks, precision="no", change=lambda live: None, **options):
    def work(rank):
        live = job(engine, precision, **{"seed": 1, **options})
        live.accelerator.load_state(path)
        change(live)
        return live.train(AFTER)

    return run(work, ranks)[0]


def with_dropout(seed):
    return llama(seed, attention_dropout=0.3)


EACH_ENGINE_ONCE = list(zip(["single", *ENGINES], itertools.cycle(["no", "bf16"])))


@pytest.mark.parametrize(("engine", "precision"), matrix(["single", *ENGINES], ["no", "bf16"], quick=EACH_ENGINE_ONCE))
def test_same_engine_is_bit_identical(tmp_path, engine, precision):
    if (engine, precision) == ("zero0", "bf16") and not at_least("deepspeed", "0.19.6"):
        pytest.skip("this DeepSpeed never clears the gradients at stage 0 in bf16, so no resume is exact")
    ranks = 1 if engine == "single" else 3 if precision == "bf16" else 2
    options = {"model": with_dropout, "scheduler": linear_decay(40)}

    def never_saved(rank):
        live = job(engine, precision, register=None, **options)
        return live.train([*BEFORE, *AFTER])[len(BEFORE) :]

    unbroken = run(never_saved, ranks)[0]
    assert saved_run(tmp_path, engine, ranks, precision, **options) == unbroken
    assert resumed_run(tmp_path, engine, ranks, precision, **options) == unbroken
    assert stock_model(LlamaForCausalLM, tmp_path)
    assert not [path for path in tmp_path.iterdir() if "pytorch_model" in path.name or path.name == "optimizer.bin"]


ROUND_ROBIN = {"zero": {"round_robin_gradients": True}}
OFFLOAD = {"zero": {"offload_optimizer": {"device": "cpu"}}}
CHAIN = [
    ("single", 1, {}),
    ("zero3", 3, {}),
    ("fsdp1", 2, {}),
    ("zero1", 3, {}),
    ("ddp", 2, {}),
    ("fsdp2", 3, {}),
    ("zero2", 2, ROUND_ROBIN),
    ("zero0", 3, {}),
    ("fsdp1-flat", 2, {}),
    ("zero2", 3, OFFLOAD),
    ("zero3", 2, OFFLOAD),
    ("zero3", 1, {}),
    ("fsdp1-flat", 3, {}),
]


@pytest.mark.parametrize("index", range(len(CHAIN)), ids=[f"{engine}x{ranks}" for engine, ranks, _ in CHAIN])
def test_another_engine_and_world_size(tmp_path, index):
    (source, source_ranks, source_start), (target, target_ranks, target_start) = CHAIN[index - 1], CHAIN[index]
    groups = {} if "fsdp1-flat" in (source, target) else {"optimizer": two_groups}
    unbroken = saved_run(tmp_path, source, source_ranks, **source_start, **groups)
    assert resumed_run(tmp_path, target, target_ranks, **target_start, **groups) == pytest.approx(unbroken, abs=1e-5)


def test_control_with_the_moments_dropped_fails_the_comparison(tmp_path):
    unbroken = saved_run(tmp_path, "zero3", 2)
    dropped = resumed_run(tmp_path, "fsdp2", 3, change=lambda live: live.optimizer.state.clear())
    assert dropped[0] == pytest.approx(unbroken[0], abs=1e-5)
    assert dropped != pytest.approx(unbroken, abs=1e-3)


def test_bf16_zero3_masters_are_carried_exactly_to_fsdp2_and_back(tmp_path):
    def masters(live):
        return {n: deepspeed.utils.safe_get_full_fp32_param(p) for n, p in live.model.module.named_parameters()}

    def first(rank):
        live = job("zero3", "bf16")
        live.train(BEFORE)
        live.accelerator.save_state(tmp_path / "zero")
        return masters(live)

    def second(rank):
        live = job("fsdp2", "bf16", seed=1)
        live.accelerator.load_state(tmp_path / "zero")
        live.accelerator.save_state(tmp_path / "fsdp")
        return live.weights()

    def third(rank):
        live = job("zero2", "bf16", seed=2)
        live.accelerator.load_state(tmp_path / "fsdp")
        live.accelerator.save_state(tmp_path / "back")
        moment = deepspeed.utils.safe_get_full_optimizer_state(live.model.module.model.norm.weight, "exp_avg")
        return masters(live), moment, live.model.global_steps

    expected = run(first, 2)[0]
    assert_same(run(second, 3)[0], expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})
    back, moment, steps = run(third, 2)[0]
    assert_same(back, expected)
    assert steps == 3 and torch.equal(moment, stock_read(tmp_path / "zero/optimizer")["exp_avg/model.norm.weight"])
    assert digests(tmp_path / "back") == digests(tmp_path / "zero")


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        lambda model: torch.optim.Adam(model.parameters(), lr=0.01, amsgrad=True),
        lambda model: torch.optim.NAdam(model.parameters(), lr=0.01),
    ],
    ids=["momentum", "sgd", "amsgrad", "nadam"],
)
def test_other_optimizers(tmp_path, optimizer):
    unbroken = saved_run(tmp_path, "zero2", 2, optimizer=optimizer)
    assert resumed_run(tmp_path, "fsdp1", 3, optimizer=optimizer) == pytest.approx(unbroken, abs=1e-5)


def test_optimizer_and_scheduler_from_the_deepspeed_config(tmp_path):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
    }
    options = {"deepspeed_config": config, "optimizer": lambda model: DummyOptim(model.parameters())}
    unbroken = saved_run(tmp_path, "zero1", 2, scheduler=DummyScheduler, **options)
    assert resumed_run(tmp_path, "zero3", 3, scheduler=DummyScheduler, **options) == pytest.approx(unbroken, abs=1e-5)


@pytest.mark.parametrize("engine", ["zero0", "zero3"])
def test_loss_scale_and_counters(tmp_path, engine):
    def work(rank, resume):
        live = job(engine, "fp16", seed=resume)
        if resume:
            live.accelerator.load_state(tmp_path)
        else:
            live.accelerator.backward(live.model(torch.ones(1, 2).long()).logits.sum() * 1e30)
            live.train(range(5))
            live.accelerator.save_state(tmp_path)
        losses, ds = live.train(AFTER), live.model
        scale = getattr(ds.optimizer, "loss_scale_config", ds.optimizer).cur_scale  # where it is differs by release
        return losses, scale, ds.global_steps, ds.global_samples, ds.skipped_steps

    unbroken = run(lambda rank: work(rank, 0))[0]
    assert run(lambda rank: work(rank, 1))[0] == unbroken
    assert unbroken[1] > 2**8 and unbroken[2:] == (10, 20, 1)


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp1"])
def test_a_save_before_the_first_step_clears_later_state(tmp_path, engine):
    def work(rank):
        live = job(engine)
        live.accelerator.save_state(tmp_path)
        first = live.train(BEFORE)
        live.accelerator.load_state(tmp_path)
        return first, live.train(BEFORE)

    first, again = run(work)[0]
    assert first == again


def with_unused(seed):
    model = llama(seed)
    model.unused = torch.nn.Parameter(torch.ones(5))
    return model


@pytest.mark.parametrize("engine", ["single", "zero2"])
def test_a_parameter_that_never_had_a_gradient(tmp_path, engine):
    unbroken = saved_run(tmp_path, "single", 1, model=with_unused)

    def work(rank):
        live = job(engine, model=with_unused, seed=1)
        live.accelerator.load_state(tmp_path)
        return live.train(AFTER), any("never had a gradient" in line for line in warnings)

    losses, warned = run(work, 1 if engine == "single" else 2)[0]
    assert losses == pytest.approx(unbroken, abs=1e-5) and warned == (engine in ZERO)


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


def half_frozen(seed):
    model = llama(seed)
    model.model.layers[0].load_state_dict(llama().model.layers[0].state_dict())
    model.model.layers[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("trainable_only", [True, False])
def test_frozen_parameters_in_the_optimizer(tmp_path, trainable_only):
    options = {"model": half_frozen, "register": {"trainable_only": trainable_only}}
    unbroken = saved_run(tmp_path, "zero3", 2, **options)
    assert any("layers.0" in name for name in stock_read(tmp_path)) != trainable_only
    assert resumed_run(tmp_path, "ddp", 3, **options) == pytest.approx(unbroken, abs=1e-5)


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


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp1", "fsdp2"])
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


class FusedAdam(torch.optim.AdamW):
    """Another library's optimizer, which may share only its name with DeepSpeed's."""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda seed: llama(seed, num_hidden_layers=1)}, "Unexpected: model.layers.1"),
        ({"model": lambda seed: llama(seed, num_hidden_layers=3, vocab_size=38)}, "Missing: model.layers.2.*Misshapen"),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters())}, "AdamW, and the optimizer is SGD"),
        ({"optimizer": lambda model: FusedAdam(model.parameters())}, "AdamW, and the optimizer is FusedAdam"),
        ({"model": half_frozen}, r"Unexpected: \[model.layers.0"),
        ({"scheduler": linear_decay(9)}, "0 schedulers, and this run has 1"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_changes_nothing(tmp_path, change, message):
    saved_run(tmp_path, "single", 1)

    def work(rank):
        live = job("zero3", seed=1, **change)
        before = live.weights()
        with pytest.raises(dts.MismatchError, match=message):
            live.accelerator.load_state(tmp_path)
        assert_same(live.weights(), before)
        live.train([0])

    run(work)


def test_an_export_into_a_checkpoint_keeps_it_and_sets_its_weights_aside_only_if_they_differ(tmp_path):
    def work(rank):
        live = job("single")
        live.train(BEFORE)
        live.accelerator.save_state(tmp_path)
        live.model.save_pretrained(tmp_path, max_shard_size="5KB")
        unbroken = live.train(AFTER)
        live.accelerator.load_state(tmp_path)
        assert live.train(AFTER) == unbroken
        assert not (tmp_path / "resume").exists()
        live.model.save_pretrained(tmp_path)
        exported = live.weights()
        live.accelerator.load_state(tmp_path)
        assert live.train(AFTER) == unbroken
        live.train(AFTER)
        dts.load_model(live.model, tmp_path)
        assert_same(live.weights(), exported)

    run(work, 1)
