"""A tied model leaves every engine as the same bytes, and goes back into every engine."""

import gc
from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import deepspeed
import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.engines.model import describe
from dist_tiedsave.engines.optimizer import describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from tests.support import engines, models
from tests.support.engines import FSDP, ZERO, gathered
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.training import batch, job

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def frozen_step(model):
    return torch.optim.AdamW(model.parameters(), lr=0.0)


def run_each(work, cases, ranks=2):
    """Returns each rank's `work(case)`, for each case. The cases share processes, which works only for DeepSpeed."""

    def in_turn(rank):
        results = []
        for case in cases:
            print(f"Case {case}")  # a failure shows the rank's output
            results.append(work(case))
            engines.forget_accelerator()
        return results

    return list(zip(*run(in_turn, ranks), strict=True))


class Setup(NamedTuple):
    engine: str
    precision: str = "no"
    start: Mapping = {}

    @property
    def dtype(self):
        return DTYPES[self.precision] if self.engine in ZERO else torch.float32


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A folder with other weights for the same model, which stock code has written."""
    folder = tmp_path_factory.mktemp("other")
    llama(1).save_pretrained(folder)
    return folder


def export_and_fill(tmp_path, other, setups, ranks):
    def work(case):
        number, (engine, precision, start) = case
        live = job(engine, precision, optimizer=frozen_step, register=None, **start)
        live.train([0])
        dts.save_model(live.model, tmp_path / f"out{number}", max_shard_size=5000)
        with torch.no_grad():
            live.model(**batch(0))  # leaves some engines with gathered copies
        dts.load_model(live.model, other)
        loss = live.train([1])[0]
        return live.weights(), loss

    results = run_each(work, [(number, tuple(setup)) for number, setup in enumerate(setups)], ranks)
    for dtype in {setup.dtype for setup in setups}:
        dts.save_model(llama().to(dtype), tmp_path / str(dtype), max_shard_size=5000)
    saved, loaded, loaded_loss = weights(llama()), weights(llama(1)), llama(1)(**batch(1)).loss.item()
    for number, setup in enumerate(setups):
        print(setup)
        out = tmp_path / f"out{number}"
        for filled, loss in results[number]:
            assert_same(filled, loaded, setup.dtype)
            assert loss == pytest.approx(loaded_loss, abs=1e-5 if setup.precision == "no" else 2e-3)
        assert digests(out) == digests(tmp_path / str(setup.dtype))
        assert "lm_head.weight" not in stock_read(out)
        assert_same(weights(stock_model(LlamaForCausalLM, out)), saved, setup.dtype)


@pytest.mark.parametrize("ranks", [1, sweep(2), 3])
@pytest.mark.parametrize("engine", ["ddp", "zero", *FSDP])
def test_same_bytes_on_every_engine_and_loads_survive_a_step(tmp_path, other, engine, ranks):
    every_stage = [Setup(stage, "no" if ranks == 2 else "bf16") for stage in ZERO]
    export_and_fill(tmp_path, other, every_stage if engine == "zero" else [Setup(engine)], ranks)


PRECISIONS_AND_OFFLOAD = {
    "zero fp16": [Setup(engine, "fp16") for engine in ZERO],
    "zero bf16": [
        Setup("zero1", "bf16", {"deepspeed_config": {"data_types": {"grad_accum_dtype": "fp32"}}}),
        Setup("zero2", "bf16", {"zero": {"round_robin_gradients": True}}),
        Setup("zero2", "bf16", {"zero": OFFLOAD}),
        Setup("zero3", "bf16", {"zero": {**OFFLOAD, "offload_param": {"device": "cpu"}}}),
    ],
    **{f"{engine} bf16": [Setup(engine, "bf16")] for engine in FSDP},
    "NO_SHARD": [Setup("fsdp1", "no", {"fsdp": {"reshard_after_forward": "NO_SHARD"}})],
    "SHARD_GRAD_OP": [Setup("fsdp1-flat", "no", {"fsdp": {"reshard_after_forward": "SHARD_GRAD_OP"}})],
}


@pytest.mark.parametrize("name", PRECISIONS_AND_OFFLOAD)
def test_precisions_and_offload(tmp_path, other, name):
    export_and_fill(tmp_path, other, PRECISIONS_AND_OFFLOAD[name], 3)


def test_engine_with_no_optimizer(tmp_path, other):
    stages = ["zero0", "zero3"]  # DeepSpeed refuses stages 1 and 2 without an optimizer

    def work(engine):
        accelerator = engines.start(engine, "bf16")
        dts.register(accelerator)
        model = accelerator.prepare(llama())
        engines.assert_wrapped(engine, model)
        model(**batch(0))
        accelerator.save_state(tmp_path / engine)
        dts.load_model(model, other)
        loaded = gathered(model)
        accelerator.load_state(tmp_path / engine)
        return loaded, gathered(model)

    for engine, by_rank in zip(stages, run_each(work, stages), strict=True):
        for loaded, back in by_rank:
            assert_same(loaded, weights(llama(1)), torch.bfloat16)
            assert_same(back, weights(llama()), torch.bfloat16)
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / engine)), weights(llama()), torch.bfloat16)


def test_model_built_under_zero_init(tmp_path):
    llama().save_pretrained(tmp_path / "in")

    def work(rank):
        engines.start("zero3", zero_init=True)
        model = LlamaForCausalLM.from_pretrained(tmp_path / "in")
        assert model.model.norm.weight.numel() == 0
        dts.save_model(model, tmp_path / "out")

    run(work, 3)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama()))


def test_float32_takes_the_master_weights_even_from_the_bare_model(tmp_path):
    def work(engine):
        live = job(engine, "bf16", register=None)
        live.train(range(2))
        dts.save_model(live.model.module, tmp_path / engine, dtype=torch.float32)
        params = dict(live.model.module.named_parameters())
        if engine == "zero0":
            masters = live.model.optimizer.fp32_groups
            return dict(zip(params, (master.detach() for master in masters[0]), strict=True))
        return {name: deepspeed.utils.safe_get_full_fp32_param(param) for name, param in params.items()}

    for engine, (masters, *_) in zip(ZERO, run_each(work, ZERO, 3), strict=True):
        assert_same(stock_read(tmp_path / engine), masters)
        assert not any(torch.equal(value, value.bfloat16().float()) for value in masters.values()), engine


@pytest.mark.parametrize("engine", ["zero2", "fsdp1"])
def test_the_engine_of_a_bare_model_is_found_after_gc_freeze(other, engine):
    def work(rank):
        live = job(engine, optimizer=frozen_step, register=None)
        gc.freeze()
        dts.load_model(live.model.module, other)
        live.train([0])
        return live.weights()

    assert_same(run(work)[0], weights(llama(1)))


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_a_tensor_attribute_starts_no_search_that_undoes_gc_freeze(tmp_path, engine):
    def work(rank):
        live = job(engine, optimizer=frozen_step, register=None)
        live.train([0])
        live.model.module.cached_mask = torch.ones(3)
        gc.freeze()
        dts.save_model(live.model, tmp_path)
        return gc.get_freeze_count()

    assert all(run(work))
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama()))


@pytest.mark.parametrize("engine", ["zero2", "zero3", *FSDP])
def test_one_submodule_under_its_own_names(tmp_path, engine):
    def work(rank):
        live = job(engine, optimizer=frozen_step, register=None)
        live.train([0])
        bare = live.accelerator.unwrap_model(live.model)
        dts.save_model(bare.model, tmp_path / "base")
        dts.save_model(bare.model.layers[1].mlp, tmp_path / "mlp")

    run(work, 3)
    assert_same(stock_read(tmp_path / "base"), weights(llama().model))
    assert_same(stock_read(tmp_path / "mlp"), weights(llama().model.layers[1].mlp))


class ActorCritic(nn.Module):
    _no_split_modules = ("LlamaDecoderLayer",)

    def __init__(self, seed):
        super().__init__()
        self.policy = llama()
        self.critic = nn.ModuleDict({"backbone": self.policy.model, "value": nn.Linear(20, 1)})
        self.policy.model.norm.weight.requires_grad_(False)
        self.register_buffer("seen", torch.tensor(seed))
        self.register_buffer("cache", torch.ones(3), persistent=False)
        models.randomized(self, seed)


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp1", "fsdp2"])
def test_tied_model_inside_the_users_module(tmp_path, engine):
    dts.save_model(ActorCritic(1), tmp_path / "other")

    def work(rank):
        live = job(engine, model=ActorCritic, register=None, fsdp={"auto_wrap_policy": "no_wrap"})
        dts.save_model(live.model, tmp_path / "out")
        dts.load_model(live.model, tmp_path / "other")
        dts.save_model(live.model, tmp_path / "again")

    run(work)
    assert digests(tmp_path / "again") == digests(tmp_path / "other")
    assert len(stock_read(tmp_path / "out")) == len(list(ActorCritic(0).parameters())) + 1
    fresh = ActorCritic(2)
    dts.load_model(fresh, tmp_path / "out")
    assert_same(weights(fresh), weights(ActorCritic(0)))
    assert fresh.policy.lm_head.weight is fresh.critic["backbone"].embed_tokens.weight


@pytest.mark.parametrize("engine", ["zero3", "fsdp1", "fsdp2"])
def test_gathered_state_dict_on_all_ranks_or_the_main_one(tmp_path, engine):
    dts.save_model(llama(), tmp_path / "unwrapped")

    def work(rank):
        live = job(engine, register=None, zero={"stage3_gather_16bit_weights_on_model_save": True})
        state_dict = live.accelerator.get_state_dict(live.model)
        dts.save_model(live.model, tmp_path / "all", state_dict=state_dict, timeout=20)
        if rank == 0:
            dts.save_model(live.model, tmp_path / "main", state_dict=state_dict)
        live.accelerator.wait_for_everyone()
        dts.save_model(live.model, tmp_path / "main")
        if engine == "fsdp2":
            copies = {name: value.clone() for name, value in live.model.state_dict().items()}
            dts.save_model(live.model, tmp_path / "all", state_dict=copies)

    run(work)
    assert digests(tmp_path / "all") == digests(tmp_path / "main") == digests(tmp_path / "unwrapped")


def test_zero3_placeholders_are_refused_by_name(tmp_path):
    def work(rank):
        live = job("zero3", register=None)
        if rank == 0:
            with pytest.raises(dts.UnsupportedError, match=r"model.embed_tokens.weight has shape \(0,\).*placeholder"):
                dts.save_model(live.model, tmp_path / "out", state_dict=live.model.module.state_dict())
            with pytest.raises(dts.UnsupportedError, match="is sharded"):
                dts.save_file(dict(live.model.named_parameters()), tmp_path / "x.safetensors")

    run(work)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_main_process_saves_alone_where_it_holds_everything(tmp_path, engine):
    def work(rank):
        live = job(engine, register=None)
        if rank == 0:
            dts.save_model(live.model, tmp_path / "main", timeout=5)
        return dts.save_model(live.model, tmp_path / f"rank{rank}").files

    files = run(work)
    assert "model.safetensors" in files[0] and files[1] == ()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["main", "rank0"]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "main")), weights(llama()))


def test_a_tie_that_prepare_broke_is_reported(tmp_path):
    def work(rank):
        accelerator = engines.start("fsdp1-flat", fsdp={"transformer_cls_names_to_wrap": ["LlamaModel"]})
        dts.register(accelerator)
        model = accelerator.prepare(llama())
        dts.save_model(model, tmp_path)
        return warnings

    said = run(work)[0]
    assert any("prepare() untied lm_head.weight, model.embed_tokens.weight" in line for line in said)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama()))


def test_stock_zero_files_load(tmp_path):
    def work(rank):
        live = job("zero2", register=None)
        live.accelerator.save_state(tmp_path)
        model = llama(1)
        dts.load_model(model, tmp_path)
        return weights(model)

    assert_same(run(work)[0], weights(llama()))


def test_a_gathered_save_and_a_collective_one_are_told_apart(tmp_path):
    """No collective of the job's lies between the saves, and their folders have one name."""
    dts.save_model(llama(1), tmp_path / "gathered")
    dts.save_model(llama(), tmp_path / "live")

    def work(rank):
        model = job("zero3", register=None).model
        state_dict = None if rank else weights(llama(1))  # as get_state_dict gives it under ZeRO-3

        def save(name, state_dict=None):
            return bool(dts.save_model(model, tmp_path / name / "final", state_dict=state_dict, timeout=20).files)

        took_part = []
        if rank == 0:
            save("main only", state_dict)
        took_part.append(save("then collective"))
        if rank == 0:
            save("twice", state_dict)
        took_part.append(save("twice"))
        took_part.append(save("twice again", state_dict))
        took_part.append(save("twice again"))
        took_part.append(save(f"node {rank}", state_dict))
        took_part.append(save(f"collective on node {rank}"))
        for name, given in (("first in a loop", state_dict), ("second in a loop", None)):
            if rank == 0 or name == "second in a loop":
                save(name, given)
        took_part.append(save(f"last on node {rank}", state_dict))
        return took_part

    assert run(work) == [[True] * 7, [True, True, False, True, False, True, False]]
    for name in ("main only", "node 0", "first in a loop", "last on node 0"):
        assert digests(tmp_path / name / "final") == digests(tmp_path / "gathered"), name
    for name in ("then collective", "twice", "twice again", "collective on node 0", "second in a loop"):
        assert digests(tmp_path / name / "final") == digests(tmp_path / "live"), name


def zenflow_engine(stage):
    deepspeed.init_distributed("gloo")
    zenflow = {"select_strategy": "step", "select_interval": 2, "update_interval": 2}
    config, model = engines.zero_config(stage, zero={**OFFLOAD, "zenflow": zenflow}), llama()
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}  # ZenFlow's second optimizer reads this
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def test_zenflow_under_zero3_is_refused_until_its_matrices_are_turned_back(tmp_path, other):
    def work(rank):
        engine = zenflow_engine(3)
        held = gathered(engine)
        refusal = "embed_tokens.weight is held transposed by ZenFlow"
        for state_dict in (None, held):
            with pytest.raises(dts.UnsupportedError, match=refusal) if rank == 0 or not state_dict else nullcontext():
                dts.save_model(engine, tmp_path / "refused", state_dict=state_dict)
        with pytest.raises(dts.UnsupportedError, match=refusal):
            dts.load_model(engine, other)
        dts.save_model(engine, tmp_path / "out", state_dict={name: value.t() for name, value in held.items()})

    run(work)
    assert not (tmp_path / "refused").exists()
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama()))


def test_zenflow_under_zero2_is_exact(tmp_path, other):
    def work(rank):
        engine = zenflow_engine(2)
        live = gathered(engine)  # the oracle, since starting ZenFlow itself reorders the values
        dts.save_model(engine, tmp_path / "out")
        dts.load_model(engine, other)
        with pytest.raises(NotPortableError, match="ZenFlow"):
            describe_optimizer(engine.optimizer, [describe(engine)])
        return live, gathered(engine)

    live, filled = run(work)[0]
    assert_same(filled, weights(llama(1)))
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), live)


def test_a_users_subclass_of_deepspeeds_optimizer_does_not_undo_a_load(tmp_path, other):
    def work(rank):
        live = job("zero2", "bf16", optimizer=frozen_step, register=None)
        live.model.optimizer.__class__ = type("Mine", (type(live.model.optimizer),), {"__module__": "mine"})
        dts.load_model(live.model, other)
        live.train([0])
        with pytest.raises(dts.UnsupportedError, match="Mine is a subclass of DeepSpeed's optimizer"):
            dts.save_model(live.model, tmp_path / "out", dtype=torch.float32)
        return live.weights()

    assert_same(run(work)[0], weights(llama(1)), torch.bfloat16)
