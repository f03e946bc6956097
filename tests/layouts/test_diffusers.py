"""diffusers models. The oracles are diffusers' own save_pretrained and from_pretrained."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
from accelerate import load_checkpoint_in_model
from peft import LoraConfig
from torch import nn
from transformers import Trainer, TrainingArguments

import dist_tiedsave as dts
from tests.support import engines, ranks, wrapped
from tests.support.cli import cli, text
from tests.support.marks import sweep
from tests.support.models import assert_same, stock_read, weights
from tests.support.ranks import run
from tests.support.wrapped import DiTTransformer2DModel, Trained, UNet2DModel, dit, open_diffusers, unet

SINGLE = "diffusion_pytorch_model.safetensors"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "tiedsave.json")


def as_released(patch):
    """Release 0.1.0 took a diffusers model for a plain module."""
    patch.setattr("dist_tiedsave.layouts.is_diffusers", lambda _: False)


def test_from_pretrained_opens_a_unet_and_a_transformer_from_every_engine(tmp_path):
    def work(rank):
        engines.start_process_group("zero3")
        found = {}
        for engine in wrapped.ENGINES:
            for build in (unet, dit):
                job, out = Trained(engine, build()).step(), tmp_path / engine / build.__name__
                found[engine, build.__name__] = saved = job.weights()
                dts.save_model(job.model, out / "export")
                with dts.register(job.bare):
                    job.bare.save_pretrained(out / "own", variant="ema", max_shard_size=5000)
                torch.distributed.barrier()
                job.step()
                dts.load_model(job.model, out / "own")
                assert_same(job.weights(), saved)
        return found

    for (engine, name), expected in run(work)[0].items():
        cls, out = {"unet": UNet2DModel, "dit": DiTTransformer2DModel}[name], tmp_path / engine / name
        assert names_in(out / "export") == ["config.json", SINGLE]
        assert json.loads((out / "export/config.json").read_text())["_class_name"] == cls.__name__
        assert_same(weights(open_diffusers(cls, out / "export")), expected)
        assert_same(weights(open_diffusers(cls, out / "own", variant="ema")), expected)


def test_the_files_are_those_of_the_stock_method_and_the_live_config_stays(tmp_path):
    model = unet()
    model.register_to_config(note="mine")
    before = dict(model.config)
    del before["_class_name"]
    model._internal_dict = type(model.config)(before)
    with dts.register(model):
        model.save_pretrained(tmp_path / "ours")
        model.save_pretrained(tmp_path / "ours", variant="fp16", max_shard_size=5000)
        assert dict(model.config) == before
    model.save_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "stock", variant="fp16", max_shard_size=5000)

    def kinds(folder):
        return {name.partition("-")[0] for name in names_in(tmp_path / folder)}

    assert kinds("ours") == kinds("stock") and len(kinds("ours")) == 4
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))


def test_a_smaller_save_leaves_no_index_to_hide_it_and_keeps_other_variants(tmp_path):
    unet(2).save_pretrained(tmp_path, variant="ema")
    unet(1).save_pretrained(tmp_path, max_shard_size=5000)
    dts.save_model(unet(), tmp_path)
    assert names_in(tmp_path) == ["config.json", "diffusion_pytorch_model.ema.safetensors", SINGLE]
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path)), weights(unet()))


def test_load_model_reads_what_from_pretrained_reads(tmp_path):
    unet(1).save_pretrained(tmp_path)
    unet(2).save_pretrained(tmp_path, max_shard_size=5000)  # stock leaves the single file behind
    unet(3).save_pretrained(tmp_path, safe_serialization=False)
    model = unet()
    dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(open_diffusers(UNet2DModel, tmp_path)))

    unet(4).save_pretrained(tmp_path, variant="ema", max_shard_size=5000)
    dts.load_model(model, tmp_path / "diffusion_pytorch_model.safetensors.index.ema.json")
    assert_same(weights(model), weights(unet(4)))
    unet(5).save_pretrained(tmp_path / "pickled", safe_serialization=False)
    dts.load_model(model, tmp_path / "pickled")
    assert_same(weights(model), weights(unet(5)))


def test_load_model_takes_old_names_of_attention_and_refuses_to_guess_a_variant(tmp_path):
    old = {name.replace("to_q", "query").replace("to_out.0", "proj_attn"): v for name, v in weights(unet(1)).items()}
    for variant in ("fp16", "ema"):
        safetensors.torch.save_file(old, tmp_path / f"diffusion_pytorch_model.{variant}.safetensors")
    model = unet()
    with pytest.raises(dts.UsageError, match="Give the path of the file"):
        dts.load_model(model, tmp_path)
    dts.load_model(model, tmp_path / "diffusion_pytorch_model.ema.safetensors")
    assert any("query" in name for name in old)
    assert_same(weights(model), weights(unet(1)))


def test_a_tie_is_written_under_both_names(tmp_path):
    model = dit()
    attention = model.transformer_blocks[0].attn1
    attention.to_k.weight = attention.to_q.weight
    dts.save_model(model, tmp_path)
    assert_same(weights(open_diffusers(DiTTransformer2DModel, tmp_path)), weights(model))


def test_a_model_with_an_adapter_is_saved_whole_as_in_stock_and_opens_merged(tmp_path):
    model = wrapped.conditional().requires_grad_(False)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    dts.save_model(model, tmp_path / "whole")
    dts.save_model(model, tmp_path / "trained", trainable_only=True)
    stored = stock_read(tmp_path / "whole")
    assert_same({name: stored[name] for name in weights(model)}, weights(model))
    opened = type(model).from_pretrained(tmp_path / "whole")
    merged = copy.deepcopy(model)
    merged.fuse_lora()
    merged.unload_lora()
    assert_same(weights(opened), weights(merged))
    assert names_in(tmp_path / "trained") == [SINGLE]
    assert_same(stock_read(tmp_path / "trained"), {n: v for n, v in weights(model).items() if "lora" in n})


def test_a_config_that_is_not_json_does_not_lose_the_weights(tmp_path, caplog):
    model = unet()
    model.register_to_config(activation=nn.GELU)
    dts.save_model(model, tmp_path)
    assert "saved with no config" in caplog.text and names_in(tmp_path) == [SINGLE]


def test_a_pipeline_saves_through_a_registered_model_and_pickles_go_to_stock(tmp_path, caplog):
    from diffusers import DDPMPipeline, DDPMScheduler

    model = unet()
    with dts.register(model):
        DDPMPipeline(model, DDPMScheduler()).save_pretrained(tmp_path, variant="fp16")
        assert (tmp_path / "unet/tiedsave.json").exists()
        dts.save_model(unet(1), tmp_path / "pickled")
        model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert_same(weights(DDPMPipeline.from_pretrained(tmp_path, variant="fp16").unet), weights(model))
    assert "goes to the stock code" in caplog.text
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path / "pickled")), weights(model))
    assert cli("inspect", tmp_path)["architecture"] == "UNet2DModel"
    assert cli("verify", tmp_path)["also_checked"]["unet/diffusion_pytorch_model.fp16"] == "UNet2DModel"


def test_what_the_released_layout_stored_loads_resumes_and_is_replaced(tmp_path, monkeypatch):
    job, folder = Trained("plain", unet()).step(), tmp_path / "checkpoint-1"
    with monkeypatch.context() as patch:
        as_released(patch)
        dts.Checkpointer(tmp_path, job.state).save(1)
    assert "model.safetensors" in names_in(folder) and SINGLE not in names_in(folder)

    model = unet(1)
    dts.load_model(model, folder)
    assert_same(weights(model), job.weights())
    dts.save_model(model, folder)  # the same weights, so it still resumes
    assert "model.safetensors" not in names_in(folder)
    resumed = Trained("plain", unet(1))
    dts.Checkpointer(tmp_path, resumed.state).resume()
    assert_same(resumed.step().weights(), job.step().weights())

    with monkeypatch.context() as patch:
        as_released(patch)
        dts.Checkpointer(tmp_path, job.state).save(2)
    resumed = Trained("plain", unet(1))
    dts.Checkpointer(tmp_path, resumed.state).resume()
    assert_same(resumed.step().weights(), job.step().weights())
    dts.save_model(unet(2), tmp_path / "checkpoint-2")
    resumed = Trained("plain", unet(1))
    dts.Checkpointer(tmp_path, resumed.state).resume()
    assert_same(resumed.step().weights(), job.weights())
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path / "checkpoint-2")), weights(unet(2)))


@pytest.mark.parametrize("max_shard_size", ["2GB", 5000])
def test_what_the_released_layout_saved_over_a_pretrained_folder_counts(tmp_path, monkeypatch, caplog, max_shard_size):
    folder, model = tmp_path / "unet", unet(2)
    unet().save_pretrained(folder)
    with monkeypatch.context() as patch:
        as_released(patch)
        dts.save_model(unet(1), folder, max_shard_size=max_shard_size)
    dts.load_model(model, folder)
    assert_same(weights(model), weights(unet(1)))
    assert "from_pretrained reads the others" in caplog.text
    cli("consolidate", folder, tmp_path / "out")
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path / "out")), weights(unet(1)))

    dts.save_model(unet(3), folder)
    assert names_in(folder) == ["config.json", SINGLE]
    dts.load_model(model, folder)
    assert_same(weights(model), weights(unet(3)))


def prepared(engine, seed, **register):
    accelerator = engines.start(engine, fsdp={"auto_wrap_policy": None})
    if register.pop("registered", True):
        dts.register(accelerator, **register)
    bare = unet(seed)
    model, optimizer = engines.prepare(accelerator, engine, bare)

    def step():
        accelerator.backward(wrapped.loss_of(model, bare))
        optimizer.step()
        optimizer.zero_grad()
        return engines.gathered(model)

    return accelerator, model, step


def test_stock_accelerate_still_reads_what_it_could_before(tmp_path):
    def work(rank):
        accelerator, model, step = prepared("single", 0, native=True)
        saved = step()
        accelerator.save_state(tmp_path / "native")
        accelerator.save_model(model, tmp_path / "single")
        accelerator.save_model(model, tmp_path / "shards", max_shard_size=5000)
        accelerator._tiedsave_handle.remove()
        accelerator.save_state(tmp_path / "stock")
        accelerator.register_save_state_pre_hook(dts.save_hook(accelerator))
        accelerator.save_state(tmp_path / "bare")
        expected = step()
        config = tmp_path / "single"
        cli("consolidate", tmp_path / "stock", tmp_path / "portable", "--with-optimizer", "--config", config)
        assert "class not recorded" in text("inspect", tmp_path / "portable")
        readers = [("native", False), ("bare", False), ("stock", True), ("native", True), ("portable", True)]
        for name, registered in readers:
            accelerator, _, step = prepared("single", 1, registered=registered)
            accelerator.load_state(tmp_path / name)
            assert_same(step(), expected)
        return saved

    (saved,) = run(work, 1)
    for name in ("single", "shards"):
        model = unet(1)
        load_checkpoint_in_model(model, tmp_path / name, strict=name == "single")
        assert_same(weights(model), saved)
    for name in ("native", "bare", "single", "shards", "portable"):
        assert_same(weights(open_diffusers(UNet2DModel, tmp_path / name)), saved)
    assert (tmp_path / "shards/model.safetensors.index.json").exists()
    for name in ("single", "shards"):
        dts.save_model(unet(2), tmp_path / name)
        assert names_in(tmp_path / name) == ["config.json", SINGLE]


def test_an_unregistered_trainer_resumes_from_a_model_that_needs_several_files(tmp_path):
    class Denoiser(Trainer):
        def compute_loss(self, model, inputs, **_):
            return wrapped.loss_of(model, model)

    def work(rank):
        engines.start_process_group("single")
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "remove_unused_columns": False}
        args = TrainingArguments(str(tmp_path), **engines.trainer_arguments("single"), **options)
        first, second = (Denoiser(unet(seed), args, train_dataset=[{"row": 0}]) for seed in (0, 1))
        with dts.register(first, native=True, max_shard_size=5000):
            first.train()
            first.save_model(str(tmp_path / "final"))
        second.args.save_strategy = "no"
        second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        assert_same(weights(second.model), weights(first.model))
        return weights(first.model)

    (expected,) = run(work, 1)
    for folder in (tmp_path / "checkpoint-2", tmp_path / "final"):
        assert (folder / "model.safetensors.index.json").exists()
        assert_same(weights(open_diffusers(UNet2DModel, folder)), expected)
        cli("verify", folder)


def add_script_hooks(accelerator):
    """What diffusers' training scripts do."""

    def save(models, state_dicts, folder):
        if accelerator.is_main_process:
            for model in models:
                accelerator.unwrap_model(model).save_pretrained(f"{folder}/unet")
                if state_dicts:
                    state_dicts.pop()

    def load(models, folder):
        while models:
            stored = UNet2DModel.from_pretrained(folder, subfolder="unet")
            accelerator.unwrap_model(models.pop()).load_state_dict(stored.state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


@pytest.mark.parametrize(
    "engine",
    ["zero3", *(sweep(e) for e in ("ddp", "zero1", "zero2", "fsdp1", "fsdp2"))],
)
def test_save_state_with_and_without_a_scripts_own_hooks(tmp_path, engine):
    def work(rank):
        accelerator, _, step = prepared(engine, 0)
        saved = step()
        accelerator.save_state(tmp_path / "plain")
        add_script_hooks(accelerator)
        accelerator.save_state(tmp_path / "hooked")
        expected = step()
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path / "hooked")
        assert_same(step(), expected)
        return saved

    saved = run(work)[0]
    for folder in ("plain", "hooked/unet"):
        assert_same(weights(open_diffusers(UNet2DModel, tmp_path / folder)), saved)
    assert cli("verify", tmp_path / "hooked")["also_checked"]["unet/diffusion_pytorch_model"] == "UNet2DModel"
    assert cli("inspect", tmp_path / "hooked")["resumes"]["optimizers"] == 1


def test_calls_that_cannot_be_served_on_a_sharded_model_are_told_so(tmp_path):
    def work(rank):
        accelerator, model, _ = prepared("zero3", 0, timeout=20)

        def save_averaged(models, _, folder):
            shard = next(model.parameters()).ds_tensor
            shard.data += 1
            model.module.save_pretrained(f"{folder}/ema")
            shard.data -= 1

        accelerator.register_save_state_pre_hook(save_averaged)
        with pytest.raises(dts.TiedSaveError, match="were changed after its save_pretrained"):
            accelerator.save_state(tmp_path / "averaged")

        model.module.save_pretrained(tmp_path / "pickled", safe_serialization=False)
        assert any("only our writer can gather" in warning for warning in ranks.warnings)
        dts.register(accelerator, timeout=0.5)
        if rank == 0:
            with pytest.raises(dts.RankError, match="Call it on every rank"):
                model.module.save_pretrained(tmp_path / "alone")

    run(work)
    assert names_in(tmp_path) == ["pickled"]
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path / "pickled")), weights(unet()))


def test_the_command_line_keeps_diffusers_names(tmp_path, monkeypatch):
    model, stock = unet(), tmp_path / "stock"
    model.save_pretrained(stock)
    unet(1).save_pretrained(stock, variant="ema", max_shard_size=5000)
    summary = cli("inspect", stock)
    assert (summary["architecture"], summary["other_weights"]) == ("UNet2DModel", ["diffusion_pytorch_model.ema"])
    assert cli("verify", stock)["also_checked"] == {"diffusion_pytorch_model.ema": "UNet2DModel"}

    index = stock / "diffusion_pytorch_model.safetensors.index.ema.json"
    cli("consolidate", index, tmp_path / "ema")
    assert_same(weights(open_diffusers(UNet2DModel, tmp_path / "ema")), weights(unet(1)))
    assert cli("diff", stock, index, status=1)["differences"]

    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with monkeypatch.context() as patch:
        as_released(patch)
        dts.save_model(model, tmp_path / "released")
    shutil.copytree(stock, tmp_path / "compiled")
    safetensors.torch.save_file(
        {f"_orig_mod.{n}": v for n, v in weights(model).items()}, tmp_path / "compiled" / SINGLE
    )
    for command, source in (("consolidate", "pickled"), ("consolidate", "released"), ("repair", "compiled")):
        out = tmp_path / f"from-{source}"
        cli(command, tmp_path / source, out, "--config", stock)
        assert names_in(out) == ["config.json", SINGLE]
        assert json.loads((out / "config.json").read_text()) == json.loads((stock / "config.json").read_text())
        assert_same(weights(open_diffusers(UNet2DModel, out)), weights(model))
        assert cli("diff", out, stock)["compared"] == len(weights(model))

    safetensors.torch.save_file(dict(list(weights(model).items())[1:]), stock / SINGLE)
    (finding,) = cli("verify", stock, status=1)["findings"]
    assert (finding["kind"], finding["subjects"]) == ("missing", ["conv_in.weight"])
