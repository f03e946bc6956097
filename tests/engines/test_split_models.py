"""Exports and loads under model parallelism. The oracle is the same model in one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import nn
from transformers import LlamaForCausalLM, Phi3Config, Phi3ForCausalLM

import dist_tiedsave as dts
from tests.engines.test_parallel import distributed, needs_sizes
from tests.support import models, parallel
from tests.support.models import assert_same, digests, llama, logits, stock_model, stock_read, weights
from tests.support.parallel import export_whole, needs_maps, start
from tests.support.ranks import run


def case(setup, ranks, *, sweep=False):
    marks = [needs_maps] * setup.startswith("auto") + [pytest.mark.sweep] * sweep
    return pytest.param(setup, ranks, marks=marks)


@functools.cache
def losses_on_one_rank(kind):
    setup = "moe:1:0" if kind == "moe" else f"{kind}:single"
    return run(lambda rank: start(setup, 1).train([0, 1]), 1)[0]


def same_files(first, second):
    assert digests(first) == digests(second) != {}
    assert digests(first, "*config.json") == digests(second, "*config.json")


@pytest.mark.parametrize(
    ("setup", "ranks"),
    [
        *(case("autotp:4:1", 4), case("autotp:2:3", 4), case("autoep:2:0", 2), case("autoep:2:3", 4)),
        *(case("moe:2:2", 2), case("pipeline:3:0", 3)),
        *(case(setup, 4, sweep=True) for setup in ("autotp:2:0", "autotp:2:2", "autoep:4:1", "autoep:2:2")),
        *(case(setup, 4, sweep=True) for setup in ("moe:4:0", "moe:2:1", "pipeline:2:1")),
    ],
)
def test_an_export_has_the_bytes_of_one_process_and_a_load_fills_every_share(tmp_path, setup, ranks):
    kind = setup.split(":")[0]
    for seed in range(2):
        export_whole(kind, seed, tmp_path / f"whole{seed}", max_shard_size="9KB")

    def work(rank):
        live = start(setup)
        dts.save_model(live.model, tmp_path / "first", max_shard_size="9KB")
        assert dts.load_model(live.model.module, tmp_path / "whole1") == ([], [])
        dts.save_model(live.model.module, tmp_path / "second", max_shard_size="9KB", writers=1)
        return live.train([0, 1])

    losses = run(work, ranks)[0]
    same_files(tmp_path / "first", tmp_path / "whole0")
    same_files(tmp_path / "second", tmp_path / "whole1")
    assert losses == pytest.approx(losses_on_one_rank(kind), abs=1e-5)
    if kind.startswith("auto"):
        whole = parallel.whole_model(kind, 0)
        assert torch.equal(logits(stock_model(type(whole), tmp_path / "first")), logits(whole))


@needs_maps
def test_fused_projections_under_autotp(tmp_path):
    def phi3():
        sizes = models.SMALL | {"hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        return models.pretrained(Phi3ForCausalLM, Phi3Config(**sizes, pad_token_id=0, eos_token_id=1), 0)

    fused = {"patterns": [r".*qkv_proj\.weight$"], "partition_type": "column", "shape": [[24, 12, 12], -1]}
    rows = {"patterns": [r".*o_proj\.weight$"], "partition_type": "row"}
    layers = {"use_default_specs": False, "layer_specs": [fused | {"partition_dim": 0}, rows]}

    def work(rank):
        live = start("autotp:2:2", model=phi3(), tensor_parallel={"autotp_size": 2, "partition_config": layers})
        assert live.model.module.model.layers[0].self_attn.qkv_proj.weight.shape == (24, 24)
        dts.save_model(live.model, tmp_path / "split")

    run(work)
    dts.save_model(phi3(), tmp_path / "whole")
    same_files(tmp_path / "split", tmp_path / "whole")


@needs_maps
@pytest.mark.parametrize("setup", ["autotp:2:2", "autoep:2:2"])
def test_fp32_from_the_masters_and_no_rank_passes_its_share_off_as_the_model(tmp_path, setup):
    def work(rank):
        live = start(setup, precision="bf16")
        live.train([0])
        dts.save_model(live.model, tmp_path / "masters", dtype=torch.float32)
        dts.save_model(live.model, tmp_path / "weights")
        if rank == 0:
            with pytest.raises(dts.UnsupportedError, match="only this rank's share"):
                dts.save_model(live.model, tmp_path / "refused", state_dict=live.model.module.state_dict())

    run(work)
    masters, rounded = stock_read(tmp_path / "masters"), stock_read(tmp_path / "weights")
    assert_same(rounded, masters, torch.bfloat16)
    assert all(not torch.equal(masters[name], rounded[name].float()) for name in masters if "norm" in name)


@needs_sizes
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_pipeline(tmp_path, tied):
    for seed in range(2):
        llama(seed, tied=tied, num_hidden_layers=3).save_pretrained(tmp_path / f"in{seed}")
        dts.save_model(llama(seed, tied=tied, num_hidden_layers=3), tmp_path / f"whole{seed}")

    def work(rank):
        model = distributed(LlamaForCausalLM, tmp_path / "in0", pp_size=3)
        dts.save_model(model, tmp_path / "first")
        assert dts.load_model(model, tmp_path / "in1") == ([], [])
        with dts.register(model):
            model.save_pretrained(tmp_path / "second")
        stages = [None] * 3
        dist.all_gather_object(stages, weights(model))
        dts.save_model(model, tmp_path / "gathered", state_dict=stages[0] | stages[1] | stages[2])
        if tied:
            if rank == 2:
                model.lm_head.weight.data[0, 0] += 1
            with pytest.raises(dts.UnsupportedError, match=r"embed_tokens\.weight has a copy on several stages"):
                dts.save_model(model, tmp_path / "refused")

    run(work, 3)
    assert digests(tmp_path / "first") == digests(tmp_path / "whole0")
    assert digests(tmp_path / "second") == digests(tmp_path / "whole1")
    for folder in ("second", "gathered"):
        expected = llama(1, tied=tied, num_hidden_layers=3)
        assert torch.equal(logits(stock_model(LlamaForCausalLM, tmp_path / folder)), logits(expected))


def test_a_bias_of_a_tied_layer_that_deepspeed_does_not_keep_equal_is_not_dropped(tmp_path):
    def work(rank):
        import deepspeed

        deepspeed.init_distributed("gloo")
        torch.manual_seed(rank)
        model = PipelineModule([TiedLayerSpec("both", nn.Linear, 4, 4)] * 2, 2, partition_method="uniform")
        with pytest.raises(dts.UnsupportedError, match=r"tied_modules\.both\.bias has a copy on several stages"):
            dts.save_model(model, tmp_path / "refused")
        nn.init.ones_(model.tied_modules["both"].bias)
        dts.save_model(model, tmp_path / "equal")
        return weights(model)

    assert_same(run(work)[1], stock_read(tmp_path / "equal"))
    assert not (tmp_path / "refused").exists()


def test_a_load_that_does_not_fit_one_stage_changes_no_stage(tmp_path):
    values = weights(parallel.Unsplit(1))
    del values["4.bias"]
    dts.save_file(values, tmp_path / "model.safetensors")

    def work(rank):
        live = start("pipeline:2:0")
        before = weights(live.model.module)
        with pytest.raises(dts.MismatchError, match=r"Missing: 4\.bias\. Nothing"):
            dts.load_model(live.model, tmp_path)
        assert_same(weights(live.model.module), before)

    run(work)
