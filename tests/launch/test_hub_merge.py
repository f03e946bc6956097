"""LoRA merged into a pretrained model. This downloads, so it runs under `make test-hub`."""

import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import dist_tiedsave as dts
from tests.support import engines
from tests.support.cli import cli
from tests.support.models import assert_same, digest, stock_model, weights
from tests.support.ranks import run

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBE = torch.arange(100, 108)[None]
# The buckets for tiny models would make a real one crawl.
BUCKETS = {"reduce_bucket_size": 10**7, "stage3_prefetch_bucket_size": 10**7, "sub_group_size": 10**8}


@torch.no_grad()
def logits(model):
    return model(input_ids=PROBE).logits


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_trained_adapter_is_merged_from_the_shards_and_from_its_folder(tmp_path, engine):
    base = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")

    def pretrained():
        return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    def work(rank):
        model = get_peft_model(pretrained(), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).train()
        accelerator = engines.start(engine, zero=BUCKETS)
        model, optimizer = engines.prepare(accelerator, engine, model)
        tokens = PROBE.to(accelerator.device)
        accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        before = digest(engines.gathered(model))
        dts.save_model(model, tmp_path / "live", merge=True)
        assert digest(engines.gathered(model)) == before
        dts.save_model(model, tmp_path / "adapter")

    run(work, 2, limit=900)
    cli("consolidate", tmp_path / "adapter", tmp_path / "offline", "--merge", SMOL, "--dtype", "float32")

    expected = PeftModel.from_pretrained(pretrained(), tmp_path / "adapter").merge_and_unload()
    assert not torch.equal(logits(expected), logits(pretrained()))
    for name in ("live", "offline"):
        merged = stock_model(AutoModelForCausalLM, tmp_path / name)
        assert_same(weights(merged), weights(expected))
        assert torch.equal(logits(merged), logits(expected))
    found, original = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "offline", base))
    assert found.get_vocab() == original.get_vocab() and found.chat_template == original.chat_template
    shutil.rmtree(tmp_path)  # a gigabyte, which pytest would keep
