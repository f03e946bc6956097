"""A resumed run against the unbroken one."""

import itertools

import deepspeed
import pytest
import torch
from accelerate.utils import DummyOptim, DummyScheduler
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.engines import ENGINES, ZERO
from tests.support.marks import matrix
from tests.support.models import assert_same, digests, llama, optimizer_state, stock_model, stock_read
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
    assert steps == 3 and torch.equal(moment, optimizer_state(tmp_path / "zero")["exp_avg/model.norm.weight"])
    assert digests(tmp_path / "back", "model*") == digests(tmp_path / "zero", "model*")
    assert_same(optimizer_state(tmp_path / "back"), optimizer_state(tmp_path / "zero"))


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
