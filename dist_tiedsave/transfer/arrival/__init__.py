"""Answers one question: who takes part in this save?

A script may make some calls on every rank or only under `if is_main_process:`, and no rank can tell which by itself.
The caller describes its call to `who_saves`, and acts on the answer. Each kind of call has a protocol in its own file.

| call             | it is                                             | the answer can be                |
|------------------|---------------------------------------------------|----------------------------------|
| `ReplicatedSave` | a checkpoint of which rank 0 has all the tensors  | ALL_RANKS, THIS_RANK or RANK_0   |
| `ShardedExport`  | an export of a sharded model, gathered or not     | ALL_RANKS, THIS_RANK or RANK_0   |
| `NestedExport`   | an export by user code that may run inside a save | ALL_RANKS or ALL_RANKS_LATER     |
"""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from dist_tiedsave.transfer.arrival import deferred, gathered, replicated
from dist_tiedsave.transfer.arrival.deferred import NestedExport, defer, deferred_exports
from dist_tiedsave.transfer.arrival.gathered import ShardedExport
from dist_tiedsave.transfer.arrival.replicated import Collector, Contributor, ReplicatedSave, Status
from dist_tiedsave.transfer.job_store import world

__all__ = [
    "Collector",
    "Contributor",
    "NestedExport",
    "Participants",
    "ReplicatedSave",
    "ShardedExport",
    "Status",
    "Who",
    "defer",
    "deferred_exports",
    "who_saves",
]


class Who(enum.Enum):
    # All ranks make the save now, as one team.
    ALL_RANKS = enum.auto()
    # This rank makes the save alone.
    THIS_RANK = enum.auto()
    # Rank 0 makes the save without this rank.
    RANK_0 = enum.auto()
    # This rank only calls `defer`. All ranks make the save once the user's code has returned.
    ALL_RANKS_LATER = enum.auto()


@dataclass(frozen=True)
class Participants:
    who: Who
    # A rank that saves holds this from before the save until its end, which tells the waiting ranks where it stands.
    in_progress: AbstractContextManager[object] = field(default_factory=nullcontext)
    # Where rank 0 makes a ReplicatedSave alone, the other ranks can still add files. These are the two ends of that.
    collector: Collector | None = None
    contributor: Contributor | None = None


def who_saves(call: ReplicatedSave | ShardedExport | NestedExport) -> Participants:
    """Not collective, but it may wait for other ranks to show whether they make the same call."""
    if isinstance(call, NestedExport):
        return Participants(Who.ALL_RANKS_LATER if deferred.is_deferred(call) else Who.ALL_RANKS)
    if isinstance(call, ShardedExport):
        return _who_exports(call)
    return _who_saves_replicas(call)


def _who_exports(call: ShardedExport) -> Participants:
    if call.is_gathered:
        return Participants(Who.THIS_RANK, gathered.exporting_alone(call))
    if world()[0] == 0:
        return Participants(Who.ALL_RANKS, gathered.exporting_together(call))
    return Participants(Who.RANK_0 if gathered.rank_0_exports_alone(call) else Who.ALL_RANKS)


def _who_saves_replicas(call: ReplicatedSave) -> Participants:
    if world()[0] == 0:
        collector = Collector(call)
        if collector.form_team():
            return Participants(Who.ALL_RANKS)
        return Participants(Who.THIS_RANK, in_progress=collector, collector=collector)
    contributor = replicated.join(call)
    if contributor.status is Status.IN_TEAM:
        return Participants(Who.ALL_RANKS)
    return Participants(Who.RANK_0, contributor=contributor)
