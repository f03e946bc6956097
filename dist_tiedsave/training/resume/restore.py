"""Matches a checkpoint's tensors and records against a run, and fills the run with them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import MismatchError, TiedSaveError, abbreviate, as_ours
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.engines.optimizer import DescribedOptimizer, describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.format.optimizer_record import GROUPS, OptimizerRecord
from dist_tiedsave.format.run_state import StateKind, optimizer_stem
from dist_tiedsave.hosts import saved_through
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.pipeline import joining
from dist_tiedsave.pipeline.load.load_plan import LoadPlan, match_model
from dist_tiedsave.pipeline.load.warm_start import initialize_missing
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.training.resume import optimizers
from dist_tiedsave.training.resume.by_position import with_names
from dist_tiedsave.training.resume.checks.frame import check_frame
from dist_tiedsave.training.resume.checks.optimizer import check_optimizer_record
from dist_tiedsave.training.resume.checks.scheduler import check_scheduler_state
from dist_tiedsave.training.resume.decisions import Count, Loader, compare_counts
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run, Unpickle
from dist_tiedsave.training.state import schedulers, stateful
from dist_tiedsave.training.state.optimizers import ParameterNames
from dist_tiedsave.training.state.own_files import read_own_files
from dist_tiedsave.training.state.pickles import read_with
from dist_tiedsave.training.state.schedulers import SavedGroups
from dist_tiedsave.training.state.tagged_json import decode
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class Parts:
    """What the caller wants loaded. The defaults take everything."""

    optimizers: bool = True
    schedulers: bool = True
    # Whether the optimizers get their master weights, even if the rest of their state is left out.
    masters: bool = True
    # Whether the checkpoint and a model must have the same tensors.
    strict: bool = True
    # The numbers of the models that other code has loaded.
    skipped_models: Collection[int] = ()


# Each stateful object, with what gives its state dict.
MatchedObjects = list[tuple[Any, Callable[[], Any]]]


@dataclass(frozen=True)
class _SavedOptimizer:
    """A live optimizer, beside what the checkpoint has for it."""

    number: int
    optimizer: DescribedOptimizer
    names: ParameterNames
    record: OptimizerRecord
    listing: Listing
    # Where the record is from, for a message.
    source: Path


def restore(team: Team, found: Resumable, run: Run, files: Path, unpickle: Unpickle, parts: Parts) -> MatchedObjects:
    """Loads the weights, the optimizers and the schedulers, as far as the stock code does not. Collective.

    Everything is matched against the run first, and only then is anything filled. `files` has the small files. Of what
    is fresh, `AsBuilt` puts back whatever cannot be left out here.
    """
    state = found.state
    assert state
    masters_of = run.real_optimizers() if parts.masters else []
    is_ours = found.loaders.optimizers is Loader.OURS
    run = replace(
        run,
        optimizers=run.optimizers if is_ours and parts.optimizers else None,
        schedules=run.schedules if is_ours and parts.schedulers else None,
    )
    _check_counts(team, found, run)
    models = []
    if state.has_our_weights and found.loaders.weights is Loader.OURS:
        models = [joining.to_fill(team, describe(model, to_fill=True)) for model in run.models]
    own_loads, saved_optimizers = [], []
    if state.kind is StateKind.PER_RANK:
        with_weights = not (state.has_our_weights or run.front_end.has_stock_save)
        with team.foreign_reads():
            own_loads = read_own_files(team, run, files, unpickle, with_weights=with_weights)
    else:
        saved_optimizers = _saved_optimizers(found, run, models, files)
    with_masters = saved_optimizers or _saved_for_masters(found, replace(run, optimizers=masters_of), models, files)

    load_plan = LoadPlan()
    skip = {*parts.skipped_models, *run.fresh_models}
    _match_models(
        team, found, load_plan, models, with_masters, skip=skip, strict=parts.strict, may_resize=not run.strict
    )
    saved_groups = _match_optimizers(team, run, load_plan, saved_optimizers)
    schedules = _match_schedulers(found, run, files, unpickle, saved_groups)
    objects = _match_objects(team, found, run, load_plan, files)

    initialize_missing(team, load_plan)
    load_plan.run(team, found.opened)
    for owner, load in own_loads:
        with team.foreign_reads(), loading_more(type(owner).__name__, "some or all of the weights"):
            load()
    for matched in schedules:
        with loading_more(type(matched.schedule.scheduler).__name__, "the weights and the optimizer state"):
            schedulers.restore(matched, say=team.rank == 0)
    scale = decode(saved_optimizers[0].record.counters).get("cur_scale") if saved_optimizers else None
    if run.scaler is not None and scale:
        run.scaler.load_state_dict({**run.scaler.state_dict(), "scale": float(scale)})
    return objects


@contextmanager
def loading_more(what: str, loaded: str) -> Iterator[None]:
    """Around the user's or the framework's own loading code, which can fail when it is too late to change nothing."""
    try:
        with users_code():
            yield
    except _PartlyLoadedError:
        raise
    except Exception as error:
        raise _PartlyLoadedError(
            f"Loading {what} failed: {as_ours(error)}. By then {loaded} had been loaded, so the run is in a mixed "
            "state. Fix the cause and load again, or build the run anew."
        ) from error


class _PartlyLoadedError(TiedSaveError):
    pass


def _check_counts(team: Team, found: Resumable, run: Run) -> None:
    state = found.state
    assert state

    def check(what: str, saved: int, live: int, fresh: set[int], *, may_lack_state: bool = False) -> None:
        count = compare_counts(saved, live, fresh, may_lack_state=may_lack_state or not run.strict)
        if count is Count.REFUSED:
            raise MismatchError(f"{found.path} has {saved} {what}, and this run has {live}. Prepare the same.")
        if count is Count.TOLERATED and team.rank == 0:
            logger.warning("%s has %d %s, and %d are prepared to take them.", found.path, saved, what, live)

    check("models", len(state.models), len(run.models), run.fresh_models)
    if run.optimizers is not None:
        check("optimizers", state.optimizers, len(run.real_optimizers()), run.fresh_optimizers)
    if run.schedules is not None:
        # Trainer always has a scheduler, and a script of another front end may have had none.
        is_others = saved_through(state) is not run.front_end
        check("schedulers", len(state.schedulers), len(run.schedules), run.fresh_schedulers, may_lack_state=is_others)


def _saved_optimizers(found: Resumable, run: Run, models: list[DescribedModel], files: Path) -> list[_SavedOptimizer]:
    assert found.state
    saved = []
    for index, live in enumerate(run.real_optimizers()[: found.state.optimizers]):
        try:
            optimizer = describe_optimizer(live, models)
        except NotPortableError as error:
            if index in run.fresh_optimizers:
                continue
            raise MismatchError(f"{found.path} has portable state, which cannot be loaded because {error}.") from error
        names = ParameterNames(models, optimizer)
        record, listing = found.optimizer_record(index, files), found.opened.listings[optimizer_stem(index)]
        source = found.path if found.translated else found.path / numbered("optimizer", index) / GROUPS
        if not found.translated and index not in run.fresh_optimizers:
            check_optimizer_record(record, listing, optimizer.basic, source)
        try:
            record, listing = with_names(record, listing, optimizer, names)
        except MismatchError:
            if index not in run.fresh_optimizers:
                raise
        saved.append(_SavedOptimizer(index, optimizer, names, record, listing, source))
    return saved


def _saved_for_masters(found: Resumable, run: Run, models: list[DescribedModel], files: Path) -> list[_SavedOptimizer]:
    """People leave the state out because their optimizer is another one, so one that does not fit is no error."""
    state = found.state
    assert state
    if found.has_portable_optimizer and state.optimizers == len(run.real_optimizers()):
        with suppress(MismatchError):
            return _saved_optimizers(found, run, models, files)
    return []


def _match_models(
    team: Team,
    found: Resumable,
    load_plan: LoadPlan,
    models: list[DescribedModel],
    saved_optimizers: list[_SavedOptimizer],
    *,
    skip: Collection[int],
    strict: bool,
    may_resize: bool,
) -> None:
    assert found.state
    masters: dict[Hashable, Stored] = {}
    for saved in saved_optimizers:
        masters |= optimizers.saved_masters(saved.listing, saved.names)
    for index, (model, folder) in enumerate(zip(models, found.state.models, strict=False)):
        if index in skip:
            continue
        if folder is None:
            raise MismatchError(f"{found.path} was saved without model {index}. Register the hook that loads it.")
        layout = layout_for(model.skeleton())
        match_model(
            team, found.opened, load_plan, model, layout,
            folder=folder, strict=strict and not may_resize, may_resize=may_resize, saved_masters=masters,
        )  # fmt: skip


def _match_optimizers(
    team: Team, run: Run, load_plan: LoadPlan, saved_optimizers: list[_SavedOptimizer]
) -> dict[int, SavedGroups]:
    """Returns which saved group each live one was, by the id of each optimizer's list of groups."""
    saved_groups = {}
    for saved in saved_optimizers:
        live_groups = saved.optimizer.basic.param_groups
        if saved.number in run.fresh_optimizers:
            saved_groups[id(live_groups)] = SavedGroups(len(saved.record.groups), [None] * len(live_groups))
        else:
            saved_groups[id(live_groups)] = optimizers.match_optimizer(
                load_plan, saved.optimizer, saved.names, saved.record, saved.listing,
                source=saved.source, warn=team.rank == 0, strict=run.strict, takes_options="lr" not in run.fresh,
            )  # fmt: skip
    return saved_groups


def _match_schedulers(
    found: Resumable, run: Run, files: Path, unpickle: Unpickle, saved_groups: dict[int, SavedGroups]
) -> list[schedulers.MatchedSchedule]:
    assert found.state
    matched = []
    for index, (schedule, saved) in enumerate(zip(run.schedules or (), found.state.schedulers, strict=False)):
        if index in run.fresh_schedulers:
            continue
        source = found.path
        if found.translated:
            values = copy.deepcopy(found.translated.schedulers[index])
        else:
            name = saved_through(found.state).scheduler_file(index)
            source = found.path / name
            values = read_with(unpickle, files / name)
            check_scheduler_state(values, saved, schedule.scheduler, source)
        is_rebuilt = "lr" in run.fresh or bool(run.fresh_optimizers)
        matched.append(
            schedulers.match(
                schedule,
                values,
                saved,
                saved_groups,
                batch_size=run.batch_size,
                strict=run.strict,
                source=source,
                is_rebuilt=is_rebuilt,
            )
        )
    return matched


def _match_objects(team: Team, found: Resumable, run: Run, load_plan: LoadPlan, files: Path) -> MatchedObjects:
    state, manifest = found.state, found.opened.manifest
    assert state
    saved = state.objects or []
    wanted = [name for name in run.objects if name not in run.fresh]
    absent = [name for name in wanted if name not in saved]
    if absent and run.strict and saved_through(state) is run.front_end:
        raise MismatchError(
            f"{found.path} has no state for {abbreviate(absent)}. Nothing was loaded. "
            "Name it in fresh=, or resume without it and add it afterwards."
        )
    if absent and team.rank == 0:
        logger.warning("%s has no state for %s, which is left as the script built it.", found.path, abbreviate(absent))
    if team.rank == 0 and run.front_end.names_objects and (unused := [n for n in saved if n not in run.objects]):
        logger.warning("%s has state for %s, which state= lacks. It is not loaded.", found.path, abbreviate(unused))

    by_shape = stateful.dtensors_by_shape(run.models) if saved else {}
    load = functools.partial(torch.load, map_location="cpu", weights_only=not run.front_end.unpickles_objects_in_full)
    matched = []
    for name in (name for name in wanted if name in saved):
        assert manifest
        own_frames = {rank for rank in range(1, state.ranks) if stateful.frame_file(name, rank) in manifest.files}
        if own_frames and state.ranks != team.size and team.rank == 0:
            logger.warning(
                "The state of %s differed between the %d ranks that saved it. Each of those gets its own back, and "
                "any further rank gets rank 0's.",
                type(run.objects[name]).__name__,
                state.ranks,
            )
        file = stateful.frame_file(name, team.rank if team.rank in own_frames else 0)
        frame, listing = read_with(load, files / file), found.opened.listings[stateful.stem_of(name)]
        check_frame(frame, run.objects[name], listing, found.path / file, is_rank_0s=team.rank not in own_frames)
        # Stock Accelerate and DeepSpeed hand an object its tensors on the CPU.
        state_dict = stateful.match(
            load_plan, run.objects[name], frame, listing, by_shape, on_cpu=run.front_end.has_stock_save
        )
        matched.append((run.objects[name], state_dict))
    return matched
