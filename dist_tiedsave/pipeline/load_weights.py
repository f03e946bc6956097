"""Fills one model with weights alone: what load_model does."""

from __future__ import annotations

import os

from torch import nn

from dist_tiedsave.engines.model import describe
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.pipeline.load import LoadPlan, loading, match_model
from dist_tiedsave.pipeline.opening import open_weights
from dist_tiedsave.storage import disk


def load_weights(model: nn.Module, path: str | os.PathLike[str], *, strict: bool, timeout: float) -> LoadPlan:
    """Returns the plan that was carried out. Collective."""
    source = disk.as_path(path)
    with loading("load_model", source, timeout) as team:
        described = describe(model, to_fill=True)
        layout = layout_for(described.skeleton())
        opened = open_weights(team, source, layout)
        load_plan = LoadPlan()
        match_model(team, opened, load_plan, described, layout, strict=strict)
        load_plan.run(team, opened)
        return load_plan
