"""The models that are saved. Their memory is not initialised: `randomize` fills it."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM, PreTrainedModel

# Width and depth for about 230M parameters, and for multiples of that.
SIZES = {0.01: (64, 2), 0.4: (768, 8), 1: (1024, 12), 2: (1024, 26), 4: (2048, 13), 5: (2048, 17), 10: (2560, 22)}
_TENSORS_IN_A_LAYER = 9


def _empty(cls: type[PreTrainedModel], config: object, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"):
        model = cls(config).to(dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def llama(scale: float, dtype: torch.dtype, deeper: int = 1) -> PreTrainedModel:
    width, depth = SIZES[scale]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width - 64, "num_attention_heads": width // 64}
    config = LlamaConfig(**sizes, num_hidden_layers=depth * deeper, tie_word_embeddings=True)
    return _empty(LlamaForCausalLM, config, dtype)


def count_parameters(scale: float) -> int:
    return llama(scale, torch.bfloat16).num_parameters()


def many_small(count: int, dtype: torch.dtype) -> PreTrainedModel:
    """A Llama with about `count` parameters, of a few kilobytes each."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    config = LlamaConfig(**sizes, num_hidden_layers=count // _TENSORS_IN_A_LAYER, tie_word_embeddings=True)
    return _empty(LlamaForCausalLM, config, dtype)


def mixtral(experts: int, width: int, inner: int, depth: int, dtype: torch.dtype) -> PreTrainedModel:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "num_local_experts": experts}
    return _empty(MixtralForCausalLM, MixtralConfig(**sizes, num_attention_heads=8, tie_word_embeddings=True), dtype)


def randomize(tensors: list[torch.Tensor]) -> None:
    noise = torch.randn(1 << 20) / 50
    for tensor in tensors:
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
