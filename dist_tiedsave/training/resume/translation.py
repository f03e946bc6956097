"""Says a stock checkpoint's training state in the records and tensor sets of ours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import TensorSet, TensorSpec
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.optimizer_state import SavedOptimizer, parameter_name
from dist_tiedsave.foreign.stock_run import SavedScheduler, StockRun
from dist_tiedsave.format.optimizer_record import (
    UNKNOWN_CLASS,
    GroupRecord,
    OptimizerRecord,
    ParameterRecord,
    is_position,
)
from dist_tiedsave.format.run_state import RunState, SchedulerRecord, optimizer_stem
from dist_tiedsave.training.resume.resumable import Translated
from dist_tiedsave.training.run import model_folders
from dist_tiedsave.training.state.curves import position_in
from dist_tiedsave.training.state.optimizers import MASTER, NOT_SAVED, saved_counters
from dist_tiedsave.training.state.stateful import with_python_numbers
from dist_tiedsave.training.state.tagged_json import encode


def translate(run: StockRun, path: Path) -> tuple[Translated, list[TensorSet]]:
    """The records, and the optimizers' tensors."""
    records, sets = [], []
    for index, (model, optimizer) in enumerate(run.optimizers):
        try:
            records.append(_record(optimizer, model))
        except NotPortableError as error:
            raise UnsupportedError(f"The optimizer state in {path} cannot be moved, because {error}.") from error
        weights = run.models[model].get("model") if model < len(run.models) else None
        sets.append(TensorSet(optimizer_stem(index), tuple(_tensors(optimizer, model, weights))))

    steps = run.step
    if steps is None and records:
        steps = saved_counters(records[0])["global_steps"] or None
    # With no optimizer to take it, a schedule would start the new one at a late rate.
    schedulers = run.schedulers if records else []
    state = RunState(
        engine=run.engine.value,
        ranks=run.ranks,
        native=None,
        models=[*model_folders(len(run.models))],
        optimizers=len(records),
        schedulers=[scheduler_record(scheduler, steps, run.ranks) for scheduler in schedulers],
        only_model=not records if run.front_end.can_save_only_model else None,
        global_step=steps,
        names=run.names if records else None,
        front_end=run.front_end.name,
        objects=None if run.front_end.stock_saves_objects else [],
    )
    return Translated(state, records, [with_python_numbers(scheduler.state) for scheduler in schedulers]), sets


def _name(name: str, model: int) -> str:
    return f"{model}:{name}" if model and not is_position(name) else name


def _record(optimizer: SavedOptimizer, model: int) -> OptimizerRecord:
    groups = [
        GroupRecord(
            {k: encode(v, f"the group option {k!r}") for k, v in group.options.items() if k not in NOT_SAVED},
            [_name(name, model) for name in group.params],
        )
        for group in optimizer.groups
    ]
    params = {_name(name, model): _parameter_record(state) for name, state in optimizer.states.items()}
    return OptimizerRecord(UNKNOWN_CLASS, groups, encode(optimizer.counters, "a counter"), params)


def _parameter_record(state: dict[str, Any]) -> ParameterRecord:
    """The files do not have the parameter's dtype. torch keeps its state in that, so the state tells."""
    tensors = {key: value for key, value in state.items() if isinstance(value, TensorSpec)}
    scalars = {key: encode(value, f"the state {key!r}") for key, value in state.items() if key not in tensors}
    dtype = next((dtype_name(t.dtype) for t in tensors.values() if t.dtype.is_floating_point), "float32")
    return ParameterRecord(dtype, {key: dtype_name(tensor.dtype) for key, tensor in tensors.items()}, scalars)


def _tensors(optimizer: SavedOptimizer, model: int, weights: Checkpoint | None) -> Iterator[TensorSpec]:
    dtypes = {parameter_name(name): t.dtype for name, t in weights.tensors.items()} if weights else {}
    for name, master in optimizer.masters.items():
        if dtypes.get(name) != master.dtype:
            yield replace(master, name=f"{MASTER}/{_name(name, model)}")
    for name, state in optimizer.states.items():
        for key, value in state.items():
            if isinstance(value, TensorSpec):
                yield replace(value, name=f"{key}/{_name(name, model)}", kind="buffer")


def scheduler_record(scheduler: SavedScheduler, steps: int | None, ranks: int) -> SchedulerRecord:
    state = scheduler.state
    position = position_in(state)
    here: list[float | None] = []
    if "lr_lambdas" in state and state.get("_last_lr") and state["base_lrs"][0]:
        here = [float(state["_last_lr"][0] / state["base_lrs"][0])]
    pace = _pace(position, steps, ranks) if scheduler.is_accelerates else 1
    return SchedulerRecord(UNKNOWN_CLASS, position, pace, batch_size=None, here=here, curve=[])


def _pace(position: int, steps: int | None, ranks: int) -> int:
    """How often Accelerate stepped the scheduler for each call: once for each process, unless told otherwise.

    The counts tell that where the scheduler was called at every step. `ranks` is too low if only rank 0 saved.
    """
    if steps and position >= steps and position % steps == 0:
        return position // steps
    return ranks if position % ranks == 0 else 1
