"""Refuses a stock checkpoint that lacks what training had changed, where the stock load would only warn.

Scripts leave frozen weights and constant buffers out of a stock save on purpose, and build them again. So:

| the checkpoint lacks                                                  | result   |
|-----------------------------------------------------------------------|----------|
| a tied weight's other name, or what the model's class does not save   | resumed  |
| what the model's own load code may set                                | resumed  |
| a weight that is trained                                              | refused  |
| the running statistics of a layer that is trained                     | refused  |
| a tensor for which it has one of the same shape under an unknown name | refused  |
| any other frozen weight or buffer                                     | as built |
"""

from __future__ import annotations

from contextlib import suppress

from torch import nn

from dist_tiedsave.core.errors import MismatchError, TiedSaveError, abbreviate
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.pipeline.load.load_plan import offer_for
from dist_tiedsave.pipeline.load.own_code import OwnCode
from dist_tiedsave.pipeline.open.weights import open_weights
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.transfer.team import Team

_STATISTICS = ("running_mean", "running_var")


def refuse_lost_weights(found: Resumable, model: nn.Module) -> None:
    """For a model that is not sharded, on a rank that sees the checkpoint. Local."""
    lost = []
    with suppress(TiedSaveError):  # what we cannot read or describe, stock may
        lost = _lost(found, describe(model))
    if lost:
        raise MismatchError(
            f"{found.path} lacks {abbreviate(lost)}, so this run cannot go on as it was. Nothing was loaded. Build the "
            "model as it was saved, or give strict=False, with which those stay as the script built them."
        )


def _lost(found: Resumable, model: DescribedModel) -> list[str]:
    layout = layout_for(model.skeleton())
    opened = found.opened if found.translated else open_weights(Team(), found.path, layout)
    try:
        offer = offer_for(opened, model, layout)
    finally:
        if opened is not found.opened:
            opened.release()
    if offer is None:
        return []
    code = OwnCode(Team(), model, fits=lambda _: True)
    spare = {offer.entries[name].shape for name in offer.unexpected if name in offer.entries}
    missing = [tie[0] for tie in offer.missing if not any(code.may_set(t.name.rpartition(".")[0]) for t in tie)]
    return [t.name for t in missing if t.trainable or t.shape in spare or _is_trained_statistic(model, t)]


def _is_trained_statistic(model: DescribedModel, tensor: TensorSpec) -> bool:
    owner, _, attribute = tensor.name.rpartition(".")
    return attribute in _STATISTICS and any(param.requires_grad for param in model.modules[owner].parameters())
