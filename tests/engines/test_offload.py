"""One process with a device_map."""

import accelerate
import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.models import digests, llama, logits, randomized


def without_kernels():
    """from_pretrained turns kernels on, and eval() then fails on a model that is all on the meta device."""
    return randomized(LlamaForCausalLM(llama().config), 0)


def offloaded(kind, tmp_path):
    if kind == "cpu":
        return accelerate.cpu_offload(without_kernels(), torch.device("cpu"))
    if kind == "disk":
        return accelerate.disk_offload(without_kernels(), tmp_path / "offload", torch.device("cpu"))
    llama().save_pretrained(tmp_path / "original")
    ends = "disk" if kind == "tie on disk" else "cpu"
    device_map = {"model.embed_tokens": ends, "lm_head": ends, "model.layers": "disk", "model.norm": "cpu"}
    device_map["model.rotary_emb"] = "cpu"
    return LlamaForCausalLM.from_pretrained(tmp_path / "original", device_map=device_map, offload_folder=tmp_path)


@pytest.mark.parametrize("kind", ["cpu", "disk", "layers on disk", "tie on disk"])
def test_offloaded_weights_are_saved_and_filled(tmp_path, kind):
    if kind == "tie on disk" and not at_least("accelerate", "1.15"):
        pytest.skip("with Accelerate 1.11, the stock forward pass fails where tied weights are on disk")
    for seed in (0, 1):
        dts.save_model(llama(seed), tmp_path / f"unwrapped{seed}")
    model = offloaded(kind, tmp_path)
    original = digests(tmp_path / "original")
    logits(model)
    assert any(param.is_meta for param in model.parameters())

    dts.save_model(model, tmp_path / "out")
    assert torch.equal(logits(LlamaForCausalLM.from_pretrained(tmp_path / "out")), logits(llama()))
    if kind != "disk":  # disk_offload itself gives each name a file and a parameter of its own
        assert digests(tmp_path / "out") == digests(tmp_path / "unwrapped0")

    dts.load_model(model, tmp_path / "unwrapped1")
    assert torch.equal(logits(model), logits(llama(1)))
    assert digests(tmp_path / "original") == original
