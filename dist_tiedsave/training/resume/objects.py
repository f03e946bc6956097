"""Matches a checkpoint's stateful objects against a run's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import MismatchError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.pipeline.load.load_plan import LoadPlan
from dist_tiedsave.training.resume import decisions
from dist_tiedsave.training.resume.checks.frame import check_frame
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state import local_shards, stateful
from dist_tiedsave.training.state.pickles import read_with
from dist_tiedsave.training.state.plain_values import PlainDict, PlainGenerator
from dist_tiedsave.transfer.team import Team

# Each stateful object, with what gives its state dict.
MatchedObjects = list[tuple[Any, Callable[[], Any]]]


def match_objects(
    team: Team,
    found: Resumable,
    run: Run,
    load_plan: LoadPlan,
    files: Path,
    shardings: Sequence[str],
    *,
    is_exact: bool,
) -> MatchedObjects:
    """Adds their tensors to `load_plan`, or refuses them. `shardings` has the live models' digests. Collective."""
    state = found.state
    assert state
    saved, matcher = state.objects or [], _Matcher(team, found, state, run, load_plan, files, shardings, is_exact)
    wanted = [name for name in run.objects if name not in run.fresh]
    if absent := [name for name in wanted if name not in saved]:
        matcher.refuse_or_warn(absent, f"has no state for {abbreviate(absent)}", "it is left as the script built it")
    if team.rank == 0 and run.front_end.names_objects and (unused := [n for n in saved if n not in run.objects]):
        logger.warning("%s has state for %s, which state= lacks. It is not loaded.", found.path, abbreviate(unused))
    by_shape = stateful.dtensors_by_shape(run.models) if saved else {}
    matched = []
    for name in (name for name in wanted if name in saved):
        if chosen := matcher.choose_frame(name):
            live, listing = run.objects[name], found.opened.listings[stateful.stem_of(name)]
            # Stock Accelerate and DeepSpeed hand an object its tensors on the CPU.
            on_cpu = run.front_end.has_stock_save
            matched.append((live, stateful.match(load_plan, live, chosen.frame, listing, by_shape, on_cpu=on_cpu)))
    return matched


@dataclass(frozen=True)
class _Chosen:
    frame: Any


@dataclass(frozen=True)
class _Matcher:
    team: Team
    found: Resumable
    state: RunState
    run: Run
    load_plan: LoadPlan
    files: Path
    shardings: Sequence[str]
    is_exact: bool

    def refuse_or_warn(self, names: list[str], cause: str, cost: str) -> None:
        """`cause` follows the checkpoint's path. Call it on all ranks."""
        front_end, path = self.run.front_end, self.found.path
        if self.is_exact:
            fresh = f"Name {abbreviate(names)} in fresh=, or give" if front_end.names_objects else "To go on, give"
            raise MismatchError(
                f"{path} {cause}. Nothing was loaded. {fresh} {front_end.not_strict}, with which {cost}."
            )
        if self.team.rank == 0:
            logger.warning("%s %s, so %s.", path, cause, cost)

    def choose_frame(self, name: str) -> _Chosen | None:
        """This rank's frame, or None if the object stays as the script built it. Collective."""
        team, live, manifest = self.team, self.run.objects[name], self.found.opened.manifest
        assert manifest
        title = name if self.run.front_end.names_objects else type(live).__name__
        listing = self.found.opened.listings[stateful.stem_of(name)]
        differing = [rank for rank in range(1, self.state.ranks) if stateful.frame_file(name, rank) in manifest.files]
        source = team.rank if team.rank in differing else 0
        frame = self._read(name, source)
        if is_lost := stateful.is_lost(frame):
            source, frame = 0, self._read(name, 0)
        check_frame(frame, live, listing, self.found.path / stateful.frame_file(name, source), is_rank_0s=source == 0)
        shapes = stateful.saved_shapes(frame, listing)
        shards, resized = self._local_shards(name, frame, shapes, differing)
        misfits = live.misfits(shapes) if isinstance(live, PlainDict) else []
        is_lost, shards, resized, misfits = team.decide((is_lost, shards, resized, misfits), _first_of_each)

        if is_lost:
            cause = f"lacks some ranks' own state of {title}, since their node could not see the folder"
            self.refuse_or_warn([name], cause, "those ranks get rank 0's")
        if shards or resized:
            cause = (
                f"has local shards in the state of {title}, such as {(resized or shards)[0]}, which fit only the "
                f"sharding that they were saved under ({self.state.engine} on {self.state.ranks} ranks)"
            )
            cost = "it is left as the script built it" if resized else "a rank may get the shards of other weights"
            self.refuse_or_warn([name], cause, cost)
        elif misfits:
            cause = f"does not fit the parameters in {title}: {abbreviate(misfits)}"
            self.refuse_or_warn([name], cause, "those stay as the script built them")
        elif differing and self.state.ranks != team.size and team.rank == 0:
            logger.warning(
                "The state of %s differed between the %d ranks that saved it. Each of those gets its own back, and "
                "any further rank %s.",
                title, self.state.ranks, "keeps its own" if isinstance(live, PlainGenerator) else "gets rank 0's",
            )  # fmt: skip
        would_repeat_rank_0 = isinstance(live, PlainGenerator) and differing and team.rank >= self.state.ranks
        return None if resized or would_repeat_rank_0 else _Chosen(frame)

    def _local_shards(
        self, name: str, frame: Any, shapes: dict[str, local_shards.Shape], differing: list[int]
    ) -> tuple[list[str], list[str]]:
        """Under another sharding: the saved tensors that may be shards, and those that now have another shape."""
        state, run, team = self.state, self.run, self.team
        if decisions.is_sharded_alike(state, run.engine, team.size, self.shardings):
            return [], []
        was_sharded, is_sharded = decisions.was_sharded(state), any(self.shardings) or run.engine.may_shard
        # An earlier release did not record whether bare FSDP had sharded the models.
        if not (was_sharded or is_sharded or (differing and state.sharding is None)):
            return [], []
        own = stateful.leaves(frame)
        if team.rank == 0 and (gone := [rank for rank in differing if rank >= team.size]):
            own = stateful.leaves(self._read(name, gone[0]))
        shards = local_shards.possible_shards(own, run.models)
        resized = local_shards.resized(stateful.leaves(run.objects[name].state_dict()), shapes) if shapes else []
        whole = local_shards.whole_weights(resized, shapes, (load.model for load in self.load_plan.models))
        resized = [path for path in resized if path in shards or (is_sharded and path in whole)]
        return shards if was_sharded else [], resized

    def _read(self, name: str, rank: int) -> Any:
        in_full = self.run.front_end.unpickles_objects_in_full
        load = functools.partial(torch.load, map_location="cpu", weights_only=not in_full)
        return read_with(load, self.files / stateful.frame_file(name, rank))


def _first_of_each(ranks: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """For each finding, that of the first rank that has one."""
    return tuple(next(filter(None, findings), findings[0]) for findings in zip(*ranks, strict=True))
