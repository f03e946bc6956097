"""Builds a tiny model of any architecture, by rules about config fields and never by model name."""

import copy
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.models.auto import modeling_auto

TABLES = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT"]
MOST_PARAMETERS = 40_000_000

_WIDTHS = r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|emb_dim|embedding_size|model_dim|embedding_dim)|dim"
_INNER = r".*(intermediate_(size|dim|size_mlp)|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|d_inner|n_inner"
_HEADS = r".*(attention_heads|key_value_heads|num_heads|kv_heads)|n_heads?"
_LAYERS = r"(.*_)?(num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers)|depth"
_EXPERTS = r"(.*_)?(num_experts|num_local_experts|n_routed_experts)"
SIZES = {
    _INNER: 48,
    _WIDTHS: 64,
    _HEADS: 4,
    r"head_dim|d_kv|d_head|kv_channels|attention_head_dim": 16,
    r".*lora_rank": 16,
    _EXPERTS: 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"rotary_dim": 8,
}


def architectures():
    """Each class of the four auto tables, with its model type."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES") for table in TABLES)
    found = {name: model_type for table in tables for model_type, name in table.items() if isinstance(name, str)}
    return dict(sorted(found.items()))


def _shrunk(values, sizes, layers, vocabulary):
    result = {}
    depth = values.get("num_hidden_layers")
    for key, value in values.items():
        if isinstance(value, dict) and not key.startswith(("rope", "id2", "label2")):
            value = _shrunk(value, sizes, layers, vocabulary)
        elif type(value) is int:
            limit = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, key)), None)
            limit = layers if re.fullmatch(_LAYERS, key) else vocabulary if "vocab_size" in key else limit
            if vocabulary and re.search(r"token_(id|index)$", key) and value >= vocabulary:
                value = vocabulary - 1 - value % 50
            value = min(value, limit) if limit else value
        elif isinstance(value, list) and layers and depth and len(value) == depth:
            value = value[:layers]
        result[key] = value
    return result


def _completed(values):
    """Some default configs leave sizes unset, and state-space heads must add up to twice the width."""
    result = {key: _completed(value) if isinstance(value, dict) else value for key, value in values.items()}
    sizes = {**SIZES, "vocab_size": 300, "n_shared_experts": 1}
    for key, value in values.items():
        for pattern, size in sizes.items():
            if value is None and re.fullmatch(pattern, str(key)):
                result[key] = size
    if "mamba_n_heads" in values:
        result |= {"mamba_n_heads": 8, "mamba_d_head": 16}
    elif {"expand", "num_heads"} <= values.keys():
        result |= {"num_heads": 8, "n_groups": 1}
    if values.get("layer_types", ()) is None:
        result["layer_types"] = ["full_attention"] * values["num_hidden_layers"]
    if isinstance(values.get("per_layer_config"), dict):
        depth = values["num_hidden_layers"]
        result["per_layer_config"] = {k: v for k, v in values["per_layer_config"].items() if int(k) < depth}
    return result | ({"is_decoder": True} if "is_decoder" in values else {})


def _candidates(name, model_type):
    """Configs from the most shrunken to the least: some models need their widths or their depth."""
    listed, own = CONFIG_MAPPING[model_type], getattr(transformers, name).config_class
    narrow = {
        pattern: size
        for pattern, size in SIZES.items()
        if pattern not in (_WIDTHS, _HEADS) and "head_dim" not in pattern
    }
    for sizes, layers, vocabulary in (
        (SIZES, 2, 300),
        (SIZES, 6, 300),
        (SIZES, None, 300),
        (SIZES, 2, None),
        (narrow, 2, 300),
    ):
        yield lambda s=sizes, n=layers, v=vocabulary: listed.from_dict(_shrunk(listed().to_dict(), s, n, v))
    for layers in (2, 6):
        yield lambda n=layers: own.from_dict(_completed(_shrunk(own().to_dict(), SIZES, n, 300)))


def build(name, config: PretrainedConfig, seed):
    torch.manual_seed(seed)
    model = getattr(transformers, name)(copy.deepcopy(config)).float().eval()
    ignored = set(model._keys_to_ignore_on_save or ())
    with torch.no_grad():
        for key, param in model.named_parameters():
            if param.is_floating_point() and key not in ignored:
                param.uniform_(-0.1, 0.1)
    return model


@torch.no_grad()
def logits(model):
    """None if the model does not run on token ids alone."""
    ids = torch.arange(5, 13)[None]
    extra = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
    torch.manual_seed(0)
    try:
        found = model.eval()(input_ids=ids, **extra).logits
    except Exception:
        return None
    return found if isinstance(found, torch.Tensor) else None


def tiny_config(name, model_type):
    """The first small config whose model runs, or failing that the first that builds."""
    fallback, reason = None, "it is too large at any size tried"
    for make in _candidates(name, model_type):
        try:
            config = make()
            with torch.device("meta"):
                size = sum(param.numel() for param in getattr(transformers, name)(copy.deepcopy(config)).parameters())
            if size > MOST_PARAMETERS:
                continue
            if logits(build(name, config, 0)) is not None:
                return config
            fallback = fallback or config
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
    if fallback is None:
        raise ValueError(reason)
    return fallback
