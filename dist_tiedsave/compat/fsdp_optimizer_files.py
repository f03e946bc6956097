"""Accelerate's loader of FSDP's sharded optimizer files, which can drop the optimizer's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from dist_tiedsave.compat.base import at_least, imported, need
from dist_tiedsave.core.patches import patched

_DCP = "torch.distributed.checkpoint"


def whole_optimizer_loads(caller: ModuleType) -> AbstractContextManager[None]:
    """Around a stock load by the code of `caller`, a module that has imported Accelerate's `load_fsdp_optimizer`.

    From sharded files it reads only the entries that the live optimizer has already. A new optimizer has none, so the
    run would go on in silence without its moments. accelerate 1.15 has mended that for FSDP2, and not for FSDP1.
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
    is_dcp = plugin.state_dict_type.name == "SHARDED_STATE_DICT" and kwargs.get("use_dcp", True)
    if not is_dcp or (plugin.fsdp_version == 2 and at_least("accelerate", "1.15")):
        stock(plugin, accelerator, optimizer, model, folder, index, **kwargs)
        return
    accelerator.wait_for_everyone()
    # torch fills a new optimizer by stepping it, and Accelerate's wrapper may skip a step.
    if isinstance(optimizer, imported("accelerate.optimizer", "AcceleratedOptimizer")):
        optimizer = optimizer.optimizer
    if not optimizer.state:
        optimizer.zero_grad()  # torch does not fill one that has gradients waiting
    reader = imported(_DCP, "FileSystemReader")(Path(folder, f"optimizer_{index}"))
    # Each saved entry has a path, such as ("optimizer", "state", "lm_head.weight", "exp_avg").
    saved = {path[:3] for path in reader.read_metadata().planner_data.values()}
    wanted = imported(f"{_DCP}.state_dict", "get_optimizer_state_dict")(model, optimizer)
    # A parameter that never had a gradient has no state in the files.
    unused = [name for name in wanted["state"] if ("optimizer", "state", name) not in saved]
    for name in unused:
        del wanted["state"][name]
    imported(_DCP, "load")({"optimizer": wanted}, storage_reader=reader)
    wanted["state"].update({name: {} for name in unused})
    imported(f"{_DCP}.state_dict", "set_optimizer_state_dict")(model, optimizer, wanted)
