"""What from_pretrained gets from our folders."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import models
from tests.support.marks import sweep
from tests.support.models import TRANSFORMERS_5, assert_same, digests, llama, logits, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job

CONVERTED = [models.mixtral, models.neox, models.llava, models.gemma3]


def flan(seed=0):
    return models.t5(seed, flan=True)


def assert_reloads(model, folder):
    back = stock_model(type(model), folder)
    assert_same(weights(back), weights(model))
    if TRANSFORMERS_5 and model.config.model_type == "mixtral":
        for each in (model, back):
            each.set_experts_implementation("eager")  # torch 2.8 has no grouped kernel for a CPU
    assert torch.equal(logits(back), logits(model))
    return back


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("build", [llama, models.bert, models.t5, flan, *CONVERTED])
def test_the_files_are_those_of_stock_save_pretrained(tmp_path, build):
    model = build()
    config = copy.deepcopy(model.config.to_dict())
    dts.save_model(model, tmp_path / "ours", max_shard_size="8KB")
    assert model.config.to_dict() == config
    assert_reloads(model, tmp_path / "ours")
    build().save_pretrained(tmp_path / "stock")
    if TRANSFORMERS_5 or build is not flan:  # 4.x ties T5's three embeddings only in __init__, so we keep each
        assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))
    if build is not flan:
        assert saved_config(tmp_path / "ours") == saved_config(tmp_path / "stock")
    assert (tmp_path / "ours/generation_config.json").exists() == (tmp_path / "stock/generation_config.json").exists()
    for folder in ("ours", "stock"):
        target = build(1)
        dts.load_model(target, tmp_path / folder)
        assert_same(weights(target), weights(model))


@pytest.mark.parametrize("engine", ["zero3", sweep("fsdp1-flat"), "fsdp2"])
@pytest.mark.parametrize("build", [models.mixtral, models.neox])
def test_converted_layouts_leave_and_enter_sharded_models(tmp_path, engine, build):
    dts.save_model(build(), tmp_path / "unwrapped", max_shard_size="6KB")
    build(1).save_pretrained(tmp_path / "other")

    def work(rank):
        live = job(engine, model=build, register=None)
        for writers in (1, "auto"):
            dts.save_model(live.model, tmp_path / str(writers), max_shard_size="6KB", writers=writers)
        dts.load_model(live.model, tmp_path / "other")
        return live.weights()

    assert_same(run(work, 3)[2], weights(build(1)))
    assert digests(tmp_path / "1") == digests(tmp_path / "auto") == digests(tmp_path / "unwrapped")


@pytest.mark.parametrize("engine", ["single", sweep("zero2"), "zero3"])
@pytest.mark.parametrize("build", [models.t5, flan, models.bert])
def test_t5_and_bert_through_save_state_and_load_state(tmp_path, engine, build):
    def work(rank):
        live = job(engine, model=build)
        live.train([0])
        live.accelerator.save_state(tmp_path)
        saved = live.weights()
        live.train([1])
        live.accelerator.load_state(tmp_path)
        assert_same(live.weights(), saved)
        return saved

    saved = run(work, 1 if engine == "single" else 2)[0]
    assert_same(weights(stock_model(type(build()), tmp_path)), saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("tied", [True, False])
def test_two_parameters_on_one_storage(tmp_path, dtype, tied):
    model = llama(tied=tied).to(dtype)
    model.lm_head.weight = nn.Parameter(model.model.embed_tokens.weight.data)
    dts.save_model(model, tmp_path)
    assert ("lm_head.weight" in stock_read(tmp_path)) != tied
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(model))


def test_a_tie_that_the_class_does_not_declare_is_written_as_copies(tmp_path):
    model = llama()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    assert dts.save_model(model, tmp_path).ties == {"lm_head.weight": "model.embed_tokens.weight"}
    assert_reloads(model, tmp_path)
    dts.load_model(model, tmp_path)


class Listed(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        shared = [nn.Parameter(torch.randn(3)) for _ in range(2)]
        self.first, self.second = nn.ParameterList(shared), nn.ParameterList(shared)


def test_shared_parameter_lists_are_copies_in_a_transformers_model(tmp_path):
    model = Listed(llama().config)
    dts.save_model(model, tmp_path)
    assert {"first.0", "first.1", "second.0", "second.1"} <= stock_read(tmp_path).keys()
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("build", [llama, models.bert, models.gemma3])
def test_a_head_trained_apart_is_kept_and_the_saved_config_says_untied(tmp_path, build, caplog):
    model = build()
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach() + 1)
    dts.save_model(model, tmp_path)
    config = saved_config(tmp_path)
    assert config.get("text_config", config)["tie_word_embeddings"] is False
    assert model.config.get_text_config().tie_word_embeddings and "says untied" in caplog.text
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize("name", ["T5", "SwitchTransformers"])
def test_the_flag_stays_where_it_also_scales_the_logits(tmp_path, name, caplog):
    sizes = {"vocab_size": 37, "d_model": 20, "d_kv": 5, "d_ff": 23, "num_layers": 2, "num_heads": 2}
    sizes |= {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, tie_word_embeddings=True)
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() + 1)
    dts.save_model(model, tmp_path)
    assert torch.equal(stock_read(tmp_path)["lm_head.weight"], model.lm_head.weight) and "differ" in caplog.text
    if TRANSFORMERS_5:
        assert_reloads(model, tmp_path)


def test_equal_values_stay_two_tensors(tmp_path):
    model = llama()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    assert dts.save_model(model, tmp_path).ties == {}
    assert "lm_head.weight" in stock_read(tmp_path) and saved_config(tmp_path)["tie_word_embeddings"]


def test_resized_embeddings_and_a_cast(tmp_path):
    model = llama()
    model.resize_token_embeddings(41, mean_resizing=False)
    dts.save_model(model, tmp_path, dtype=torch.bfloat16, ties="copy")
    assert (saved_config(tmp_path)["vocab_size"], saved_config(tmp_path)["dtype"]) == (41, "bfloat16")
    assert_same(stock_read(tmp_path), weights(model), torch.bfloat16)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(model), torch.bfloat16)


@pytest.mark.parametrize(("first", "second"), [("1GB", "5KB"), ("5KB", "1GB"), ("5KB", "9KB")])
def test_saving_over_an_earlier_save_keeps_everything_else(tmp_path, first, second):
    llama(1).save_pretrained(tmp_path / "out", max_shard_size=first)
    kept = {"tokenizer.json": "{}", "model.fp16.safetensors": "a variant", "notes.txt": "mine"}
    for name, text in kept.items():
        (tmp_path / "out" / name).write_text(text)
    report = dts.save_model(llama(), tmp_path / "out", max_shard_size=second)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted([*report.files, *kept])
    assert all((tmp_path / "out" / name).read_text() == text for name, text in kept.items())
    assert_reloads(llama(), tmp_path / "out")


def test_keys_that_a_class_ignores_on_save(tmp_path):
    model = llama()
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    dts.save_model(model, tmp_path)
    assert "model.norm.weight" not in stock_read(tmp_path)
    assert dts.load_model(model, tmp_path) == ([], [])


def test_a_generation_config_that_stock_refuses_does_not_lose_the_save(tmp_path, caplog):
    model = llama()
    model.generation_config.temperature = 0.5
    dts.save_model(model, tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["temperature"] == 0.5
    assert "generation_config.json is written as it stands" in caplog.text


def test_a_base_models_files_open_in_a_model_with_a_head(tmp_path):
    llama(1).model.save_pretrained(tmp_path)
    target = llama()
    dts.load_model(target, tmp_path)
    assert_same(weights(target), weights(llama(1)))


CUSTOM = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class OwnConfig(PretrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
"""


def test_custom_code_travels_with_the_weights(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(CUSTOM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    import own_model

    own_model.OwnConfig.register_for_auto_class()
    own_model.OwnModel.register_for_auto_class("AutoModelForCausalLM")
    model = own_model.OwnModel(own_model.OwnConfig())
    dts.save_model(model, tmp_path / "out")
    assert (tmp_path / "out/own_model.py").read_text() == CUSTOM and not hasattr(model.config, "auto_map")
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)), weights(model))


def test_the_package_works_without_the_extras(tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'deepspeed', 'peft']))\n"
        "import dist_tiedsave as dts; assert 'torch' not in sys.modules\n"
        "import torch; model = torch.nn.Linear(1, 1); dts.register\n"
        "dts.save_model(model, sys.argv[1]); dts.load_model(model, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert sorted(stock_read(tmp_path)) == ["bias", "weight"]
