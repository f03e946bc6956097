"""Matches a checkpoint's tensors and records against a run, and fills the run with them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import MismatchError, TiedSaveError, as_ours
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
from dist_tiedsave.training.resume.checks.optimizer import check_optimizer_record
from dist_tiedsave.training.resume.checks.scheduler import check_scheduler_state
from dist_tiedsave.training.resume.decisions import Count, Loader, compare_counts
from dist_tiedsave.training.resume.objects import MatchedObjects, match_objects
from dist_tiedsave.training.resume.parts import Parts
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run, Unpickle
from dist_tiedsave.training.state import schedulers
from dist_tiedsave.training.state.local_shards import sharding_digest
from dist_tiedsave.training.state.optimizers import ParameterNames
from dist_tiedsave.training.state.own_files import read_own_files
from dist_tiedsave.training.state.pickles import read_with
from dist_tiedsave.training.state.schedulers import SavedGroups
from dist_tiedsave.training.state.tagged_json import decode
from dist_tiedsave.transfer.team import Team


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
    # A schedule goes on beside a new optimizer only where the script has asked for that optimizer.
    has_schedulers = not found.lacks_schedulers and (
        is_ours or (found.weights_only and parts.leaves_out_optimizers(run))
    )
    is_rebuilt, is_exact = "lr" in run.fresh or bool(run.fresh_optimizers), run.strict and parts.exact
    run = replace(
        run,
        optimizers=run.optimizers if is_ours and parts.optimizers else None,
        schedules=run.schedules if has_schedulers and parts.schedulers else None,
    )
    _check_counts(team, found, run)
    described = []
    if state.has_our_weights and found.loaders.weights is Loader.OURS:
        described = [describe(model, to_fill=True) for model in run.models]
    shardings = [sharding_digest(model) for model in described] if run.objects else []
    models = [joining.to_fill(team, model) for model in described]
    own_loads, saved_optimizers = [], []
    if state.kind is StateKind.PER_RANK:
        with_weights = not (state.has_our_weights or run.front_end.has_stock_save)
        with team.foreign_reads():
            own_loads = read_own_files(team, run, files, unpickle, with_weights=with_weights)
    else:
        saved_optimizers = _saved_optimizers(found, run, models, files)
    with_masters = saved_optimizers or _saved_for_masters(found, replace(run, optimizers=masters_of), models, files)

    load_plan = LoadPlan(not_strict=run.front_end.not_strict, may_drop=parts.may_drop)
    skip = {*parts.skipped_models, *run.fresh_models}
    _match_models(
        team, found, load_plan, models, with_masters, skip=skip, strict=parts.strict, may_resize=not run.strict
    )
    saved_groups = _match_optimizers(team, run, load_plan, saved_optimizers, is_exact=is_exact)
    schedules = _match_schedulers(found, run, files, unpickle, saved_groups, is_rebuilt=is_rebuilt)
    objects = match_objects(team, found, run, load_plan, files, shardings, is_exact=is_exact)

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

    def check(what: str, saved: int, live: int, fresh: set[int], option: str, *, may_lack_state: bool = False) -> None:
        count = compare_counts(saved, live, fresh, may_lack_state=may_lack_state or not run.strict)
        if count is Count.REFUSED:
            raise MismatchError(
                f"{found.path} has {saved} {what}, and this run has {live}. Nothing was loaded. Prepare the same, "
                f"or give {option}."
            )
        if count is Count.TOLERATED and team.rank == 0:
            rest = "The last ones are not loaded" if saved > live else "The last ones stay as the script built them"
            logger.warning("%s has %d %s, and %d are prepared to take them. %s.", found.path, saved, what, live, rest)

    front_end = run.front_end
    check("models", len(state.models), len(run.models), run.fresh_models, front_end.not_strict)
    if run.optimizers is not None:
        live = len(run.real_optimizers())
        check("optimizers", state.optimizers, live, run.fresh_optimizers, front_end.without_optimizer)
    if run.schedules is not None:
        # Trainer always has a scheduler, and a script of another front end may have had none.
        added = run.schedules[len(state.schedulers) :]
        is_harmless = saved_through(state) is not front_end and all(map(_is_constant, added))
        counts = len(state.schedulers), len(run.schedules)
        check("schedulers", *counts, run.fresh_schedulers, front_end.without_scheduler, may_lack_state=is_harmless)


def _is_constant(schedule: schedulers.Schedule) -> bool:
    record = schedule.record(None)
    return {*record.here, *record.curve} == {1.0}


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
    team: Team, run: Run, load_plan: LoadPlan, saved_optimizers: list[_SavedOptimizer], *, is_exact: bool
) -> dict[int, SavedGroups]:
    """Returns which saved group each live one was, by the id of each optimizer's list of groups."""
    saved_groups = {}
    for saved in saved_optimizers:
        live_groups = saved.optimizer.groups
        if saved.number in run.fresh_optimizers:
            saved_groups[id(live_groups)] = SavedGroups(len(saved.record.groups), [None] * len(live_groups))
        else:
            saved_groups[id(live_groups)] = optimizers.match_optimizer(
                load_plan, saved.optimizer, saved.names, saved.record, saved.listing,
                source=saved.source, warn=team.rank == 0, strict=run.strict, takes_options="lr" not in run.fresh,
                unless_inexact=run.front_end.not_strict if is_exact else None,
            )  # fmt: skip
    return saved_groups


def _match_schedulers(
    found: Resumable,
    run: Run,
    files: Path,
    unpickle: Unpickle,
    saved_groups: dict[int, SavedGroups],
    *,
    is_rebuilt: bool,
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
