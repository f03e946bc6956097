"""Finding, verifying and restoring what `state` saved."""

from __future__ import annotations

import posixpath
import random
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from accelerate.utils import load as load_weights_only

from dist_tiedsave.checkpoint import optimizers, schedulers
from dist_tiedsave.checkpoint.load import Filling, match_model
from dist_tiedsave.checkpoint.opened import Opened, open_checkpoint
from dist_tiedsave.checkpoint.optimizers import GROUPS, STATE, Names
from dist_tiedsave.checkpoint.state import Run
from dist_tiedsave.checkpoint.values import decode
from dist_tiedsave.core.errors import DamagedError, MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.stored import Stored
from dist_tiedsave.engines.model import describe
from dist_tiedsave.engines.optimizer import describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.storage.disk import read_json
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.storage.manifest import MANIFEST
from dist_tiedsave.storage.series import Series
from dist_tiedsave.transfer.team import Team

_STATE_FIELDS = {"engine": str, "ranks": int, "models": list, "optimizers": int, "schedulers": list}


@dataclass(frozen=True)
class Found:
    path: Path
    opened: Opened
    skipped: tuple[Path, ...] = ()

    @property
    def state(self) -> dict[str, Any] | None:
        """None for a folder that stock code wrote."""
        return self.opened.manifest.state if self.opened.manifest else None

    def in_a_set(self, name: str) -> bool:
        return any(name in listing.files for listing in self.opened.listings.values())


def find(team: Team, path: Path | None, series: Series) -> Found:
    """Opens and verifies `path`, or else the newest checkpoint of `series` that is sound. Collective."""
    skipped: list[Path] = []
    for name in [path.name] if path else team.lead(lambda: [found.name for found in series.newest_first()]):
        candidate = path or series.parent / name
        opened = open_checkpoint(team, candidate, lambda folder: _sets_to_resume(folder, series), whole=True)
        if not isinstance(opened, DamagedError):
            return Found(candidate, opened, tuple(skipped))
        if path:
            raise opened
        skipped.append(candidate)
        if team.rank == 0:
            logger.warning("Skipping %s: %s", candidate, opened)
    raise DamagedError(f"There is no complete checkpoint in {series.parent}. Start the run without resuming.")


def _sets_to_resume(folder: Folder, series: Series) -> list[str]:
    state = folder.manifest.state if folder.manifest else None
    if folder.manifest is None or state is None:
        if not (folder.path / series.stock_marker).exists():
            held = "holds weights alone: use load_model" if folder.has_set("model") else "was never finished"
            raise DamagedError(f"{folder.path} has no {series.stock_marker} to resume from. It {held}.")
        if (folder.path / "optimizer" / GROUPS).exists():
            raise DamagedError(f"{folder.path / MANIFEST} is missing or was replaced. Restore it, or use load_model.")
        return []
    if any(type(state.get(name)) is not kind for name, kind in _STATE_FIELDS.items()):
        raise DamagedError(f"{folder.path / MANIFEST} has a malformed state. Restore it, or use load_model.")
    return list(folder.manifest.sets)


def check_native(found: Found, run: Run, ranks: int) -> None:
    state = found.state
    assert state
    if state["engine"] != run.engine or (run.engine.startswith("DeepSpeed") and state["ranks"] != ranks):
        raise MismatchError(
            f"{found.path} holds the engine's own files, because {state['native']}. They are from {state['engine']} on "
            f"{state['ranks']} ranks, and this is {run.engine} on {ranks}. Resume as it was saved, or take the weights "
            "alone with load_model."
        )


def restore(
    team: Team, found: Found, run: Run, files: Path, *, skip: Collection[int] = (), strict: bool = True
) -> None:
    """Checks everything against the run, then fills it. `files` has the small files. Collective."""
    state, opened = found.state, found.opened
    assert state
    if state["native"]:
        run = replace(run, optimizers=None, schedules=None)
    folders, live_optimizers, schedules = state["models"], run.real_optimizers(), run.schedules or ()
    for what, live, saved in (
        ("models", run.models, len(folders)),
        ("optimizers", None if run.optimizers is None else live_optimizers, state["optimizers"]),
        ("schedulers", run.schedules, len(state["schedulers"])),
    ):
        if live is not None and len(live) > saved:
            raise MismatchError(f"{found.path} has {saved} {what}, and this run has {len(live)}. Prepare the same.")
        if live is not None and len(live) < saved and team.rank == 0:
            logger.warning("%s has %d %s, and only %d are prepared to take them.", found.path, saved, what, len(live))

    models = [describe(model, to_fill=True) for model in run.models]
    parts = []
    masters: dict[Hashable, Stored] = {}
    for index, live_optimizer in enumerate(live_optimizers):
        try:
            optimizer = describe_optimizer(live_optimizer, models)
        except NotPortableError as error:
            raise MismatchError(f"{found.path} has portable state, which cannot be loaded because {error}.") from error
        folder = numbered("optimizer", index)
        names, listing = Names(models, optimizer), opened.listings[posixpath.join(folder, STATE)]
        masters |= optimizers.saved_masters(listing, names)
        parts.append((optimizer, names, read_json(files / folder / GROUPS), listing))

    filling = Filling()
    for index, (model, folder) in enumerate(zip(models, folders, strict=False)):
        if index in skip:
            continue
        if folder is None:
            raise MismatchError(f"{found.path} was saved without model {index}. Register the hook that loads it.")
        layout = layout_for(model.skeleton())
        match_model(team, opened, filling, model, layout, folder=folder, strict=strict, saved_masters=masters)
    for part in parts:
        optimizers.match_optimizer(filling, *part, warn=team.rank == 0)
    schedule_states = [load_weights_only(files / schedule.file, map_location="cpu") for schedule in schedules]

    filling.run(team, opened)
    for schedule, values, saved_schedule in zip(schedules, schedule_states, state["schedulers"], strict=False):
        schedulers.restore(schedule, values, saved_schedule, run.batch_size, say=team.rank == 0)
    if run.scaler is not None and parts and (scale := decode(parts[0][2]["counters"]).get("cur_scale")):
        run.scaler.load_state_dict({**run.scaler.state_dict(), "scale": float(scale)})


def seed_new_rank(rank_0_file: Path, rank: int) -> None:
    """Gives a rank with no saved RNG state one that is its own, and the same at every resume."""
    seed = crc32(f"rank {rank}".encode(), crc32(rank_0_file.read_bytes()))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
