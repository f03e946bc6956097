"""Watches Accelerator.prepare, which brings new models and can break their ties without a word."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.engines.model import describe
from dist_tiedsave.engines.modules import has_own_pre_hooks
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.pipeline.export import frozen


def watch_prepare(handle: Handle, accelerator: Any, options: Options) -> None:
    for model in held(accelerator, "models"):
        take_over_save_pretrained(handle, model, options)
    for name in ("prepare", "prepare_model"):
        handle.patch(accelerator, name, _WatchedPrepare(getattr(accelerator, name), handle, options))


@dataclass
class _WatchedPrepare:
    stock: Callable[..., Any]
    handle: Handle
    options: Options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = [_tied_names(model) for model in (*args, kwargs.get("model")) if isinstance(model, nn.Module)]
        result = self.stock(*args, **kwargs)
        prepared = result if isinstance(result, (tuple, list)) else [result]
        models = [item for item in prepared if isinstance(item, nn.Module)]
        for model, ties in zip(models, before, strict=False):
            take_over_save_pretrained(self.handle, model, self.options)
            if self.options.trainable_only:
                _note_frozen_values(model)
            now = _tied_names(model) if ties else []
            for tie in (tie for tie in ties if not any(tie <= other for other in now)):
                warn_once(
                    f"prepare() untied {abbreviate(sorted(tie))}. They will train apart, and be saved apart. "
                    "Under FSDP, keep the modules that share a weight in one unit."
                )
        return result


def _note_frozen_values(model: nn.Module) -> None:
    """A script may have no dry run. Its first save then tells by these which frozen parameters have changed."""
    with suppress(Exception):  # the save will say what is wrong with the model, and prepare() must not
        described = describe(model)
        frozen.changing(described, [described])


def _tied_names(model: nn.Module) -> list[set[str]]:
    if any(has_own_pre_hooks(module) for module in model.modules()):
        return []  # describing the model would run them, and the stock prepare() does not
    try:
        parameters = [tensor for tensor in describe(model, only_ties=True).tensors.values() if tensor.is_parameter]
    except Exception:  # this only looks for something to warn of, and must not stop prepare()
        return []
    return [{tensor.name for tensor in tie} for tie in find_ties(parameters) if len(tie) > 1]
