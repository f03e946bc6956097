"""Warm starts from real hub ids. These download, so they have their own target: `make test-hub`."""

import deepspeed
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.ranks import run, warnings

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBE = torch.arange(100, 132)[None]


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_smollm2_starts_from_its_hub_id(engine):
    def work(rank):
        engines.start_process_group(engine)
        config = AutoConfig.from_pretrained(SMOL)
        if engine == "fsdp2":
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            for module in (*model.model.layers, model):
                fully_shard(module)
        else:
            zero = HfDeepSpeedConfig(engines.zero_config(3))  # while this lives, from_config enters zero.Init
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            assert model.lm_head.weight.numel() == 0
            model, *_ = deepspeed.initialize(model=model, config=zero.config)

        assert dts.load_model(model, SMOL) == ([], [])

        assert not warnings
        model.eval()
        with torch.no_grad():
            return model(input_ids=PROBE).logits

    found = run(work, limit=600)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(input_ids=PROBE).logits
    for logits in found:
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google-bert/bert-base-cased", "BertForMaskedLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_old_repositories_load_as_from_pretrained_loads_them(name, class_name):
    cls = getattr(transformers, class_name)
    expected, info = cls.from_pretrained(name, output_loading_info=True)
    with torch.device("meta"):
        model = cls(AutoConfig.from_pretrained(name))

    loaded = dts.load_model(model, name, strict=not info["unexpected_keys"])

    assert loaded.missing_keys == [] and sorted(loaded.unexpected_keys) == sorted(info["unexpected_keys"])
    models.assert_same(models.weights(model), models.weights(expected))
    torch.testing.assert_close(models.logits(model), models.logits(expected), rtol=1e-5, atol=1e-4)
