"""Merged exports, judged by PEFT's own merge and by stock from_pretrained."""

import copy
import json

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import dist_tiedsave as dts
from dist_tiedsave.pipeline.export import merging
from tests.support import engines, models, peft_methods
from tests.support.adapters import CASES, LORA, ON_A_TIE, adapted, assert_merged, trained
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, logits, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("case", CASES)
def test_the_export_is_pefts_merge_and_the_live_model_is_unchanged(tmp_path, case):
    model = adapted(case)
    before, config, rng = weights(model), model.config.to_dict(), torch.get_rng_state()
    dts.save_model(model, tmp_path, merge=True, max_shard_size="5KB")
    assert_same(weights(model), before)
    assert model.config.to_dict() == config and torch.equal(torch.get_rng_state(), rng)
    assert all(module.training for module in model.modules()) and not model.get_model_status().merged_adapters
    assert not (tmp_path / "adapter_config.json").exists()
    assert_merged(tmp_path, case)


@pytest.mark.parametrize("case", ["lora", "dora", "trainable tokens", "tied modules to save", "fused experts"])
def test_the_files_are_those_that_transformers_writes_for_the_merged_model(tmp_path, case):
    dts.save_model(adapted(case), tmp_path / "ours", merge=True)
    adapted(case).merge_and_unload().save_pretrained(tmp_path / "stock")
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))
    ours, stock = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "stock"))
    assert ours == stock


@pytest.mark.parametrize("case", ON_A_TIE)
def test_an_adapter_on_one_end_of_a_tie_unties_the_config(tmp_path, case):
    dts.save_model(adapted(case), tmp_path, merge=True)
    files = stock_read(tmp_path)
    differ = not torch.equal(files["lm_head.weight"], files["model.embed_tokens.weight"])
    assert differ or case == "tied lora"
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is not differ


SHARDED_CASES = ["dora", "new tokens", "trainable tokens", "lora on the embedding", "fused experts"]


@pytest.mark.parametrize(
    ("engine", "cases"),
    [
        ("zero3", ["dora"]),
        ("fsdp2", ["untied trainable tokens", "fused experts"]),
        *(sweep(engine, SHARDED_CASES) for engine in engines.ENGINES),
    ],
)
def test_every_engine_merges_from_its_shards(tmp_path, engine, cases):
    cases = [case for case in cases if models.TRANSFORMERS_5 or case != "fused experts"]
    if engine == "fsdp1-flat":  # a flat parameter cannot mix frozen and trained tensors, so PEFT wraps each LoRA leaf
        cases = ["lora"]
    if engine == "fsdp2":  # Accelerate cannot prepare a tied embedding that PEFT has wrapped
        cases = [case for case in cases if case not in ("trainable tokens", "lora on the embedding")]

    def work(rank):
        for case in cases:
            model = adapted(case)
            accelerator = engines.start(engine)
            if engine == "fsdp1-flat":
                accelerator.state.fsdp_plugin.auto_wrap_policy = peft.utils.other.fsdp_auto_wrap_policy(model)
            if engine == "fsdp2":  # the plugin would keep the class of the first case's blocks
                accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = None
            model, _ = engines.prepare(accelerator, engine, model)
            before = engines.gathered(model)
            dts.save_model(model, tmp_path / case, merge=True, max_shard_size="5KB")
            assert_same(engines.gathered(model), before)
            if engine in engines.ZERO:
                engines.forget_accelerator()

    run(work, 1 if engine == "single" else 3)
    for case in cases:
        assert_merged(tmp_path / case, case)
        dts.save_model(adapted(case), tmp_path / "unwrapped", merge=True, max_shard_size="5KB")
        assert digests(tmp_path / case) == digests(tmp_path / "unwrapped")


@pytest.mark.parametrize(("engine", "precision"), [("zero2", "bf16"), sweep("fsdp2", "no")])
def test_training_goes_on_as_if_nothing_was_merged(tmp_path, engine, precision):
    def work(rank):
        losses = []
        for merges in (False, True):
            live = job(engine, precision, model=lambda seed: adapted("dora"), register=None)
            live.train(range(2))
            if merges:
                dts.save_model(live.model, tmp_path, merge=True)
            state = live.weights()
            losses.append(live.train(range(2, 4)))
            if engine in engines.ZERO:
                engines.forget_accelerator()
        assert losses[0] == losses[1]
        return state

    oracle = adapted("dora").to(torch.bfloat16 if precision == "bf16" else torch.float32)
    oracle.load_state_dict(run(work)[0])
    assert_same(weights(stock_model(AutoModelForCausalLM, tmp_path)), weights(oracle.merge_and_unload()))


def test_a_layer_that_cannot_be_merged_fails_on_every_rank(tmp_path):
    def work(rank):
        config = LoraConfig(**LORA, alora_invocation_tokens=[3])
        live = job("fsdp2", model=lambda seed: get_peft_model(llama(), config), register=None)
        with pytest.raises(dts.TiedSaveError, match=r"PEFT cannot merge the adapter of model\.layers\.0"):
            dts.save_model(live.model, tmp_path / "out", merge=True)

    run(work)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("case", ["lora", "fused experts"])
def test_each_layer_is_merged_once_and_dropped_before_the_next(tmp_path, monkeypatch, case):
    model, stock, held = adapted(case), merging._merge, []

    def watched(layer, planned, values):
        assert all(storage.expired() for storage in held)
        merged = stock(layer, planned, values)
        held.append(torch.multiprocessing.reductions.StorageWeakRef(next(iter(merged.values())).untyped_storage()))
        return merged

    monkeypatch.setattr(merging, "_merge", watched)
    dts.save_model(model, tmp_path, merge=True)
    assert len(held) == 4  # two in each of two blocks


def test_replicated_layers_each_get_their_own_adapter(tmp_path):
    """They share their base weights, so PEFT refuses to merge them. The oracle is the live model."""
    model = trained(get_peft_model(llama(), LoraConfig(**LORA, layer_replication=[(0, 2), (1, 2)])))
    dts.save_model(model, tmp_path, merge=True)
    torch.testing.assert_close(logits(stock_model(AutoModelForCausalLM, tmp_path)), logits(model))


def test_only_the_active_adapters_are_merged(tmp_path):
    def build():
        model = get_peft_model(llama(), LoraConfig(**LORA))
        model.add_adapter("second", LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
        model.add_adapter("idle", LoraConfig(r=2, target_modules=["k_proj"], modules_to_save=["norm"]))
        models.randomized(model, 1).base_model.set_adapter(["default", "second"])
        return model

    model = build()
    dts.save_model(model, tmp_path / "out", merge=True)
    merged = stock_model(AutoModelForCausalLM, tmp_path / "out")
    torch.testing.assert_close(logits(merged), logits(model))
    model.merge_adapter()  # what is merged already is not added again
    dts.save_model(model, tmp_path / "again", merge=True)
    assert digests(tmp_path / "again") == digests(tmp_path / "out")


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16])
def test_a_bf16_base_merges_in_the_wider_dtype(tmp_path, dtype):
    def build():
        torch.manual_seed(0)
        return trained(get_peft_model(llama().to(torch.bfloat16), LoraConfig(**LORA)))

    with torch.autocast("cpu"):
        dts.save_model(build(), tmp_path, merge=True, dtype=dtype)
    expected = (build().float() if dtype == torch.float32 else build()).merge_and_unload()
    assert_same(weights(stock_model(AutoModelForCausalLM, tmp_path)), weights(expected), dtype)


def test_a_state_dict_is_merged_in_place_of_the_live_weights(tmp_path):
    other = trained(adapted("lora"), seed=5)
    values = weights(other)
    dts.save_model(adapted("lora"), tmp_path, merge=True, state_dict=values)
    assert_same(values, weights(other))
    assert "lm_head.weight" not in stock_read(tmp_path)
    assert torch.equal(logits(stock_model(AutoModelForCausalLM, tmp_path)), logits(other.merge_and_unload()))


def test_a_bare_base_with_pefts_layers_can_be_merged(tmp_path, caplog):
    model = adapted("lora")
    dts.save_model(model, tmp_path / "adapter")
    dts.save_model(model.get_base_model(), tmp_path / "merged", merge=True)
    assert not caplog.messages
    assert_merged(tmp_path / "merged", "lora")


def test_an_adapter_from_add_adapter_is_merged(tmp_path):
    adapted("lora").save_pretrained(tmp_path / "adapter")
    model = llama()
    model.load_adapter(str(tmp_path / "adapter"))
    dts.save_model(model, tmp_path / "out", merge=True)
    assert_merged(tmp_path / "out", "lora")
    assert model.active_adapters() == ["default"]


def test_a_plain_module_is_merged_under_its_own_names(tmp_path):
    def build():
        net = torch.nn.ModuleDict({"net": models.TiedNet(), "attention": torch.nn.MultiheadAttention(6, 2)})
        return trained(get_peft_model(models.randomized(net, 0), LoraConfig(r=2, target_modules=["mix", "attention"])))

    dts.save_model(build(), tmp_path, merge=True)
    assert_same(dts.load_file(tmp_path / "model.safetensors"), weights(build().merge_and_unload()))


@pytest.mark.parametrize(
    ("engine", "double"),
    [("single", True), *(sweep(engine, False) for engine in ("zero3", "fsdp1"))],
)
def test_a_4_bit_base_is_dequantized_given_a_dtype(tmp_path, engine, double):
    pytest.importorskip("bitsandbytes")
    storage = torch.uint8 if engine == "single" else torch.float32
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, bnb_4bit_quant_storage=storage
    )
    folder = llama(hidden_size=64, intermediate_size=128).name_or_path

    def base():
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=copy.deepcopy(quantization))

    def work(rank):
        model = trained(get_peft_model(base(), LoraConfig(**LORA, use_dora=True)))
        if engine == "single":
            logits(model)
        else:
            model = job(engine, model=lambda seed: model, register=None).model
        with pytest.raises(dts.UnsupportedError, match=r"in 4 bits.*dtype=torch.bfloat16"):
            dts.save_model(model, tmp_path, merge=True)
        dts.save_model(model, tmp_path, merge=True, dtype=torch.float32)
        assert model.get_base_model().config.quantization_config

    run(work, 1 if engine == "single" else 2)
    oracle = trained(get_peft_model(base().dequantize(), LoraConfig(**LORA, use_dora=True))).merge_and_unload()
    assert_same(weights(stock_model(AutoModelForCausalLM, tmp_path)), weights(oracle))
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (llama, {}, "LlamaForCausalLM has no PEFT adapter to merge"),
        (lambda: peft_methods.build("prompt_tuning"), {}, "PromptTuning adapters cannot be merged"),
        (lambda: adapted("lora"), {"trainable_only": True}, "Leave one out"),
        (lambda: adapted("lora"), {"merge": "default"}, "call set_adapter first"),
        (lambda: adapted("lora"), {"state_dict": {"w": torch.ones(1)}}, "needs every tensor"),
        (lambda: get_peft_model(llama(), LoraConfig(**LORA)).to(torch.float8_e4m3fn), {}, "to quantized values"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, build, options, message):
    with pytest.raises(dts.TiedSaveError, match=message):
        dts.save_model(build(), tmp_path / "out", **{"merge": True} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("method", peft_methods.METHODS)
def test_every_method_merges_as_in_peft_or_is_refused(tmp_path, method):
    def build():
        return peft_methods.build(method, base=llama(tied=False))

    try:
        expected = build().merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError, TypeError):
        expected = None
    model = build()
    before = weights(model)
    # X-LoRA weighs its adapters anew for each token, and FRoD keeps its projections outside the layer.
    if expected is None or method in ("xlora", "frod"):
        with pytest.raises(dts.UnsupportedError, match=r"cannot (be )?merge"):
            dts.save_model(model, tmp_path, merge=True)
    else:
        dts.save_model(model, tmp_path, merge=True)
        assert torch.equal(logits(stock_model(AutoModelForCausalLM, tmp_path)), logits(expected))
    assert_same(weights(model), before)
