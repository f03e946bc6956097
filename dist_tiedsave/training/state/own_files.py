"""The fallback where no stock save will do: each engine, optimizer or model keeps its own state, rank by rank.

pytorch_model/, pytorch_model_1/    a DeepSpeed engine's own checkpoint
optimizer/rank0.pt                  any other optimizer's state_dict()
model/rank0.pt                      any other model's state_dict(), if we cannot write its weights
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.core.errors import UnsupportedError, abbreviate
from dist_tiedsave.core.names import numbered
from dist_tiedsave.storage import disk
from dist_tiedsave.training.run import Run, Unpickle
from dist_tiedsave.training.save.engine_saves import engines_writing
from dist_tiedsave.training.state.pickles import read_with
from dist_tiedsave.transfer.team import Team


def write_own_files(team: Team, run: Run, root: Path, *, with_weights: bool) -> None:
    """Collective."""
    team.barrier()  # an engine's save has collectives of its own, which no rank should enter unless all will
    with engines_writing(run.models, run.engine):
        for tag, engine in _engines(run):
            engine.save_checkpoint(str(disk.real_path(root)), tag, save_latest=False)
    for name, owner in _others(run, team.rank, with_weights=with_weights):
        disk.make_folder((root / name).parent)
        torch.save(_local(owner).state_dict(), disk.real_path(root / name))
        if run.front_end.has_stock_save:
            continue
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(disk.real_path(root / name)):
            raise UnsupportedError(
                f"The state_dict() of {type(owner).__name__} holds {abbreviate(unsafe)}, which torch.load does not "
                "read with weights_only=True. If you trust them, pass them to torch.serialization.add_safe_globals."
            )


def read_own_files(
    team: Team, run: Run, root: Path, unpickle: Unpickle, *, with_weights: bool
) -> list[tuple[Any, Callable[[], object]]]:
    """Each owner, with what loads its state. Nothing live changes until those are called, on every rank."""
    loads: list[tuple[Any, Callable[[], object]]] = []
    for tag, engine in _engines(run):
        if run.optimizers is not None or with_weights:
            folder = str(disk.real_path(root))
            load = functools.partial(engine.load_checkpoint, folder, tag, load_module_only=run.optimizers is None)
            loads.append((engine, load))
    for name, owner in _others(run, team.rank, with_weights=with_weights):
        loads.append((owner, functools.partial(_load, owner, read_with(unpickle, root / name))))
    return loads


def _engines(run: Run) -> list[tuple[str, Any]]:
    return [
        (numbered("pytorch_model", index), model)
        for index, model in enumerate(run.models)
        if isinstance(model, engine_classes())
    ]


def _others(run: Run, rank: int, *, with_weights: bool) -> Iterator[tuple[str, Any]]:
    """The models and optimizers that no engine saves, each with its file."""
    engines = [engine for _, engine in _engines(run)]
    if with_weights:
        for index, model in enumerate(run.models):
            if not any(model is engine for engine in engines):
                yield f"{numbered('model', index)}/rank{rank}.pt", model
    for index, optimizer in enumerate(run.real_optimizers()):
        if not any(optimizer is engine.optimizer for engine in engines):
            yield f"{numbered('optimizer', index)}/rank{rank}.pt", optimizer


def _local(owner: Any) -> Any:
    """ZeroRedundancyOptimizer's own state_dict() needs all ranks' state gathered first. Its inner one does not."""
    return owner.optim if type(owner).__name__ == "ZeroRedundancyOptimizer" else owner


def _load(owner: Any, state: Any) -> None:
    local = _local(owner)
    local.load_state_dict(state)
    if local is not owner:
        # At its next step the outer optimizer would put its own options, such as the rate, over the loaded ones.
        for outer, inner in zip(owner.param_groups, local.param_groups, strict=True):
            outer.update({key: value for key, value in inner.items() if key != "params"})
