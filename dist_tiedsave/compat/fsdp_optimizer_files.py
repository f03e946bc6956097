"""Accelerate's loader of FSDP's optimizer files, which can drop the optimizer's state or refuse it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.compat.base import imported, need
from dist_tiedsave.compat.dtensor import is_dtensor, own_shard
from dist_tiedsave.core.patches import patched

_DCP = "torch.distributed.checkpoint"
_STATE_DICTS = f"{_DCP}.state_dict"


def whole_optimizer_loads(caller: ModuleType) -> AbstractContextManager[None]:
    """Wraps a stock load by the code of `caller`, a module that has imported Accelerate's `load_fsdp_optimizer`.

    From sharded files that reads only the entries that the live optimizer has already. A new optimizer has none, so the
    run would go on in silence without its moments. accelerate 1.15 has fixed that for FSDP2, and not for FSDP1.
    Under FSDP2 it also refuses files that have no state for some parameter, as for one that never had a gradient,
    and it cannot deal out quantized state, such as torchao's, from a full state dict.
    """
    stock = need(caller, "load_fsdp_optimizer", library=caller.__name__.partition(".")[0])
    return patched(caller, load_fsdp_optimizer=functools.partial(_load, stock))


def _load(
    stock: Callable[..., None],
    plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Any,
    folder: str,
    index: int = 0,
    **kwargs: Any,
) -> None:
    if plugin.state_dict_type.name == "SHARDED_STATE_DICT" and kwargs.get("use_dcp", True):
        accelerator.wait_for_everyone()
        _load_sharded(_unwrapped(optimizer), model, Path(folder, f"optimizer_{index}"))
        return
    stock_set = imported(_STATE_DICTS, "set_optimizer_state_dict")  # only FSDP2's load calls it
    lenient_set = functools.partial(_set, stock_set)
    with patched(sys.modules[_STATE_DICTS], set_optimizer_state_dict=lenient_set):
        stock(plugin, accelerator, optimizer, model, folder, index, **kwargs)


def _unwrapped(optimizer: Any) -> Any:
    """torch fills a new optimizer by stepping it, and Accelerate's wrapper may skip a step."""
    is_wrapped = isinstance(optimizer, imported("accelerate.optimizer", "AcceleratedOptimizer"))
    return optimizer.optimizer if is_wrapped else optimizer


def _load_sharded(optimizer: Any, model: Any, folder: Path) -> None:
    if not optimizer.state:
        optimizer.zero_grad()  # torch does not fill one that has gradients waiting
    reader = imported(_DCP, "FileSystemReader")(folder)
    # Each saved entry has a path, such as ("optimizer", "state", "lm_head.weight", "exp_avg").
    saved = {path[:3] for path in reader.read_metadata().planner_data.values()}
    wanted = imported(_STATE_DICTS, "get_optimizer_state_dict")(model, optimizer)
    unused = [name for name in wanted["state"] if ("optimizer", "state", name) not in saved]
    for name in unused:
        del wanted["state"][name]
    imported(_DCP, "load")({"optimizer": wanted}, storage_reader=reader)
    imported(_STATE_DICTS, "set_optimizer_state_dict")(model, optimizer, _emptied(wanted, unused))


def _set(stock_set: Callable[..., None], model: Any, optimizer: Any, saved: Any, **options: Any) -> None:
    """torch's `set_optimizer_state_dict`. `saved` may be None on all ranks but the first."""
    groups = saved["param_groups"] if saved else []
    unused = _from_rank_0([name for group in groups for name in group["params"] if name not in saved["state"]])
    if _from_rank_0(bool(saved) and _has_whole_subclasses(saved["state"])):
        optimizer = _unwrapped(optimizer)
        stock_set(model, optimizer, _emptied(_own_shards(model, optimizer, saved), unused))
        return
    stock_set(model, optimizer, saved and _emptied(saved, unused), **options)
    if unused:  # torch has left them the state of the step with which it filled the optimizer
        loaded = imported(_STATE_DICTS, "get_optimizer_state_dict")(model, optimizer)
        stock_set(model, optimizer, _emptied(loaded, unused))


def _has_whole_subclasses(states: dict[str, Any]) -> bool:
    values = [value for state in states.values() if isinstance(state, dict) for value in state.values()]
    return any(isinstance(v, torch.Tensor) and type(v) is not torch.Tensor and not is_dtensor(v) for v in values)


def _own_shards(model: Any, optimizer: Any, saved: Any) -> dict[str, Any]:
    """This rank's part of rank 0's full state dict. A tensor subclass can be pickled and sliced, but not broadcast."""
    named_groups = imported(_STATE_DICTS, "get_optimizer_state_dict")(model, optimizer)["param_groups"]
    params: dict[str, Any] = {}
    for named, group in zip(named_groups, optimizer.param_groups, strict=True):
        params.update(zip(named["params"], group["params"], strict=True))
    states = {}
    for name in _from_rank_0(saved and [name for name in saved["state"] if name in params]):
        state, param = _from_rank_0(saved and saved["state"][name]), params[name]
        for key, value in state.items():
            if is_dtensor(param) and isinstance(value, torch.Tensor) and value.shape == param.shape:
                state[key] = own_shard(value, like=param)
        states[name] = state
    return {"state": states, "param_groups": _from_rank_0(saved and saved["param_groups"])}


def _from_rank_0(value: Any) -> Any:
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def _emptied(state_dict: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {**state_dict, "state": state_dict["state"] | {name: {} for name in names}}
