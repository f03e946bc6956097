"""`consolidate --merge`, on adapters that PEFT wrote, judged by PEFT's own load and merge."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

import dist_tiedsave as dts
from tests.support import models, peft_methods
from tests.support.adapters import CASES, LORA, adapted, assert_merged, trained
from tests.support.cli import cli, text
from tests.support.models import assert_same, digests, llama, stock_model, weights

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def adapter(tmp_path):
    adapted("lora").save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("case", CASES)
def test_the_folder_is_pefts_merge(tmp_path, case):
    model = adapted(case)
    model.save_pretrained(tmp_path / "adapter")
    cli("consolidate", tmp_path / "adapter", tmp_path / "out", "--merge", model.name_or_path, "--max-shard-size", "5KB")
    assert_merged(tmp_path / "out", case)
    dts.save_model(model, tmp_path / "live", merge=True, max_shard_size="5KB")
    assert digests(tmp_path / "out") == digests(tmp_path / "live")
    assert not cli("verify", tmp_path / "out")["findings"]


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_bf16_base_and_adapter_merge_as_peft_loads_them(tmp_path, dtype):
    llama().to(torch.bfloat16).save_pretrained(tmp_path / "base")
    dts.save_model(adapted("dora"), tmp_path / "adapter", dtype=torch.bfloat16)
    flags = ["--dtype", dtype] if dtype else []
    cli("consolidate", tmp_path / "adapter", tmp_path / "out", "--merge", tmp_path / "base", *flags)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype or "auto")
    expected = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    assert_same(weights(stock_model(AutoModelForCausalLM, tmp_path / "out")), weights(expected))


def test_a_classifier_gets_its_head_from_the_adapter(tmp_path):
    base = llama().name_or_path
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = trained(get_peft_model(classifier, LoraConfig(**LORA | {"task_type": "SEQ_CLS"})))
    model.save_pretrained(tmp_path / "adapter")
    command = ["consolidate", tmp_path / "adapter", tmp_path / "out", "--merge", base]
    assert "has shape (3, 20) in the files, and (2, 20) in the model" in text(*command, status=2)
    model.config.save_pretrained(tmp_path / "config")
    cli(*command, "--config", tmp_path / "config")
    found = stock_model(AutoModelForSequenceClassification, tmp_path / "out")
    assert_same(weights(found), weights(model.merge_and_unload()))


def test_the_adapters_tokenizer_and_the_bases_generation_config_come_along(tmp_path, adapter):
    base, tokenizer = llama(), models.tokenizer()
    base.generation_config.max_new_tokens = 7
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base/special_tokens_map.json").write_text(json.dumps({"pad_token": "w0"}))
    command = ["consolidate", adapter, tmp_path / "out", "--merge", tmp_path / "base"]
    cli(*command)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "w0"
    tokenizer.pad_token = "w5"
    tokenizer.save_pretrained(adapter)
    shutil.rmtree(tmp_path / "out")
    cli(*command)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "w5"
    assert stock_model(AutoModelForCausalLM, tmp_path / "out").generation_config.max_new_tokens == 7
    assert not (tmp_path / "out/adapter_config.json").exists()


def test_a_4_bit_base_is_dequantized_given_a_dtype(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = llama(hidden_size=64, intermediate_size=128).name_or_path
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization)
    base.save_pretrained(tmp_path / "base")
    trained(get_peft_model(base, LoraConfig(**LORA))).save_pretrained(tmp_path / "adapter")
    command = ["consolidate", tmp_path / "adapter", tmp_path / "out", "--merge", tmp_path / "base"]
    assert "--dtype bf16" in text(*command, status=2)
    cli(*command, "--dtype", "bf16")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "base").dequantize()
    expected = PeftModel.from_pretrained(dense, tmp_path / "adapter").merge_and_unload()
    assert_same(weights(stock_model(AutoModelForCausalLM, tmp_path / "out")), weights(expected), torch.bfloat16)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (lambda: llama(num_hidden_layers=1), "has no place for the adapter's"),
        (lambda: llama(num_hidden_layers=3), "The adapter's file lacks"),
        (lambda: llama(intermediate_size=29), "in the files, and (3, 29) in the model"),
        (models.neox, "does not fit this base model"),
    ],
)
def test_another_base_is_refused(tmp_path, adapter, base, message):
    assert message in text("consolidate", adapter, tmp_path / "out", "--merge", base().name_or_path, status=2)
    assert not (tmp_path / "out").exists()


def test_what_files_alone_cannot_merge_is_refused(tmp_path):
    base = llama().name_or_path
    pissa = get_peft_model(llama(), LoraConfig(**LORA, init_lora_weights="pissa"))
    for model, message in [
        (pissa, "initialised with pissa"),
        (peft_methods.build("loha"), "holds a LoHa adapter"),
        (peft_methods.build("prompt_tuning"), "holds a prompt"),
    ]:
        model.save_pretrained(tmp_path / "adapter")
        assert message in text("consolidate", tmp_path / "adapter", tmp_path / "out", "--merge", base, status=2)


def test_wrong_paths_are_refused(tmp_path, adapter):
    base, out = llama().name_or_path, tmp_path / "out"
    assert "has no adapter_config.json" in text("consolidate", base, out, "--merge", adapter, status=2)
    assert "downloads nothing" in text("consolidate", adapter, out, "--merge", "nobody/no-model", status=2)
    assert "a source is never changed" in text("consolidate", adapter, base, "--merge", base, status=2)
    assert "has no config.json" in text("consolidate", adapter, out, "--merge", adapter, status=2)


def test_a_folder_that_holds_an_adapter_is_not_merged_into(tmp_path, adapter):
    other = shutil.copytree(adapter, tmp_path / "other")
    assert "would apply again" in text("consolidate", adapter, other, "--merge", llama().name_or_path, status=2)
    with pytest.raises(dts.UsageError, match="would apply again"):
        dts.save_model(adapted("lora"), other, merge=True)
    assert {path.name for path in other.iterdir()} == {path.name for path in adapter.iterdir()}


def test_a_base_with_the_files_of_two_saves_is_refused(tmp_path, adapter):
    llama().save_pretrained(tmp_path / "base", max_shard_size="5KB")
    save_file({"stale": torch.ones(1)}, tmp_path / "base/model.safetensors")
    message = text("consolidate", adapter, tmp_path / "out", "--merge", tmp_path / "base", status=2)
    assert "An earlier save left them behind" in message


def test_damaged_sources_are_refused(tmp_path, adapter):
    command = ["consolidate", adapter, tmp_path / "out", "--merge", tmp_path / "base"]
    dts.save_model(llama(), tmp_path / "base")
    file = tmp_path / "base/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "checksum" in text(*command, status=2)
    (tmp_path / "base/tiedsave.json").unlink()
    save_file({name: value.clone() for name, value in load_file(file).items() if name != "model.norm.weight"}, file)
    assert "Neither the base model nor the adapter has base_model.model.model.norm" in text(*command, status=2)
    file = adapter / "adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(file)}, file)
    assert "ZeRO-3 placeholders" in text(*command, status=2)


def test_a_hub_id_is_taken_at_the_revision_that_the_adapter_pins(tmp_path, adapter, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache" / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, seed in (("main", 1), ("v1", 0)):
        (repository / "refs" / branch).write_text(str(seed) * 40)
        shutil.copytree(llama(seed).name_or_path, repository / "snapshots" / (str(seed) * 40))

    def merge_pinned_to(revision, status):
        config = json.loads((adapter / "adapter_config.json").read_text())
        config |= {"base_model_name_or_path": "acme/tiny", "revision": revision}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        return text("consolidate", adapter, tmp_path / revision, "--merge", "acme/tiny", status=status)

    for revision in ("v1", "0" * 40):
        merge_pinned_to(revision, 0)
        assert_merged(tmp_path / revision, "lora")
    assert "hf download acme/tiny --revision v2" in merge_pinned_to("v2", 2)
