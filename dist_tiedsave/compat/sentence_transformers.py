"""sentence-transformers' models and Trainer. It imports no sentence-transformers."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.compat.base import at_least, loaded, need
from dist_tiedsave.core.patches import patched

_LIBRARY = "sentence_transformers"
# From this release on, every kind of model is a sequence of modules, under one base class.
_ONE_BASE_CLASS = "5.4"


def model_classes() -> tuple[type[Any], ...]:
    """The class whose `save` writes a folder of modules."""
    if sys.modules.get(_LIBRARY) is None:
        return ()
    if at_least(_LIBRARY, _ONE_BASE_CLASS):
        return loaded(f"{_LIBRARY}.base.model", "BaseModel")
    return loaded(f"{_LIBRARY}.SentenceTransformer", "SentenceTransformer")


def is_stock_method(owner: object, method: str) -> bool:
    """Whether the class of `owner` has this method from sentence-transformers itself, and not from a subclass."""
    found = inspect.getattr_static(type(owner), method, None)
    return (getattr(found, "__module__", None) or "").startswith(f"{_LIBRARY}.")


def origin(copy: nn.Module) -> int:
    """A key that is equal for all copies of one live module. They share their copy of a table of hooks."""
    return id(need(copy, "_backward_hooks", library="torch"))


def write_model_card(model: Any, folder: Path, name: str | None, *, may_run: bool) -> None:
    """Unless the model `may_run` on this rank alone, the card's example shows no scores."""
    card, modes = model.model_card_data, {module: module.training for module in model.modules()}
    with patched(card, **({} if may_run else {"generate_widget_examples": False})):
        need(model, "_create_model_card", library=_LIBRARY)(str(folder), name)
    for module, training in modes.items():
        module.training = training  # running the example leaves the model in eval mode
