"""Makes one record of an optimizer from what each rank knows of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from dist_tiedsave.core.names import natural
from dist_tiedsave.format.optimizer_record import GroupRecord, ParameterRecord
from dist_tiedsave.pipeline.joining import decide_by_kind
from dist_tiedsave.training.state.optimizers import PortableOptimizer, digests_of_alike, same_options
from dist_tiedsave.transfer.team import Team

States = dict[str, ParameterRecord]


def merge_ranks(team: Team, portable: PortableOptimizer) -> PortableOptimizer | None:
    """None if the ranks differ in a scalar, or in other state that is not element-wise. Collective."""
    groups: list[GroupRecord] | None = portable.groups
    if portable.is_split:
        groups, states = decide_by_kind(
            team,
            (portable.groups, portable.states),
            lambda kinds, _: (_all_groups([own for own, _ in kinds]), _union([own for _, own in kinds])),
        )
    else:
        states = _states_of_one_model(team, portable)
    if groups is None or states is None:
        return None
    return replace(portable, groups=groups, states=dict(sorted(states.items(), key=lambda item: natural(item[0]))))


def _states_of_one_model(team: Team, portable: PortableOptimizer) -> States | None:
    optimizer, names, states = portable.optimizer, portable.names, portable.states
    patchy = {names[t.key] for slot in optimizer.slots if slot.is_patchy for t in slot.members}
    common = {name: state for name, state in states.items() if name not in patchy}
    if not team.same((msgspec.to_builtins(common), digests_of_alike(portable))):
        return None
    if not patchy:
        return common
    rest: States | None = team.decide({name: state for name, state in states.items() if name in patchy}, _union)
    return None if rest is None else common | rest


def _union(by_rank: list[States]) -> States | None:
    """The states of all ranks together, or None if two ranks differ about a parameter."""
    merged: States = {}
    for states in by_rank:
        for name, state in states.items():
            if name in merged and merged[name] != state:
                return None
            merged[name] = state
    return merged


def _all_groups(by_rank: Sequence[list[GroupRecord]]) -> list[GroupRecord] | None:
    """Rank 0's groups, since its scheduler is the one that is saved. None if another's has no place among them."""
    first = by_rank[0]
    number_of: dict[str, int] = {}
    for groups in by_rank:
        for index, group in enumerate(groups):
            alike = [number for number, ours in enumerate(first) if same_options(ours.options, group.options)]
            if group.params and not alike:
                return None
            for name in group.params:
                number_of.setdefault(name, index if index in alike else alike[0])
    return [
        GroupRecord(group.options, sorted((name for name in number_of if number_of[name] == number), key=natural))
        for number, group in enumerate(first)
    ]
