"""Checks groups.json against the tensors beside it, and against the live optimizer."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import UnsupportedError, abbreviate
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.format.malformed import decoding, require
from dist_tiedsave.format.optimizer_record import OptimizerRecord
from dist_tiedsave.training.resume.checks.kinds import NUMBER, SEQUENCE, kind_of, require_same_kind
from dist_tiedsave.training.state.optimizers import MASTER, family, is_builtin, is_scheduled
from dist_tiedsave.training.state.tagged_json import decode

# Of torch's and DeepSpeed's optimizers, those that count the steps of each parameter.
_COUNTING = ("Adam", "Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
# Options that every release of those has saved. A load would keep the script's value for one that is absent.
_ALWAYS_SAVED = ("betas", "eps", "weight_decay", "momentum", "alpha", "rho")


def check_optimizer_record(record: OptimizerRecord, listing: Listing, live: Any, path: Path) -> None:
    """`live` is the optimizer under all wrappers. Only of torch's and DeepSpeed's do we know what they need."""
    with decoding(path):
        _check_tensors(record, listing)
        _decoded(record.counters)
        groups = [{key: _decoded(value) for key, value in group.options.items()} for group in record.groups]
        scalars = {name: _decoded({"dict": state.scalars}) for name, state in record.params.items()}
        if family(record.class_name) != family(type(live).__name__):
            return  # the live optimizer tells nothing of another kind
        for options in groups:
            _check_rates(options, live)
        if is_builtin(live):
            for options in groups:
                _check_options(options, live.defaults)
            for name, values in scalars.items():
                _check_scalars(name, values, needs_step=family(record.class_name) in _COUNTING)


def _decoded(value: Any) -> Any:
    try:
        return decode(value)
    except UnsupportedError as error:
        raise ValueError(error.cause) from error


def _check_tensors(record: OptimizerRecord, listing: Listing) -> None:
    listed = {f"{key}/{name}": dtype for name, state in record.params.items() for key, dtype in state.tensors.items()}
    stored = {name: tensor.dtype for name, tensor in listing.tensors.items() if not name.startswith(f"{MASTER}/")}
    if absent := sorted(listed.keys() - stored.keys()):
        raise ValueError(f"it lists {abbreviate(absent, 3)}, which the optimizer's tensor files lack")
    if unlisted := sorted(stored.keys() - listed.keys()):
        raise ValueError(f"it does not list {abbreviate(unlisted, 3)}, which the optimizer's tensor files have")
    for name, dtype in listed.items():
        require(dtype == stored[name], f"the dtype of {name}", dtype, f"{stored[name]}, as in the tensor files")


def _check_rates(options: dict[str, Any], live: Any) -> None:
    """For any optimizer. The rate is None in one that works out its own, as transformers' Adafactor can."""
    live_options = live.param_groups[0] if live.param_groups else {}
    if "lr" in live_options and "lr" not in options:
        raise ValueError("a group has no option 'lr'")
    for key, value in options.items():
        is_filled_in_place = isinstance(live_options.get(key), torch.Tensor)
        if is_filled_in_place or (value is not None and (key == "lr" or is_scheduled(key))):
            require(kind_of(value) == NUMBER and not math.isnan(value), f"the option {key!r}", value, NUMBER)
        elif kind_of(live.defaults.get(key)) in (NUMBER, SEQUENCE):
            is_numeric = value is None or kind_of(value) in (NUMBER, SEQUENCE)
            require(is_numeric, f"the option {key!r}", value, str(kind_of(live.defaults[key])))


def _check_options(options: dict[str, Any], defaults: dict[str, Any]) -> None:
    if absent := [key for key in _ALWAYS_SAVED if key in defaults and key not in options]:
        raise ValueError(f"a group has no option {absent[0]!r}")
    for key, value in options.items():
        what, default = f"the option {key!r}", defaults.get(key)
        require_same_kind(value, default, what)
        pairs = [(value, default)]
        if kind_of(default) == SEQUENCE:
            require(len(value) == len(defaults[key]), what, value, f"{len(defaults[key])} values")
            pairs = list(zip(value, defaults[key], strict=True))
        for item, live_item in pairs:
            if kind_of(live_item) != NUMBER or (item is None and key == "eps"):  # torch's Adafactor may have None
                continue
            require(kind_of(item) == NUMBER and math.isfinite(item), what, value, "made of finite numbers")
            if key == "betas":
                require(0 <= item <= 1, what, value, "between 0 and 1")
            if key == "eps":
                require(item >= 0, what, value, "0 or more")


def _check_scalars(name: str, scalars: dict[str, Any], *, needs_step: bool) -> None:
    if needs_step and "step" not in scalars:
        raise ValueError(f"the state of {name} has no step")
    for key, value in scalars.items():
        require(value is None or kind_of(value) == NUMBER, f"{key!r} of {name}", value, NUMBER)
