"""Checkpoints that stock code saved, resumed on another engine and number of ranks.

The oracle is the stock run itself, which goes on after its save.
"""

import functools
import os
import shutil

import numpy
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import engines, nodes, trainers
from tests.support.cli import cli
from tests.support.models import assert_same, llama, optimizer_state, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.scripts import LENGTH, script
from tests.support.training import batch, job, linear_decay, two_groups
from tests.training.test_front_ends import AFTER, BEFORE, NAME, SAVED, InOrder

sweep = pytest.mark.sweep


def partly_frozen(seed):
    model = llama(seed)
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def lora(seed):
    """The base is the same at every seed, since stock code leaves it out."""
    base = llama(0)
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))


def one_group(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def split(name):
    """`fsdp2:sharded` is an engine with its type of state dict."""
    engine, _, kind = name.partition(":")
    return engine, f"{kind or 'full'}_state_dict".upper()


def accelerated(name, *, model=partly_frozen, optimizer=two_groups, precision="no", **options):
    engine, kind = split(name)
    length = LENGTH * int(os.environ.get("WORLD_SIZE", 1))
    fsdp = {"state_dict_type": kind}
    return job(
        engine, precision, model=model, optimizer=optimizer, scheduler=linear_decay(length), fsdp=fsdp, **options
    )


def through_accelerate(name, out, resume=None, **options):
    live = accelerated(name, seed=1 if resume else 0, register=() if resume else None, **options)
    if resume:
        assert live.handle.resume(resume).step == SAVED
    else:
        live.train(BEFORE)
        live.accelerator.save_state(out / NAME)
    return live.train(AFTER)


def through_trainer(name, out, resume=None, *, model=partly_frozen, **options):
    engine, kind = split(name)
    rows = [{"input_ids": row, "labels": row} for step in range(LENGTH) for row in batch(step)["input_ids"].tolist()]
    options = {"max_steps": LENGTH, "warmup_steps": 0, "weight_decay": 0.1} | options
    options |= {"state_dict_type": kind} if engine in engines.FSDP else {}
    options |= {"save_strategy": "no"} if resume else {"register": None}
    trainer = trainers.make(engine, out, model(1 if resume else 0), cls=InOrder, rows=rows, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert len(trainer.losses) == (len(AFTER) if resume else LENGTH)
    return list(trainer.losses[-len(AFTER) :])


def losses(loop, name, ranks, out, resume=None, **options):
    return run(lambda rank: loop(name, out, resume, **options), ranks)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A stock checkpoint, and the losses with which its run went on."""

    @functools.cache
    def by(loop, name, ranks=2, **options):
        out = tmp_path_factory.mktemp("stock")
        unbroken = losses(loop, name, ranks, out, **options)
        assert not (out / NAME / "tiedsave.json").exists()
        return out / NAME, unbroken

    return by


def cases(usual, wider):
    return [*usual, *(pytest.param(*case, marks=sweep) for case in wider)]


@pytest.mark.parametrize(
    ("source", "target", "ranks"),
    cases(
        [
            ("zero3", "fsdp2", 3),
            ("zero2", "single", 1),
            ("fsdp2:sharded", "zero3", 3),
            ("ddp", "zero2", 3),
            ("ddp", "single", 1),
        ],
        [
            *(("zero0", "zero3", 3), ("zero1", "zero1", 3), ("zero3", "zero3", 3), ("zero3", "ddp", 3)),
            *(("fsdp1", "zero1", 3), ("fsdp1:sharded", "ddp", 3), ("fsdp2", "zero0", 3)),
            *(("fsdp2", "fsdp1:sharded", 3), ("ddp", "fsdp1", 3), ("ddp", "fsdp2", 3), ("zero2", "fsdp1", 3)),
            *(("fsdp1", "fsdp2", 3), ("fsdp2:sharded", "fsdp1:sharded", 3), ("fsdp1:sharded", "fsdp2:sharded", 3)),
            ("fsdp2", "fsdp1", 3),
        ],
    ),
)
def test_accelerate_goes_on_with_frozen_parameters_and_two_groups(tmp_path, saved, source, target, ranks):
    checkpoint, unbroken = saved(through_accelerate, source)
    assert losses(through_accelerate, target, ranks, tmp_path, checkpoint) == pytest.approx(unbroken, abs=1e-5)


@pytest.mark.parametrize(
    ("source", "target", "ranks", "model"),
    cases(
        [("zero3", "zero3", 3, lora), ("ddp", "fsdp2", 3, partly_frozen), ("fsdp1", "single", 1, partly_frozen)],
        [
            *((source, "fsdp2", 3, partly_frozen) for source in engines.ZERO),
            *((source, "zero3", 3, partly_frozen) for source in ("ddp", "fsdp2", "fsdp2:sharded", "fsdp1:sharded")),
            *((source, "single", 1, lora) for source in ("zero1", "zero2", "fsdp2", "fsdp2:sharded")),
            ("ddp", "zero2", 3, lora),
        ],
    ),
)
def test_trainer_goes_on(tmp_path, saved, source, target, ranks, model):
    checkpoint, unbroken = saved(through_trainer, source, model=model)
    found = losses(through_trainer, target, ranks, tmp_path, checkpoint, model=model)
    assert found == pytest.approx(unbroken, abs=1e-5)


@sweep
@pytest.mark.parametrize(("source", "target"), [("zero3", "fsdp2"), ("ddp", "zero3"), ("fsdp2:sharded", "ddp")])
def test_accelerate_goes_on_with_lora(tmp_path, saved, source, target):
    checkpoint, unbroken = saved(through_accelerate, source, model=lora, optimizer=one_group)
    found = losses(through_accelerate, target, 3, tmp_path, checkpoint, model=lora, optimizer=one_group)
    assert found == pytest.approx(unbroken, abs=1e-5)


def test_a_checkpointer_takes_a_stock_checkpoint_on_ranks_that_cannot_see_it(tmp_path, saved):
    nodes.skip_without_namespaces()
    checkpoint, unbroken = saved(through_accelerate, "zero3")
    shutil.copytree(checkpoint, tmp_path / "node0" / NAME)

    def work(rank):
        here = nodes.enter(tmp_path, rank)
        assert (here / NAME).exists() == (rank == 0)
        live = script("fsdp2", seed=1, model=partly_frozen, optimizer=two_groups)
        assert dts.Checkpointer(here / "new", live.state()).resume(here / NAME).step == SAVED
        return live.train(AFTER)

    assert run(work, per_node=1)[0] == pytest.approx(unbroken, abs=1e-5)


def exact_state(engine):
    """DeepSpeed's own view of the masters and the first moments, by name."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() < 3:
        # DeepSpeed links its accessors after the first group's step, when the other groups have no state yet.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    params = [(name, param) for name, param in engine.module.named_parameters() if param.requires_grad]
    masters = {f"master/{name}": safe_get_full_fp32_param(param).clone() for name, param in params}
    return masters | {f"exp_avg/{name}": safe_get_full_optimizer_state(p, "exp_avg").clone() for name, p in params}


@pytest.mark.parametrize(
    ("source", "precision", "config"),
    cases(
        [("zero3", "bf16", {}), ("zero2", "fp16", {})],
        [("zero1", "bf16", {})],
    ),
)
def test_an_engine_gets_the_exact_masters_the_loss_scale_and_its_client_state(tmp_path, source, precision, config):
    options = {"model": partly_frozen, "optimizer": two_groups, "precision": precision}

    def first(rank):
        live = script(source, **options, **config)
        live.train(BEFORE)
        live.model.save_checkpoint(tmp_path / "stock", client_state={"epoch": 4, "best": numpy.float64(0.5)})
        scale = live.model.optimizer.loss_scaler.cur_scale if precision == "fp16" else None
        return exact_state(live.model), scale, live.optimizer.param_groups[0]["lr"]

    def second(rank, folder):
        live = script("zero3" if source != "zero3" else "zero2", seed=1, **options)
        dts.register(live.model)
        _, client = live.model.load_checkpoint(folder)
        assert (client["epoch"], client["best"], live.model.global_steps) == (4, 0.5, SAVED)
        scale = live.model.optimizer.loss_scaler.cur_scale if precision == "fp16" else None
        return exact_state(live.model), scale, live.optimizer.param_groups[0]["lr"]

    expected, *numbers = run(first)[0]
    assert precision != "fp16" or numbers[0] != 2**8
    cli("consolidate", tmp_path / "stock", tmp_path / "portable", "--with-optimizer")
    stored = load_file(tmp_path / "portable/optimizer/state.safetensors")
    assert_same({name: stored[name] for name in expected}, expected)
    for folder in ("stock", "portable") if precision == "bf16" else ("stock",):
        found, *same_numbers = run(functools.partial(second, folder=tmp_path / folder), 3)[0]
        assert_same(found, expected)
        assert same_numbers == numbers


@sweep
@pytest.mark.parametrize(
    ("source", "precision", "config"),
    [
        *(("zero0", precision, {}) for precision in ("bf16", "fp16")),
        *(("zero2", precision, {"zero": {"round_robin_gradients": True}}) for precision in ("bf16", "fp16")),
        ("zero1", "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
    ],
)
def test_the_masters_are_those_of_our_own_save(tmp_path, source, precision, config):
    """DeepSpeed's accessors miss stage 0 and its BF16 optimizer, and are wrong under round_robin_gradients."""
    options = {"model": partly_frozen, "optimizer": two_groups, "precision": precision}

    def first(rank):
        live = script(source, **options, **config)
        live.train(BEFORE)
        live.model.save_checkpoint(tmp_path / "stock")
        dts.Checkpointer(tmp_path / "a", live.state()).save(SAVED)

    def second(rank):
        checkpointer = dts.Checkpointer(tmp_path / "b", script("zero3", seed=1, **options).state())
        checkpointer.save(checkpointer.resume(tmp_path / "stock").step)

    run(first)
    run(second, 3)
    assert_same(*(optimizer_state(tmp_path / name / NAME) for name in "ab"))


@pytest.mark.parametrize(
    ("loop", "source", "model"),
    cases(
        [(through_trainer, "zero3", lora), (through_trainer, "ddp", partly_frozen)],
        [
            *((through_accelerate, source, partly_frozen) for source in ("zero3", "ddp", "fsdp2:sharded", "fsdp1")),
            *((through_trainer, source, partly_frozen) for source in ("zero2", "fsdp2:sharded")),
            *((through_trainer, "ddp", lora), (through_trainer, "fsdp2", lora), (through_accelerate, "zero3", lora)),
        ],
    ),
)
def test_the_command_line_makes_it_portable(tmp_path, saved, loop, source, model):
    options = {"optimizer": one_group} if (loop, model) == (through_accelerate, lora) else {}
    checkpoint, unbroken = saved(loop, source, model=model, **options)
    out = tmp_path / "portable"
    cli("consolidate", checkpoint, out, "--with-optimizer")
    assert cli("verify", out)["findings"] == [] and cli("inspect", out)["resumes"]["step"] == SAVED
    assert losses(loop, "zero2", 3, tmp_path, out, model=model, **options) == pytest.approx(unbroken, abs=1e-5)
    if loop is through_trainer and model is lora:
        assert PeftModel.from_pretrained(llama(0), out).peft_config["default"].r == 2
    elif loop is through_trainer and source != "fsdp2:sharded":
        assert_same(*(weights(stock_model(LlamaForCausalLM, folder)) for folder in (out, checkpoint)))


def test_the_command_line_refuses_what_it_cannot_make_portable(tmp_path, saved):
    checkpoint, _ = saved(through_accelerate, "ddp")

    def error(source, *more, out=tmp_path / "out"):
        return cli("consolidate", source, out, "--with-optimizer", *more, status=2)["error"]

    assert "Leave out --dtype" in error(checkpoint, "--dtype", "bf16")
    assert "never changed" in error(checkpoint, out=checkpoint / "inside")
    assert "no finished checkpoint" in error(checkpoint.parent)
    shutil.copytree(checkpoint, tmp_path / "weights_only", ignore=shutil.ignore_patterns("optimizer.bin"))
    assert "no optimizer state" in error(tmp_path / "weights_only") and not (tmp_path / "out").exists()


def backwards(model):
    built = two_groups(model)
    return torch.optim.AdamW([{**group, "params": group["params"][::-1]} for group in built.param_groups])


def with_momentum(model):
    return torch.optim.SGD([{"params": group["params"]} for group in two_groups(model).param_groups], momentum=0.9)


def test_positions_that_prove_nothing_are_refused_and_nothing_is_loaded(tmp_path, saved):
    checkpoint, _ = saved(through_accelerate, "ddp")
    for optimizer, message in (
        (one_group, r"by position.*groups have \[\d+, \d+\] parameters"),
        (backwards, "by position.*has the shape"),
        (with_momentum, r"options \[betas, eps\], and the optimizer is SGD"),
    ):
        live = script("single", seed=1, model=partly_frozen, optimizer=optimizer)
        with pytest.raises(dts.MismatchError, match=message + r'.*fresh=\["optimizer"\]'):
            dts.Checkpointer(tmp_path, live.state()).resume(checkpoint)
        assert_same(weights(live.model), weights(partly_frozen(1)))

        assert dts.Checkpointer(tmp_path, live.state(), fresh=["optimizer"]).resume(checkpoint).step == SAVED
        stock = load_file(checkpoint / "model.safetensors")
        assert torch.equal(live.model.model.norm.weight, stock["model.norm.weight"]) and not live.optimizer.state


def test_frozen_parameters_in_only_one_of_the_optimizers_do_not_shift_the_positions(tmp_path, saved):
    checkpoint, unbroken = saved(through_accelerate, "single", 1, optimizer=one_group)
    found = losses(through_accelerate, "zero3", 2, tmp_path, checkpoint, optimizer=one_group)
    assert found == pytest.approx(unbroken, abs=1e-5)


def test_a_compiled_models_checkpoint_resumes_in_one_that_is_not(tmp_path):
    """Stock saves `_orig_mod.` before each name, and then finds none of them."""

    def work(rank):
        with torch.compiler.set_stance("force_eager"):
            unbroken = through_accelerate("single", tmp_path, model=lambda seed: torch.compile(llama(seed)))
        assert all(name.startswith("_orig_mod.") for name in load_file(tmp_path / NAME / "model.safetensors"))
        return through_accelerate("single", tmp_path, tmp_path / NAME, model=llama), unbroken

    found, unbroken = run(work, 1)[0]
    assert found == pytest.approx(unbroken, abs=1e-5)


def test_where_the_stock_load_fits_it_is_used(tmp_path, saved):
    checkpoint, unbroken = saved(through_accelerate, "zero2")

    def work(rank):
        live = accelerated("zero2", seed=1)
        live.accelerator.load_state(checkpoint)
        # Only DeepSpeed's own load sets this.
        return live.model.loaded_checkpoint_dp_world_size, live.train(AFTER)

    assert run(work)[0] == (2, unbroken)


def test_lost_or_mixed_shards_are_refused(tmp_path, saved):
    checkpoint, _ = saved(through_accelerate, "zero2")
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    shard = copy / "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    live = script("single", seed=1, model=partly_frozen, optimizer=two_groups)
    checkpointer = dts.Checkpointer(tmp_path / "new", live.state())

    later = torch.load(shard, weights_only=False)
    later["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1
    torch.save(later, shard)
    with pytest.raises(dts.DamagedError, match="from different steps"):
        checkpointer.resume(copy)
    shard.unlink()
    with pytest.raises(dts.DamagedError, match=r"rank 1's share.*copy the files of every node"):
        checkpointer.resume(copy)
    assert_same(weights(live.model), weights(partly_frozen(1)))


def test_a_malformed_piece_of_a_sharded_state_dict_is_found_before_anything_is_loaded(tmp_path, saved):
    copy = shutil.copytree(saved(through_accelerate, "fsdp2:sharded")[0], tmp_path / "copy")
    shard = copy / "optimizer_0/__1_0.distcp"
    data = shard.read_bytes()
    shard.write_bytes(data[:-2000] + bytes(2000))
    live = script("single", seed=1, model=partly_frozen, optimizer=two_groups)
    with pytest.raises(dts.DamagedError, match="malformed"):
        dts.Checkpointer(tmp_path / "new", live.state()).resume(copy)
    assert_same(weights(live.model), weights(partly_frozen(1)))


def test_trainer_refuses_to_take_the_weights_alone_from_deepspeed_where_the_optimizer_is_another(tmp_path, saved):
    """Stock looks only for optimizer.pt there, and goes on without it."""
    checkpoint, unbroken = saved(through_trainer, "zero3", model=lora)

    def work(rank):
        with pytest.raises(dts.MismatchError, match=r'SGD.*fresh=\["optimizer"\]'):
            through_trainer("single", tmp_path, checkpoint, model=lora, optim="sgd")
        options = {"model": lora, "optim": "sgd", "register": {"strict": False}}
        return through_trainer("single", tmp_path, checkpoint, **options), warnings

    found, said = run(work, 1)[0]
    assert found[0] == pytest.approx(unbroken[0], abs=1e-5)
    assert any("start anew" in line and "SGD" in line for line in said), said


def test_load_model_reads_every_stock_format(saved):
    for source in ("zero3", "fsdp2:sharded", "ddp", "zero2"):
        checkpoint, unbroken = saved(through_accelerate, source)
        live = script("single", seed=1)
        dts.load_model(live.model, checkpoint)
        assert live.train([SAVED]) == pytest.approx(unbroken[:1], abs=1e-5), source
