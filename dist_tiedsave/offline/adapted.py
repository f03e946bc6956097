"""The PEFT model that an adapter's files and its base's make up: a skeleton, and tensors that lie in the files."""

from __future__ import annotations

import dataclasses
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers.models.auto import modeling_auto

from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.core.errors import MismatchError, UnsupportedError, abbreviate
from dist_tiedsave.core.names import ADAPTER, ADAPTER_CONFIG
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Conversion, Converted, Source, TensorSpec, as_stored, torch_dtype, whole, widen
from dist_tiedsave.core.ties import Tie, find_ties
from dist_tiedsave.core.views import read, same_bytes
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.format.malformed import decoding, require
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.layouts.peft import PeftLayout
from dist_tiedsave.offline.examine import Examined
from dist_tiedsave.storage import disk

_MERGE_IT_LIVE = "Load it with PeftModel.from_pretrained, and call save_model(model, out, merge=True)."
_WRONG_BASE = "Give --merge the base model that it was trained on, or --config the config of the model that it was."
# The others, such as PiSSA, change the base's weights when PEFT loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")
# For a task whose head a base model may lack, transformers' table of the classes that have it.
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}


def read_adapter_config(folder: Path) -> Any:
    config = _decoded(folder / ADAPTER_CONFIG)
    if config.is_prompt_learning:
        raise UnsupportedError(f"{folder} holds a prompt, which cannot be merged into weights.")
    if config.peft_type not in ("LORA", "IA3", "TRAINABLE_TOKENS"):
        method = type(config).__name__.removesuffix("Config")
        raise UnsupportedError(
            f"{folder} holds a {method} adapter, and files alone are merged only for LoRA, IA3 and trainable tokens.",
            remedy=_MERGE_IT_LIVE,
        )
    start = "kasa" if getattr(config, "kasa_config", None) else getattr(config, "init_lora_weights", True)
    if start not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{folder} was initialised with {start}, which PEFT applies to the base's weights when it loads it.",
            remedy=_MERGE_IT_LIVE,
        )
    return config


def _decoded(path: Path) -> Any:
    """PEFT checks few of the values, and fails later with an error that names none."""
    values = disk.read_json(path)
    with decoding(path, remedy="Correct it."), tempfile.TemporaryDirectory() as scratch:
        kind, kinds = values.get("peft_type"), [kind.value for kind in peft.PeftType]
        require(kind in kinds, "peft_type", kind, "one of PEFT's, in capitals, such as 'LORA'")
        for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]):
            value = values.get(field.name, field.default)
            if type(field.default) in (int, float):
                require(type(value) in (int, float), field.name, value, "a number, with no quotes")
            elif type(field.default) is bool and not field.name.startswith("init_"):
                require(not isinstance(value, str), field.name, value, "true or false, with no quotes")
        disk.write_bytes(Path(scratch, ADAPTER_CONFIG), json_bytes(values))
        return peft.PeftConfig.from_pretrained(scratch)


def config_for(config: dict[str, Any], adapter: Any) -> dict[str, Any]:
    """The base's config, naming the class that the adapter was trained on."""
    name = (adapter.auto_mapping or {}).get("base_model_class")
    if adapter.task_type in _HEADS:
        name = getattr(modeling_auto, _HEADS[adapter.task_type]).get(config.get("model_type"))
    return config | {"architectures": [name]} if isinstance(name, str) else dict(config)


def describe_adapted(
    base: Examined, config: Any, adapter: Mapping[str, TensorSpec], dtype: torch.dtype | None
) -> tuple[nn.Module, list[Tie]]:
    """The skeleton and the tensors of what `PeftModel.from_pretrained` would give on this base."""
    assert base.architecture
    model = base.architecture.layout.model
    tensors = {name: widen(tensor, dtype) for name, tensor in _by_model_name(base).items()}
    _take_dtypes_and_ties(model, tensors, base.architecture.declared)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _resize_embeddings(model, adapter)
        # PEFT moves the base's tensors to other names, so they are followed by identity.
        before = model.state_dict(keep_vars=True)
        by_id = {id(value): tensors[name] for name, value in before.items() if name in tensors}
        try:
            described = describe(peft.get_peft_model(model, config))
        except (ValueError, TypeError) as error:
            raise MismatchError(
                f"The adapter does not fit this base model, by its {ADAPTER_CONFIG}: {error} {_WRONG_BASE}"
            ) from error
    live = {name: by_id[t.key] for name, t in described.tensors.items() if t.key in by_id}
    live |= _from_adapter(described, adapter)
    _require_all(described, live)
    return described.skeleton(), find_ties(replace(tensor, name=name) for name, tensor in live.items())


def _by_model_name(base: Examined) -> dict[str, TensorSpec]:
    """The base's tensors as the model holds them. Its experts, for one, are fused from many in the files."""
    assert base.architecture
    tensors = {tensor.name: replace(tie[0], name=tensor.name) for tie in base.ties for tensor in tie}
    others = {tensor.name: tensor for tensor in base.others}
    conversions: dict[object, Conversion[TensorSpec]] = {}
    for name, source in base.architecture.sources(others)[0].items():
        if isinstance(source, Converted):
            inputs = {part: others[part] for part in source.conversion.inputs}
            conversion = conversions.setdefault(source.conversion, Conversion(inputs, source.conversion.run))
            dtype = torch_dtype(source.dtype)
            tensors[name] = TensorSpec(name, dtype, source.shape, conversion=conversion, output=name)
    return tensors


def _take_dtypes_and_ties(model: nn.Module, tensors: Mapping[str, TensorSpec], declared: Mapping[str, str]) -> None:
    """Makes the skeleton's parameters as from_pretrained would, since PEFT goes by their dtypes and ties."""
    floats = (tensor for tensor in tensors.values() if tensor.dtype.is_floating_point)
    largest = max(floats, key=lambda tensor: tensor.numel, default=None)
    names = dict(model.named_parameters(remove_duplicate=False))
    tie_of = {tensor.name: tie[0].name for tie in find_ties(tensors.values()) for tensor in tie}
    made: dict[str, nn.Parameter] = {}
    for name, param in names.items():
        like = tensors.get(name, largest)
        value = nn.Parameter(param.to(like.dtype) if like else param, requires_grad=False)
        owner, _, attribute = name.rpartition(".")
        first = tie_of.get(name, declared.get(name, name))
        parameters_of(model.get_submodule(owner))[attribute] = made.setdefault(first, value)


def _resize_embeddings(model: Any, adapter: Mapping[str, TensorSpec]) -> None:
    """After tokens were added, the adapter's file has the whole embedding, and only that tells its size."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    if not isinstance(embedding, nn.Embedding):
        return
    own = re.escape(next(name for name, module in model.named_modules() if module is embedding))
    pattern = re.compile(rf"base_model\.model\.{own}(\.token_adapter)?(\.base_layer)?\.weight")
    rows = next((tensor.shape[0] for name, tensor in adapter.items() if pattern.fullmatch(name)), None)
    if rows not in (None, embedding.num_embeddings):
        model.resize_token_embeddings(rows, mean_resizing=False)


def _from_adapter(model: DescribedModel, adapter: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The adapter's tensors by live name, with every name of those that the model ties."""
    matched = PeftLayout(model.skeleton()).match({ADAPTER: Listing(as_stored(adapter))}, model.tensors)
    if matched.unexpected:
        raise MismatchError(
            f"This base model has no place for the adapter's {abbreviate(matched.unexpected, 3)}. {_WRONG_BASE}"
        )
    if lacking := sorted(model.tensors.keys() - matched.sources.keys() - set(matched.optional)):
        raise MismatchError(f"The adapter's file lacks {abbreviate(lacking, 3)}. {_WRONG_BASE}")
    offered = {**adapter, **_converted(matched.sources.values(), adapter)}
    own = {n: replace(offered[source.name], dtype=model.tensors[n].dtype) for n, source in matched.sources.items()}
    by_key = {model.tensors[name].key: tensor for name, tensor in own.items()}
    # The file has a copy under each name of a tie. They differ if the model was untied for training.
    return {
        name: own[name] if name in own and not same_bytes(own[name], by_key[live.key]) else by_key[live.key]
        for name, live in model.tensors.items()
        if live.key in by_key
    }


def _converted(sources: Iterable[Source], adapter: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """What PEFT makes of older names. An adapter is small, so that is done in memory."""
    made: dict[str, torch.Tensor] = {}
    for conversion in {source.conversion for source in sources if isinstance(source, Converted)}:
        inputs = {name: adapter[stored.name] for name, stored in conversion.inputs.items()}
        made |= conversion.run({name: read(t, 0, t.numel).view(t.shape) for name, t in inputs.items()})
    return {name: whole(name, value) for name, value in made.items()}


def _require_all(model: DescribedModel, given: Mapping[str, TensorSpec]) -> None:
    # A merge reads neither the module that modules_to_save has replaced, nor the old rows of trainable tokens.
    unread = re.compile(r"\.(original_module|trainable_tokens_original)\.")
    needed = {name: tensor for name, tensor in model.tensors.items() if not unread.search(name)}
    if absent := [name for name in needed if name not in given]:
        raise MismatchError(f"Neither the base model nor the adapter has {abbreviate(absent, 3)}. {_WRONG_BASE}")
    for name, tensor in needed.items():
        if given[name].shape != tensor.shape:
            raise MismatchError(
                f"{name} has shape {given[name].shape} in the files, and {tensor.shape} in the model. {_WRONG_BASE}"
            )
