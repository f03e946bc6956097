"""Real models of different families, from the hub. The oracle is `from_pretrained`. `make test-hub` runs these."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support.cli import cli, text
from tests.support.ranks import run

pytestmark = pytest.mark.hub

TOKENS = torch.arange(100, 116)[None]
TEXT = {"input_ids": TOKENS}
DECODER = {"decoder_input_ids": TOKENS[:, :4]}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 224 * 224).view(1, 3, 224, 224)}
SPECTROGRAM = {"input_features": torch.linspace(-1, 1, 80 * 3000).view(1, 80, 3000)}
SOUND = {"input_values": torch.arange(8000.0).sin()[None]}

MODELS = {
    "distilbert/distilgpt2": ("GPT2LMHeadModel", TEXT),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", TEXT),
    "google-t5/t5-small": ("T5ForConditionalGeneration", TEXT | DECODER),
    # Its config forces a tie that the files do not have.
    "google/flan-t5-small": ("T5ForConditionalGeneration", TEXT | DECODER),
    "google-bert/bert-base-cased": ("BertForMaskedLM", TEXT),
    "distilbert/distilbert-base-uncased": ("DistilBertForMaskedLM", TEXT),
    "FacebookAI/roberta-base": ("RobertaForMaskedLM", TEXT),
    "sentence-transformers/all-mpnet-base-v2": ("MPNetModel", TEXT),
    "microsoft/resnet-50": ("ResNetForImageClassification", IMAGE),
    "google/vit-base-patch16-224": ("ViTForImageClassification", IMAGE),
    "facebook/dinov2-small": ("Dinov2Model", IMAGE),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", SPECTROGRAM | DECODER),
    # Its files lack one tensor, which only training uses.
    "facebook/wav2vec2-base-960h": ("Wav2Vec2ForCTC", SOUND),
}


def outputs(model, inputs):
    with torch.no_grad():
        return model.eval()(**inputs)[0]


def on_meta(cls, name):
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        return cls(config).float()


@pytest.mark.parametrize("name", MODELS)
def test_verify_consolidate_and_a_sharded_warm_start(tmp_path, name):
    class_name, inputs = MODELS[name]
    cls = getattr(transformers, class_name)
    source = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    stock, info = cls.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    expected = outputs(stock, inputs)

    if "wav2vec2" in name:
        said = text("verify", source, status=1)
        assert "masked_spec_embed" in said and "repair" in said and "ZeRO" not in said
        cli("repair", source, tmp_path / "out", status=1)
    else:
        cli("verify", source)
        cli("consolidate", source, tmp_path / "out")
    rewritten = cls.from_pretrained(tmp_path / "out", dtype=torch.float32)
    for key, value in stock.state_dict().items():
        assert key in info["missing_keys"] or torch.equal(rewritten.state_dict()[key], value), key
    torch.testing.assert_close(outputs(rewritten, inputs), expected, rtol=1e-5, atol=1e-4)

    def work(rank):
        dist.init_process_group("gloo")
        model = fully_shard(on_meta(cls, name))
        loaded = dts.load_model(model, name, strict=not (info["unexpected_keys"] or info["missing_keys"]))
        assert sorted(loaded.missing_keys) == sorted(info["missing_keys"])
        return outputs(model, inputs)

    for found in run(work, limit=600):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
