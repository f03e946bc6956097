"""Pretrained models. These download, so they have their own target: `make test-hub`."""

import pytest
from huggingface_hub import snapshot_download

from tests.support.cli import cli
from tests.support.launchers import launch

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("model", "stage"),
    [("distilbert/distilgpt2", 3), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("google/flan-t5-small", 2)],
)
def test_the_demo(model, stage):
    assert "Every weight and the logits are equal." in launch("make", "demo", f"MODEL={model}", f"STAGE={stage}")


@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "google/flan-t5-small", "openai/whisper-tiny", "google-bert/bert-base-cased"]
)
def test_verify_raises_no_false_alarm(model):
    verdict = cli("verify", snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))
    assert verdict["architecture"] and verdict["ties"] and not verdict["findings"]
