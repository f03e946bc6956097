"""Restores a run from a checkpoint that has been found and verified."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from dist_tiedsave.checkpoint.load import Filling, match_model
from dist_tiedsave.checkpoint.reentry import users_code
from dist_tiedsave.core.errors import MismatchError, TiedSaveError, as_ours
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.stored import Stored
from dist_tiedsave.engines.model import describe
from dist_tiedsave.engines.optimizer import describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.storage.disk import read_json
from dist_tiedsave.storage.run_state import RunState, optimizer_stem
from dist_tiedsave.training import optimizers, schedulers
from dist_tiedsave.training.finding import Resumable
from dist_tiedsave.training.optimizers import GROUPS, Names
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.saver import own_optimizer_file
from dist_tiedsave.training.values import decode
from dist_tiedsave.transfer.team import Team

# Reads one of the host's pickles.
Unpickle = Callable[[Path], Any]


def check_native(found: Resumable, run: Run, ranks: int) -> None:
    """Refuses an engine's own files where they do not fit."""
    state = found.state
    assert state
    if state.native is None or (found.weights_only and not found.stock_loads_weights):
        return
    needs_same_ranks = state.per_rank or run.engine.startswith("DeepSpeed")
    if state.engine != run.engine or (needs_same_ranks and state.ranks != ranks):
        raise MismatchError(
            f"{found.path} holds the engine's own files, because {state.native}. They are from {state.engine} on "
            f"{state.ranks} ranks, and this is {run.engine} on {ranks}. Resume as it was saved, or take the weights "
            "alone with load_model."
        )


def warn_if_weights_only(team: Team, found: Resumable) -> None:
    if team.rank == 0 and found.weights_only:
        cause = "has had its optimizer state deleted" if found.optimizer_deleted else "was saved with save_only_model"
        logger.warning("%s %s: the optimizer and scheduler start anew.", found.path, cause)


def restore(
    team: Team,
    found: Resumable,
    run: Run,
    files: Path,
    unpickle: Unpickle,
    *,
    skip: Collection[int] = (),
    strict: bool = True,
) -> None:
    """Checks everything against the run, and only then fills it. `files` has the small files. Collective.

    The models whose numbers are in `skip` are left as they are.
    """
    state, opened = found.state, found.opened
    assert state
    if found.weights_only or state.stock_loads_optimizers:
        run = replace(run, optimizers=None, schedules=None)
    _check_counts(team, found, state, run)

    models = [describe(model, to_fill=True) for model in run.models] if state.stock_weights is None else []
    own_states, portable = [], []
    masters: dict[Hashable, Stored] = {}
    for index, live in enumerate(run.real_optimizers()):
        if state.per_rank:
            with team.foreign_reads():
                own_states.append((live, unpickle(files / own_optimizer_file(index, team.rank))))
            continue
        try:
            optimizer = describe_optimizer(live, models)
        except NotPortableError as error:
            raise MismatchError(f"{found.path} has portable state, which cannot be loaded because {error}.") from error
        names, listing = Names(models, optimizer), opened.listings[optimizer_stem(index)]
        masters |= optimizers.saved_masters(listing, names)
        portable.append((optimizer, names, read_json(files / numbered("optimizer", index) / GROUPS), listing))

    filling = Filling()
    for index, (model, folder) in enumerate(zip(models, state.models, strict=False)):
        if index in skip:
            continue
        if folder is None:
            raise MismatchError(f"{found.path} was saved without model {index}. Register the hook that loads it.")
        layout = layout_for(model.skeleton())
        match_model(team, opened, filling, model, layout, folder=folder, strict=strict, saved_masters=masters)
    # For each optimizer's list of groups, which saved group each one was.
    saved_groups = {
        id(optimizer.basic.param_groups): optimizers.match_optimizer(
            filling, optimizer, names, record, listing, warn=team.rank == 0
        )
        for optimizer, names, record, listing in portable
    }
    schedules = [
        schedulers.match(schedule, unpickle(files / schedule.file), saved, saved_groups)
        for schedule, saved in zip(run.schedules or (), state.schedulers, strict=False)
    ]

    filling.run(team, opened)
    for live, values in own_states:
        with loading_more(type(live).__name__, "the weights"):
            live.load_state_dict(values)
    for matched in schedules:
        with loading_more(type(matched.schedule.scheduler).__name__, "the weights and the optimizer state"):
            schedulers.restore(matched, run.batch_size, say=team.rank == 0)
    if run.scaler is not None and portable and (scale := decode(portable[0][2]["counters"]).get("cur_scale")):
        run.scaler.load_state_dict({**run.scaler.state_dict(), "scale": float(scale)})


@contextmanager
def loading_more(what: str, loaded: str) -> Iterator[None]:
    """Around the user's or the host's own loading code, which can fail when it is too late to change nothing."""
    try:
        with users_code():
            yield
    except Exception as error:
        if isinstance(error, _PartlyLoadedError):
            raise
        raise _PartlyLoadedError(
            f"Loading {what} failed: {as_ours(error)}. By then {loaded} had been loaded, so the run is in a mixed "
            "state. Mend the cause and load again, or build the run anew."
        ) from error


class _PartlyLoadedError(TiedSaveError):
    pass


def seed_new_rank(rank_0_file: Path, rank: int) -> None:
    """Gives a rank with no saved RNG state one that is its own, and the same at every resume."""
    if not rank_0_file.exists():
        return  # it was deleted along with the optimizer state
    seed = crc32(f"rank {rank}".encode(), crc32(rank_0_file.read_bytes()))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def _check_counts(team: Team, found: Resumable, state: RunState, run: Run) -> None:
    for what, live, saved in (
        ("models", run.models, len(state.models)),
        ("optimizers", None if run.optimizers is None else run.real_optimizers(), state.optimizers),
        ("schedulers", run.schedules, len(state.schedulers)),
    ):
        if live is not None and len(live) > saved:
            raise MismatchError(f"{found.path} has {saved} {what}, and this run has {len(live)}. Prepare the same.")
        if live is not None and len(live) < saved and team.rank == 0:
            logger.warning("%s has %d %s, and only %d are prepared to take them.", found.path, saved, what, len(live))
