"""Gives one name of a tied weight a parameter of its own, in a model that has no values yet."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import deepspeed, dtensor
from dist_tiedsave.compat.modules import parameters_of
from dist_tiedsave.engines.memory import is_optimized, meta_tensors
from dist_tiedsave.engines.model import DescribedModel


def can_untie(model: DescribedModel, name: str) -> bool:
    """Whatever has already listed the model's parameters, as an optimizer or an engine has, would miss a new one."""
    param = _parameter(model, name)
    if param is None:
        return False
    is_being_built = any(place.live is param for place in meta_tensors(model)) or (
        deepspeed.is_partitioned(param) and not model.engines.zero.is_used
    )
    return is_being_built and not is_optimized(param)


def untie(model: DescribedModel, name: str, undo: ExitStack) -> None:
    """Collective under ZeRO-3."""
    owner, _, attribute = name.rpartition(".")
    module, tied = model.modules[owner], _parameter(model, name)
    if deepspeed.is_partitioned(tied):
        own = deepspeed.new_partitioned_like(tied)
    else:
        own = nn.Parameter(torch.empty_like(tied), requires_grad=tied.requires_grad)
    for record in dtensor.fsdp2_records({id(tied)} if dtensor.is_dtensor(tied) else ()).values():
        dtensor.split_record(record, module, attribute, own, undo)
    undo.callback(parameters_of(module).__setitem__, attribute, tied)
    parameters_of(module)[attribute] = own


def _parameter(model: DescribedModel, name: str) -> Any:
    """None where the module does not hold it as a parameter, as under FSDP1."""
    owner, _, attribute = name.rpartition(".")
    return parameters_of(model.modules[owner]).get(attribute) if owner in model.modules else None
