"""Adapters that PEFT has not saved as it does today. The oracle is PEFT's own load."""

import json

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from tests.foreign import writers
from tests.support import engines, models
from tests.support.cli import cli, text
from tests.support.models import llama, logits, mixtral, randomized
from tests.support.ranks import run


def with_lora():
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def test_an_adapter_in_shards_becomes_an_adapter_folder(tmp_path):
    def work(rank):
        script = writers.Script(model=with_lora)
        script.train(writers.SAVED)
        writers.verl(script, tmp_path / "verl")
        # As Accelerate saves a PEFT model under SHARDED_STATE_DICT.
        adapter = peft.get_peft_model_state_dict(script.model)
        dcp.save({"model": adapter}, checkpoint_id=tmp_path / "accelerate/pytorch_model_fsdp_0")
        return engines.gathered(script.model)

    expected = with_lora()
    expected.load_state_dict(run(work)[0])
    expected.peft_config["default"].save_pretrained(tmp_path / "config")
    assert "adapter_config.json" in text("consolidate", tmp_path / "accelerate", tmp_path / "bare")
    assert sorted(path.name for path in (tmp_path / "bare").iterdir()) == ["adapter_model.safetensors", "tiedsave.json"]
    for source, config in (("verl", []), ("accelerate", ["--config", tmp_path / "config"])):
        out = tmp_path / f"from {source}"
        cli("consolidate", tmp_path / source, out, *config)
        assert not (out / "config.json").exists()
        torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(llama(), out)), logits(expected))
        cli("verify", tmp_path / source)
        cli("diff", tmp_path / source, out)
        live = with_lora()
        dts.load_model(live, tmp_path / source)
        torch.testing.assert_close(logits(live), logits(expected))
    assert not torch.allclose(logits(expected), logits(llama()))


def for_each_expert(folder):
    """An adapter as PEFT saved it under transformers 4, where each expert had three linear layers."""
    base, rank = mixtral(), 2
    hidden, inner = base.config.hidden_size, base.config.intermediate_size
    sizes = {"self_attn.q_proj": (hidden, hidden)}
    for expert in range(base.config.num_local_experts):
        for name, size in {"w1": (hidden, inner), "w2": (inner, hidden), "w3": (hidden, inner)}.items():
            sizes[f"block_sparse_moe.experts.{expert}.{name}"] = size
    matrices = torch.nn.ParameterList()
    names = []
    for layer in range(base.config.num_hidden_layers):
        for name, (before, after) in sizes.items():
            names += [f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight" for side in "AB"]
            matrices.extend([torch.empty(rank, before), torch.empty(after, rank)])
    peft.LoraConfig(r=rank, lora_alpha=16, target_modules=["q_proj", "w1", "w2", "w3"]).save_pretrained(folder)
    values = dict(zip(names, (matrix.data for matrix in randomized(matrices, 1)), strict=True))
    save_file(values, folder / "adapter_model.safetensors")
    return base.name_or_path


@pytest.mark.skipif(not models.TRANSFORMERS_5, reason="these are today's names there")
def test_an_adapter_with_the_names_of_transformers_4_loads_and_merges_as_in_peft(tmp_path):
    base = for_each_expert(tmp_path / "adapter")
    expected = logits(peft.PeftModel.from_pretrained(mixtral(), tmp_path / "adapter"))
    assert not torch.allclose(expected, logits(mixtral()), atol=1e-3)
    live = peft.get_peft_model(mixtral(), peft.PeftConfig.from_pretrained(tmp_path / "adapter"))
    assert dts.load_model(live, tmp_path / "adapter") == ([], [])
    torch.testing.assert_close(logits(live), expected)
    cli("consolidate", tmp_path / "adapter", tmp_path / "merged", "--merge", base)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n}", ",\n}", "not valid JSON"),
        ('"LORA"', '"lora"', "peft_type is 'lora'"),
        ('"r": 3', '"r": "8"', "r is '8'"),
        ('"use_rslora": false', '"use_rslora": "false"', "use_rslora is 'false'"),
        ('"CAUSAL_LM"', '"causal"', "causal"),
        ("\n", "\r\n", None),
        ('{\n  "', '\ufeff{\n\t"', None),
    ],
)
def test_an_edited_adapter_config_merges_or_is_named(tmp_path, old, new, cause):
    with_lora().save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    clean = json.dumps(json.loads(path.read_text()), indent=2)
    assert old in clean
    path.write_bytes(clean.replace(old, new).encode())
    command = ["consolidate", path.parent, tmp_path / "out", "--merge", llama().name_or_path]
    printed = text(*command, status=2 if cause else 0)
    assert (tmp_path / "out").exists() == (cause is None)
    assert cause is None or (str(path) in printed and cause in printed)
