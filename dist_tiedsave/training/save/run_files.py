"""What a checkpoint holds of a run."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.tensors import TensorSet
from dist_tiedsave.format.data_record import PacingRecord
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.optimizer_record import GROUPS
from dist_tiedsave.format.run_state import RunState, StateKind, optimizer_stem
from dist_tiedsave.pipeline import joining
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage.resume_copy import RESUME_COPY
from dist_tiedsave.training.data.saved_places import records_of
from dist_tiedsave.training.run import Run, model_folders
from dist_tiedsave.training.save.fallback import SaveFormat, model_files
from dist_tiedsave.training.save.live_values import began_non_finite, non_finite_state
from dist_tiedsave.training.state import stateful, stock_pickles
from dist_tiedsave.training.state.local_shards import sharding_digest
from dist_tiedsave.training.state.optimizers import describe_state, optimizer_record
from dist_tiedsave.training.state.schedulers import Schedule
from dist_tiedsave.training.state.stateful import Captured
from dist_tiedsave.transfer.job_store import world


@dataclass(frozen=True)
class FrameworkFiles:
    """What a front end tells, after it has written its framework's own files into the staging folder."""

    # The folder of each model, or None to leave it out. By default the first model is at the root.
    folders: Sequence[str | None] | None = None
    # Values that a hook has put in place of a model's own, by the model's number.
    state_dicts: Mapping[int, Any] = field(default_factory=dict)
    # The target holds an export that the stock save would leave, so the first model goes into RESUME_COPY.
    keeps_export: bool = False
    # These go into the RunState.
    step: int = 0
    stamp: int | None = None
    only_model: bool | None = None
    global_step: int | None = None
    pacing: PacingRecord | None = None


def contents_of(
    staged: StagedSave, save_format: SaveFormat, framework: FrameworkFiles, lineage: Lineage | None = None
) -> Contents:
    """Collective."""
    described, run = save_format.described, save_format.described.run
    folders = model_folders(len(run.models)) if framework.folders is None else framework.folders
    contents = Contents(keeps_export=framework.keeps_export)
    contents.began_non_finite = began_non_finite(run.models)
    if not save_format.is_portable and lineage:
        contents.non_finite = non_finite_state(run, with_weights=not save_format.has_our_weights)
    for index, (files, folder) in enumerate(zip(save_format.weights, folders, strict=False)):
        if index in framework.state_dicts:
            files = model_files(staged.team, described, described.models[index], framework.state_dicts[index])
        if folder == RESUME_COPY:
            contents.sets += files.contents(folder).sets
        elif folder is not None:
            contents.add(files.contents(folder))
    for index, portable in enumerate(save_format.optimizers):
        tensors = describe_state(portable)
        if portable.is_split:
            tensors = joining.to_write(staged.team, tensors)
        contents.sets.append(TensorSet(optimizer_stem(index), tuple(tensors), may_stay_in_stripes=True))
        record = optimizer_record(portable, run.scaler)
        contents.optimizer_records[posixpath.join(numbered("optimizer", index), GROUPS)] = record
    schedules = run.schedules or ()
    if save_format.kind is not StateKind.STOCK:
        for index, schedule in enumerate(schedules):
            contents.files[run.front_end.scheduler_file(index)] = _scheduler_file(schedule, run, index)
    staged.team.agree({"the other stateful objects": str(list(run.objects))})
    for captured in described.objects:
        _add_object(staged, captured, contents)
    contents.state = RunState(
        engine=run.engine.value,
        ranks=world()[1],
        native=save_format.why_not_portable,
        models=list(folders) if save_format.has_our_weights else [None] * len(run.models),
        optimizers=len(run.real_optimizers()),
        schedulers=[schedule.record(run.batch_size) for schedule in schedules],
        stock_weights=save_format.why_stock_weights,
        per_rank=save_format.kind is StateKind.PER_RANK,
        step=framework.step,
        stamp=framework.stamp,
        only_model=framework.only_model,
        global_step=framework.global_step,
        front_end=run.front_end.name,
        objects=list(run.objects),
        names=run.names,
        data=records_of(staged.team, described.places),
        pacing=framework.pacing,
        lineage=lineage,
        sharding=[sharding_digest(model) for model in described.models] if described.objects else None,
    )
    return contents


def _scheduler_file(schedule: Schedule, run: Run, index: int) -> bytes:
    state = stateful.with_python_numbers(schedule.scheduler.state_dict())
    if not run.front_end.has_stock_save:
        return stateful.safely_pickled(state, type(schedule.scheduler).__name__)
    data = stateful.pickled(state)
    stock_pickles.check_scheduler_file(run, run.front_end.scheduler_file(index), data)
    return data


def _add_object(staged: StagedSave, captured: Captured, contents: Contents) -> None:
    """Collective."""
    team = staged.team
    rank_0s = team.lead(lambda: stateful.summarize(captured)) if team.size > 1 else None
    if team.rank == 0 or rank_0s is None:
        contents.sets.append(stateful.tensor_set(captured))
        contents.files[stateful.frame_file(captured.name)] = stateful.frame_of(captured, captured.tensors.keys())
        return
    contents.sets.append(stateful.tensor_set(captured, rank_0s))
    if frame := stateful.own_frame(captured, rank_0s):
        staged.write(stateful.frame_file(captured.name, team.rank), frame)
