"""Tiny models whose sizes divide by neither 2 nor 3, and the stock readers that judge our files.

The transformers models reach a test as they reach a user: through `from_pretrained`, and then in train mode.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers
from deepspeed.runtime.zero import partition_parameters
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from dist_tiedsave.compat.base import at_least
from tests.support.environment import FIXTURES

VOCAB = 37
TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 20,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "use_cache": False,
}


def randomized(model, seed):
    """Distinct values everywhere, exact in bf16 and fp16, so that a misplaced element shows."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for param in model.parameters():
            param.copy_(torch.randint(-127, 128, param.shape, generator=generator) / 512)
    return model


def cached(key, write):
    """The folder that `write(folder)` fills, the first time that any process of this run asks for `key`."""
    folder = Path(FIXTURES, hashlib.sha256(key.encode()).hexdigest()[:16])
    if not folder.exists():
        # Only the first caller writes, so writing must not move the random numbers that a test goes on to draw.
        with tempfile.TemporaryDirectory(dir=FIXTURES) as scratch, torch.random.fork_rng(devices=[]):
            write(Path(scratch, "new"))
            try:
                Path(scratch, "new").rename(folder)
            except OSError:
                if not folder.exists():  # or else another rank was first
                    raise
    return folder


@contextlib.contextmanager
def no_engine():
    """Once an engine is configured, from_pretrained becomes a collective that leaves a rank with part of the model."""
    partition_parameters.shutdown_init_context()
    try:
        with (
            mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None),
            mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"),
        ):
            yield
    finally:
        partition_parameters.restore_init_context()


def save_on_this_rank(model, folder):
    model.should_save_on_this_rank = lambda _: True  # transformers 5 writes on rank 0 alone
    model.save_pretrained(folder)


def pretrained(cls, config, seed, change=None):
    """A model with the values of `randomized`, after `change(model)` if that is given.

    It is whole on every rank, so that it can serve as an oracle, unless it is made inside `with zero.Init()`.
    `model.name_or_path` is its folder, for a test that wants to load it under a ZeRO-3 config.
    """

    def write(folder):
        model = cls(config)
        if change:
            change(model)
        save_on_this_rank(randomized(model, seed), folder)

    attention = config._attn_implementation  # config.json does not record it
    key = f"{cls.__name__} {seed} {change and change.__name__} {config.to_json_string(use_diff=False)}"
    with no_engine():
        model = _unmapped(cls.from_pretrained(cached(key, write), attn_implementation=attention))
    if partition_parameters.top_level_context is not None:
        partition_parameters.top_level_context._convert_to_zero_parameters(model.parameters())
    return model.train()


def _unmapped(model):
    for param in model.parameters():
        param.data = param.data.clone()  # a mapped file's alignment can change a matrix product's last bit
    return model


def llama(seed=0, *, tied=True, **config):
    return pretrained(LlamaForCausalLM, LlamaConfig(**SMALL | config, tie_word_embeddings=tied), seed)


def bert(seed=0):
    return pretrained(BertForMaskedLM, BertConfig(**SMALL, max_position_embeddings=11), seed)


def _untie_head(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


def t5(seed=0, *, flan=False):
    sizes = {"vocab_size": VOCAB, "d_model": 20, "d_kv": 5, "d_ff": 23, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, decoder_start_token_id=0, tie_word_embeddings=not flan)
    return pretrained(T5ForConditionalGeneration, config, seed, _untie_head if flan else None)


def mixtral(seed=0, **config):
    sizes = SMALL | {"intermediate_size": 28} | config  # the grouped kernel needs rows of 16 bytes
    config = MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=3, tie_word_embeddings=True)
    model = pretrained(MixtralForCausalLM, config, seed)
    if TRANSFORMERS_5 and not at_least("torch", "2.10"):
        model.set_experts_implementation("eager")  # torch 2.8 has no grouped kernel for a CPU
    return model


def neox(seed=0):
    return pretrained(GPTNeoXForCausalLM, GPTNeoXConfig(**SMALL), seed)


_VISION = {**SMALL, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}


def llava(seed=0):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        text_config=LlamaConfig(**SMALL, tie_word_embeddings=True),
        image_token_index=VOCAB + 1,
        tie_word_embeddings=True,
    )
    return pretrained(transformers.LlavaForConditionalGeneration, config, seed)


def gemma3(seed=0):
    text = {**SMALL, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=_VISION, mm_tokens_per_image=4)
    return pretrained(transformers.Gemma3ForConditionalGeneration, config, seed)


def tokenizer():
    """Its words are w0 to w36."""
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


class TiedNet(nn.Module):
    """A plain module, whose head comes before its embedding in both the alphabet and the definition."""

    def __init__(self, seed=0):
        super().__init__()
        self.decoder = nn.Linear(7, VOCAB, bias=False)
        self.embed = nn.Embedding(VOCAB, 7)
        self.mix = nn.Linear(7, 7)
        self.decoder.weight = self.embed.weight
        randomized(self, seed)

    def forward(self, input_ids, labels=None, attention_mask=None):
        logits = self.decoder(self.mix(self.embed(input_ids)).tanh())
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def as_bytes(tensor):
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return packed.view(-1).view(torch.uint8)


def assert_same(actual, expected, dtype=None):
    """Bit for bit, after casting the expected floats to `dtype`."""
    assert sorted(actual) == sorted(expected)
    for name, value in expected.items():
        value = value.to(dtype) if dtype and value.is_floating_point() else value
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(as_bytes(actual[name]), as_bytes(value)), name


def stock_read(folder):
    """Every tensor in a folder's files, through the reference reader."""
    found = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        found |= safetensors.torch.load_file(path)
    return found


def stock_model(cls, folder, **kwargs):
    model, info = cls.from_pretrained(folder, output_loading_info=True, dtype="auto", **kwargs)
    assert not any(info.values()), info
    return _unmapped(model)


def digest(tensors):
    """Equal for two dicts of tensors only if their names and bits are."""
    found = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        found.update(name.encode() + as_bytes(value).numpy().tobytes())
    return found.hexdigest()


def optimizer_state(checkpoint):
    """The optimizer's whole tensors, read with safetensors alone, as docs/format.md describes them."""
    folder = Path(checkpoint, "optimizer")
    whole = [file for file in folder.glob("state*.safetensors") if ".rank" not in file.name]
    tensors = {name: value for file in whole for name, value in safetensors.torch.load_file(file).items()}
    record = folder / "state.stripes.json"
    for number, bundle in enumerate(json.loads(record.read_text())["bundles"] if record.exists() else []):
        files = [folder / f"state.rank{rank}-{number}.safetensors" for rank in bundle["ranks"]]
        parts = [safetensors.torch.load_file(file) for file in files if file.exists()]
        for tensor in bundle["tensors"]:
            name = tensor["name"]
            tensors[name] = torch.cat([part[name] for part in parts if name in part]).view(tensor["shape"])
    return tensors


def digests(folder, pattern="*.safetensors*"):
    paths = sorted(Path(folder).rglob(pattern))
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in paths if p.is_file()}


@torch.no_grad()
def logits(model):
    ids = torch.arange(3, 11)[None]
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **extra).logits
