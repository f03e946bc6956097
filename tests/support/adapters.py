"""LoRA in each form that a merge has to cover, and the model that PEFT's own merge makes of it."""

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, get_peft_model

from tests.support import models
from tests.support.models import VOCAB, assert_same, llama, logits, stock_model, weights

LORA = {"r": 3, "lora_alpha": 5, "target_modules": r".*\.(q_proj|down_proj)", "task_type": "CAUSAL_LM"}


def _gpt2():
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=20, n_layer=2, n_head=2, n_positions=11)
    return models.pretrained(transformers.GPT2LMHeadModel, config, 0)


def _with_new_tokens(tied=True):
    model = llama(tied=tied)
    model.resize_token_embeddings(VOCAB + 4)
    return model


def _lora(**options):
    return LoraConfig(**LORA | options)


def _ends():
    return ["embed_tokens", "lm_head"]


def _experts():
    if not models.TRANSFORMERS_5:
        pytest.skip("transformers 4 does not fuse experts")
    return _lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


# Each case has its base model and its adapter's config.
CASES = {
    "lora": (llama, _lora),
    "dora": (llama, lambda: _lora(use_dora=True)),
    "rslora": (llama, lambda: _lora(use_rslora=True, rank_pattern={"down_proj": 2})),
    "biases": (_gpt2, lambda: _lora(target_modules=["c_attn"], fan_in_fan_out=True, lora_bias=True, bias="all")),
    "ia3": (llama, lambda: IA3Config(task_type="CAUSAL_LM")),
    "modules to save": (llama, lambda: _lora(modules_to_save=["lm_head", "input_layernorm"])),
    "tied modules to save": (llama, lambda: _lora(modules_to_save=_ends(), ensure_weight_tying=True)),
    "new tokens": (_with_new_tokens, lambda: _lora(modules_to_save=_ends())),
    "new frozen tokens": (lambda: _with_new_tokens(tied=False), _lora),
    "trainable tokens": (_with_new_tokens, lambda: _lora(trainable_token_indices=[3, VOCAB + 1])),
    "untied trainable tokens": (lambda: llama(tied=False), lambda: _lora(trainable_token_indices=[3, 5])),
    "lora on the embedding": (llama, lambda: _lora(target_modules=["embed_tokens", "q_proj"])),
    "lora on the head": (llama, lambda: _lora(target_modules=["lm_head"])),
    "tied lora": (llama, lambda: _lora(target_modules=_ends(), ensure_weight_tying=True)),
    "fused experts": (models.mixtral, _experts),
    "beside experts": (models.mixtral, lambda: _lora(target_modules=["q_proj"])),
    "renamed in the files": (models.neox, lambda: _lora(target_modules="all-linear")),
    "encoder and decoder": (
        lambda: models.t5(flan=True),
        lambda: _lora(target_modules=["q"], task_type="SEQ_2_SEQ_LM"),
    ),
}
# Here PEFT would add to the one matrix that both ends share, and get another model than was trained. It warns of that,
# and advises untying them first.
ON_A_TIE = ["lora on the embedding", "lora on the head", "tied lora"]


def trained(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        if param.requires_grad:
            param.data.copy_(torch.randint(-63, 64, param.shape, generator=generator) / 256)
    return model.train()


def adapted(case):
    base, config = CASES[case]
    torch.manual_seed(0)
    return trained(get_peft_model(base(), config()))


def merged_by_peft(case):
    model = adapted(case)
    if case in ON_A_TIE:
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model.merge_and_unload()


def assert_merged(folder, case):
    expected = merged_by_peft(case)
    found = stock_model(type(expected), folder)
    assert_same(weights(found), weights(expected))
    assert torch.equal(logits(found), logits(expected))
    torch.testing.assert_close(logits(found), logits(adapted(case)))
