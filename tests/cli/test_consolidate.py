"""Checkpoints that the stock tools wrote, against the live model and zero_to_fp32.py."""

import json
import subprocess
import sys

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from peft import PeftModel
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.engines.test_export import ActorCritic
from tests.hooks.test_trainer import train
from tests.layouts.test_peft import adapted
from tests.support import models
from tests.support.cli import cli
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job, two_groups


def partly_frozen(seed):
    model = llama(seed)
    model.model.layers[0].mlp.requires_grad_(False)
    model.model.register_buffer("seen", torch.arange(3))
    return model


def stock_checkpoint(path, engine, ranks, precision="no", **options):
    def work(rank):
        live = job(engine, precision, register=None, **options)
        live.train(range(2))
        live.accelerator.save_state(path)
        return live.weights()

    return run(work, ranks)[0]


@pytest.mark.parametrize(
    ("engine", "ranks", "precision", "start"),
    [
        ("zero0", 2, "bf16", {}),
        ("zero1", 3, "bf16", {}),
        ("zero1", 2, "bf16", {"deepspeed_config": {"data_types": {"grad_accum_dtype": "fp32"}}}),
        ("zero2", 2, "no", {}),
        ("zero2", 3, "fp16", {"zero": {"round_robin_gradients": True}}),
        ("zero3", 2, "no", {}),
        ("zero3", 3, "bf16", {}),
    ],
)
def test_deepspeed(tmp_path, engine, ranks, precision, start):
    live = stock_checkpoint(
        tmp_path / "src", engine, ranks, precision, model=partly_frozen, optimizer=two_groups, **start
    )
    llama().config.save_pretrained(tmp_path / "config")  # it has no `architectures`
    before = digests(tmp_path / "src", "*")
    cli("consolidate", tmp_path / "src", tmp_path / "out", "--config", tmp_path / "config", "--max-shard-size", "9KB")
    assert_same(stock_read(tmp_path / "out"), {name: value for name, value in live.items() if name != "lm_head.weight"})
    assert_same(
        weights(LlamaForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")),
        {n: live[n] for n in weights(llama())},
    )
    assert cli("diff", tmp_path / "src", tmp_path / "out")["compared"] == len(live)
    assert cli("inspect", tmp_path / "src")["ties"] == {"lm_head.weight": "model.embed_tokens.weight"}

    if not at_least("deepspeed", "0.19.6") and (engine == "zero0" or "deepspeed_config" in start):
        pytest.skip("stock DeepSpeed 0.18.4 saves no master weights with these settings")
    cli("consolidate", f"{tmp_path}/src/pytorch_model/", tmp_path / "wide", "--dtype", "fp32")
    wide = stock_read(tmp_path / "wide")
    assert_same({name: value.to(live[name].dtype) for name, value in wide.items()}, live)
    assert torch.equal(wide["lm_head.weight"], live["lm_head.weight"].float()) == (precision == "no")
    if engine != "zero0" and "deepspeed_config" not in start:
        theirs = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "src")
        del theirs["model.seen"]  # older releases of that script turn an integer buffer into floats
        assert_same({name: wide[name] for name in theirs}, theirs, torch.float32)
    assert digests(tmp_path / "src", "*") == before


def test_zero3_names_of_a_shared_module(tmp_path):
    def work(rank):
        job("zero3", model=ActorCritic, register=None).accelerator.save_state(tmp_path / "src")

    run(work)
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    assert_same(stock_read(tmp_path / "out"), weights(ActorCritic(0)))


@pytest.mark.parametrize(
    ("engine", "ranks", "kind", "build"),
    [
        ("fsdp1", 3, "SHARDED_STATE_DICT", llama),
        ("fsdp1", 2, "FULL_STATE_DICT", llama),
        ("fsdp2", 2, "SHARDED_STATE_DICT", models.mixtral),
        ("fsdp2", 3, "SHARDED_STATE_DICT", llama),
    ],
)
def test_fsdp(tmp_path, engine, ranks, kind, build):
    model = build()
    model.load_state_dict(
        stock_checkpoint(tmp_path / "src", engine, ranks, model=build, fsdp={"state_dict_type": kind})
    )
    model.config.save_pretrained(tmp_path / "src")
    dts.save_model(model, tmp_path / "live")
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    assert digests(tmp_path / "out") == digests(tmp_path / "live")
    assert stock_model(type(model), tmp_path / "out")
    assert cli("verify", tmp_path / "src")["ties"] == [
        ["lm_head.weight", "model.embed_tokens.weight", "stored twice, equal"]
    ]
    cli("diff", tmp_path / "src", tmp_path / "live")


def test_distributed_checkpoint_with_column_shards_beside_an_optimizer(tmp_path):
    full = {"w": torch.arange(35.0).view(5, 7), "turned": torch.arange(6).view(2, 3).T, "scalar": torch.tensor(2.0)}

    def work(rank):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        torch.distributed.init_process_group("gloo")
        model = full | {"w": distribute_tensor(full["w"], init_device_mesh("cpu", (3,)), [Shard(1)])}
        dcp.save(
            {"model": model, "optimizer": {"state": {"w": torch.ones(2)}, "lr": 0.1}}, checkpoint_id=tmp_path / "src"
        )

    run(work, 3)
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    assert_same(stock_read(tmp_path / "out"), full)
    (tmp_path / "src/__1_0.distcp").unlink()
    assert "__1_0.distcp is missing, and it holds one rank's" in cli("verify", tmp_path / "src", status=2)["error"]


def test_a_trainer_checkpoint_brings_its_config_and_tokenizer(tmp_path):
    live = train("zero3", 2, tmp_path, register=None)
    for source in ("checkpoint-6", "checkpoint-6/global_step6"):
        cli("consolidate", tmp_path / source, tmp_path / "out")
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), live)
        assert (tmp_path / "out/tokenizer.json").exists() and not (tmp_path / "out/trainer_state.json").exists()
    (tmp_path / "checkpoint-6/global_step6/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    assert "rank 1's share" in cli("consolidate", tmp_path / "checkpoint-6", tmp_path / "no", status=2)["error"]
    assert "such as checkpoint-6" in cli("consolidate", tmp_path, tmp_path / "no", status=2)["error"]
    assert not (tmp_path / "no").exists()


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_placeholders_is_rescued_from_the_engines_files(tmp_path):
    def work(rank):
        live = job("zero3", model=lambda seed: adapted("modules to save"), register=None)
        live.accelerator.save_state(tmp_path / "src")
        live.model.module.save_pretrained(
            tmp_path / "src", is_main_process=rank == 0, state_dict=live.model.module.state_dict()
        )

    run(work)
    assert cli("verify", tmp_path / "src", status=1)["findings"][0]["kind"] == "placeholder"
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    rescued = PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert torch.equal(models.logits(rescued), models.logits(adapted("modules to save")))

    # transformers 4's Trainer saves no tensors there. The second header is how safetensors 0.4 writes that.
    for header in (b'{"__metadata__":{"format":"pt"}}', b'{},"__metadata__":{"format":"pt"}}'):
        (tmp_path / "src/adapter_model.safetensors").write_bytes((40).to_bytes(8, "little") + header.ljust(40))
        assert "no tensors" in cli("verify", tmp_path / "src", status=1)["findings"][0]["problem"]
        cli("consolidate", tmp_path / "src", tmp_path / "from empty")
        assert digests(tmp_path / "from empty") == digests(tmp_path / "out")


@pytest.mark.parametrize("build", [llama, models.mixtral])
def test_our_own_checkpoint_gives_its_masters(tmp_path, build):
    def work(rank):
        live = job("zero3", "bf16", model=lambda seed: build(seed, intermediate_size=32, hidden_size=16))
        live.train(range(2))
        live.accelerator.save_state(tmp_path / "src")
        dts.save_model(live.model, tmp_path / "live", dtype=torch.float32)

    run(work)
    cli("consolidate", tmp_path / "src", tmp_path / "out", "--dtype", "float32")
    assert digests(tmp_path / "out") == digests(tmp_path / "live")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"
    victim = tmp_path / "src/model.safetensors"
    victim.write_bytes(victim.read_bytes()[:-1] + b"\x00")
    assert "checksum" in cli("consolidate", tmp_path / "src", tmp_path / "no", status=2)["error"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("build", [llama, models.bert, lambda: models.t5(flan=True)])
def test_pytorch_model_bin(tmp_path, build, sharded):
    model, source = build(), tmp_path / "src"
    model.config.save_pretrained(source)
    state = {f"module.{name}": value for name, value in model.state_dict().items()}
    files = {
        name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" if sharded else "pytorch_model.bin"
        for i, name in enumerate(state)
    }
    for file in set(files.values()):
        torch.save(
            {name: state[name] for name in state if files[name] == file},
            source / file,
            _use_new_zipfile_serialization=sharded,
        )
    if sharded:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    cli("consolidate", source, tmp_path / "out")
    back = stock_model(type(model), tmp_path / "out")
    assert_same(weights(back), weights(model))
    assert torch.equal(models.logits(back), models.logits(model))
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [type(model).__name__]


def test_it_runs_without_deepspeed(tmp_path):
    live = stock_checkpoint(tmp_path / "src", "zero3", 2)
    code = "import sys; sys.modules['deepspeed'] = None; from dist_tiedsave.cli.main import run; run()"
    subprocess.run([sys.executable, "-c", code, "consolidate", tmp_path / "src", tmp_path / "out"], check=True)
    assert_same(stock_read(tmp_path / "out"), live)


@pytest.mark.parametrize("frozen", ["model.embed_tokens", "model.layers"])
@pytest.mark.parametrize("with_config", [False, True])
def test_zero3_files_without_the_frozen_parameters_give_the_trained_weights(tmp_path, frozen, with_config):
    def build(seed):
        model = llama(seed)
        model.get_submodule(frozen).requires_grad_(False)
        return model

    def work(rank):
        live = job("zero3", model=build, optimizer=two_groups, register=None)
        live.train(range(2))
        live.accelerator.save_state(tmp_path / "src", exclude_frozen_parameters=True)
        return live.weights()

    live = run(work)[0]
    if with_config:
        llama().config.save_pretrained(tmp_path / "src")
    assert "without frozen parameters" in str(cli("consolidate", tmp_path / "src", tmp_path / "out")["notes"])
    assert not (tmp_path / "out/config.json").exists() and not cli("verify", tmp_path / "src")["findings"]
    model = build(0)
    dts.load_model(model, tmp_path / "out")
    assert_same(weights(model), live)
