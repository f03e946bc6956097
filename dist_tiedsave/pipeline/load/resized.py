"""Tensors whose shape has changed since the save, in a resume that is not strict."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from dist_tiedsave.core.stored import Stored
from dist_tiedsave.core.tensors import Source
from dist_tiedsave.core.ties import Tie
from dist_tiedsave.engines.model import DescribedModel


def grown_with_vocabulary(model: DescribedModel, misfits: Sequence[tuple[Source, Tie]]) -> list[tuple[Source, Tie]]:
    """The embeddings that have gained rows, and what has gained the same rows, such as the head and its bias.

    Only there does a row mean what it meant before. A wider layer or a higher LoRA rank is another parameter.
    """
    longer = [(source, tie) for source, tie in misfits if _has_gained_rows(source, tie)]
    vocabularies = {(source.shape[0], tie[0].shape[0]) for source, tie in longer if _is_embedding(model, tie)}
    return [(source, tie) for source, tie in longer if (source.shape[0], tie[0].shape[0]) in vocabularies]


def _has_gained_rows(source: Source, tie: Tie) -> bool:
    saved, live = source.shape, tie[0].shape
    if not isinstance(source, Stored) or not saved or len(saved) != len(live):
        return False
    return saved[0] < live[0] and saved[1:] == live[1:]


def _is_embedding(model: DescribedModel, tie: Tie) -> bool:
    owners = (model.modules.get(tensor.name.rpartition(".")[0]) for tensor in tie)
    return any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners)
