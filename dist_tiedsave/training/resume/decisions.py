"""What a resume decides. These functions read no file, touch no live object and talk to no other rank."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave import hosts
from dist_tiedsave.format.run_state import PLAIN, EngineName, RunState, StateKind
from dist_tiedsave.hosts import FrontEnd, Role
from dist_tiedsave.training.resume.position import Position


class Loader(enum.Enum):
    """Whose code loads one part of a checkpoint."""

    OURS = enum.auto()
    STOCK = enum.auto()
    # The part stays as the script built it.
    NOBODY = enum.auto()


@dataclass(frozen=True)
class Loaders:
    weights: Loader
    # The schedulers go with them.
    optimizers: Loader


def why_weights_only(state: RunState | None, *, optimizer_deleted: bool) -> str | None:
    """Words that follow the checkpoint's path in a sentence. None if it has its optimizer state."""
    if state and state.thinned:
        return "has had its optimizer state taken out by keep_state"
    if optimizer_deleted:
        return "has had its optimizer state deleted"
    if state and state.only_model:
        return "was saved with save_only_model"
    return None


def who_loads(state: RunState | None, *, weights_only: bool) -> Loaders:
    """`state` is None for a stock checkpoint that is left to the stock load.

    the checkpoint holds                                        weights    optimizers
    only stock's files                                          stock      stock
    portable state                                              ours       ours
    files for each rank                                         ours       ours
    the stock save's optimizer files, with no engine            ours       stock
    the stock save's files of an engine, which has weights too  stock      stock
    weights that the stock save wrote                           stock      as above
    no optimizer state                                          ours, if we wrote them
    """
    if state is None:
        return Loaders(Loader.STOCK, Loader.STOCK)
    if weights_only:
        optimizers = Loader.NOBODY
    elif state.kind is StateKind.STOCK:
        optimizers = Loader.STOCK
    else:
        optimizers = Loader.OURS

    if not hosts.saved_through(state).has_stock_save:
        return Loaders(Loader.OURS, optimizers)
    if not state.has_our_weights:
        return Loaders(Loader.STOCK, optimizers)
    if state.kind is StateKind.PORTABLE or state.engine == PLAIN:
        return Loaders(Loader.OURS, optimizers)
    ours_will_do = weights_only and None not in state.models
    return Loaders(Loader.OURS if ours_will_do else Loader.STOCK, optimizers)


def misfit_of_own_files(
    state: RunState, front_end: FrontEnd, engine: EngineName, ranks: int, *, weights_only: bool
) -> str | None:
    """Why a run cannot take a checkpoint that holds an engine's own files, in words that follow "They are".

    the run has another      is refused
    engine                   always
    number of ranks          for DeepSpeed's files, and for files of each rank
    front end                always
    """
    if state.kind is StateKind.PORTABLE or (weights_only and None not in state.models):
        return None
    needs_same_ranks = state.kind is StateKind.PER_RANK or engine.is_deepspeed
    if state.engine != engine or (needs_same_ranks and state.ranks != ranks):
        return f"from {state.engine} on {state.ranks} ranks, and this is {engine} on {ranks}"
    if (saved_through := hosts.saved_through(state)) is not front_end:
        return f"laid out for {saved_through.name}, and this is {front_end.name}"
    return None


@dataclass(frozen=True)
class Forgiven:
    """The absent files that are no damage."""

    files: list[str]
    optimizer_deleted: bool = False
    # Those of the files that the resume would have read, although the optimizer state is there.
    missed: tuple[str, ...] = ()

    @property
    def scheduler_deleted(self) -> bool:
        return any(hosts.has_role(name, Role.SCHEDULER) for name in self.files)


def forgive(absent: list[str], state: RunState | None, *, has_lost_optimizer: bool, by_name: bool) -> Forgiven:
    """A checkpoint opens without these files. Whether a run may do without them is for `outcome_of_loss`.

    absent                                   is forgiven                    and then
    all of the optimizer state               always, with any small file    the optimizer has no state to take
    a file that no resume reads              always                         nothing changes
    a scheduler that stock does without      in a checkpoint given by name  nor has an optimizer that stock would load
    RNG files that stock does without        in a checkpoint given by name  the generators stay as they are

    Where we choose the checkpoint, the last two more likely mean a copy that was cut short.
    """
    if has_lost_optimizer:
        return Forgiven(absent, optimizer_deleted=True)
    unread = [name for name in absent if name in hosts.unread_files()]
    if state is None or not by_name:
        return Forgiven(unread)
    front_end = hosts.saved_through(state)
    missed = tuple(name for name in absent if front_end.role_of(name) in front_end.optional_roles)
    lacks_scheduler = any(front_end.role_of(name) is Role.SCHEDULER for name in missed)
    return Forgiven([*unread, *missed], lacks_scheduler and state.kind is not StateKind.PORTABLE, missed)


class Outcome(enum.Enum):
    """What becomes of a resume that cannot give one part of the run its saved state."""

    # The script has asked for that part as it built it.
    AS_ASKED = enum.auto()
    # It goes on from the nearest state, with a warning of what that costs.
    NEAREST = enum.auto()
    REFUSED = enum.auto()


def outcome_of_loss(*, is_left_out: bool, strict: bool) -> Outcome:
    """A part `is_left_out` if `fresh=` names it, an argument of the load excludes it, or the run has none."""
    if is_left_out:
        return Outcome.AS_ASKED
    return Outcome.REFUSED if strict else Outcome.NEAREST


def was_sharded(state: RunState) -> bool:
    """Whether a rank of the run that saved may have held only a share of the weights or of their masters."""
    return any(state.sharding or ()) or state.engine not in (PLAIN, EngineName.ZERO_0)


def is_sharded_alike(state: RunState, engine: EngineName, ranks: int, sharding: Sequence[str]) -> bool:
    """Whether each rank holds the share that it held. A `sharding` that was not recorded counts as the same."""
    has_zero = engine.is_deepspeed or any(state.engine == name for name in EngineName if name.is_deepspeed)
    if state.ranks != ranks or (has_zero and state.engine != engine):
        return False
    return all(saved == live for saved, live in zip(state.sharding or (), sharding, strict=False))


class Count(enum.Enum):
    """How the number of live models, optimizers or schedulers compares with the checkpoint's."""

    EQUAL = enum.auto()
    # What has no partner is left out, with a notice.
    TOLERATED = enum.auto()
    REFUSED = enum.auto()


def compare_counts(saved: int, live: int, fresh: Collection[int], *, may_lack_state: bool) -> Count:
    """A live one for which nothing was saved is refused, unless its number is in `fresh` or it `may_lack_state`."""
    if live == saved:
        return Count.EQUAL
    without_state = [number for number in range(saved, live) if number not in fresh]
    return Count.REFUSED if without_state and not may_lack_state else Count.TOLERATED


def position_of(
    state: RunState, front_end: FrontEnd, fresh: Collection[str], path: Path, *, step: int, samples: int
) -> Position:
    """`samples` is the engine's own count, or 0.

    the checkpoint's place in the data    epoch                                            samples
    is not recorded                       0                                                the engine's
    is fresh                              0                                                0
    is inside an epoch                    that one                                         as recorded
    is after an epoch's last batch        the next, if the front end `skips_ended_epoch`   as recorded
    """
    data = state.training_data
    if data is None:
        return Position(step, 0, samples, path)
    if "data" in fresh or data.name in fresh:
        return Position(step, path=path)
    epoch = data.epoch + 1 if data.is_at_end and front_end.skips_ended_epoch else data.epoch
    return Position(step, epoch, data.distinct_samples, path)


def spent_fresh(asked: frozenset[str], applied: Collection[frozenset[str]], lacking: Collection[str]) -> frozenset[str]:
    """What a resume takes from the checkpoint although `fresh=` names it, so that a requeued job is not reset again.

    `applied` is what the checkpoint's ancestors in the run's folder began with. None of these has "lr".

    asked              applied            the checkpoint is lacking    spent
    optimizer, data    optimizer, data    nothing                      optimizer, data
    optimizer, data    optimizer, data    optimizer                    data
    optimizer, data    optimizer          nothing                      nothing
    """
    return asked.difference(lacking) if asked in applied else frozenset()


def leaves_to_stock(*, is_its_own: bool, is_unsupported: bool, settles_for_weights: bool) -> bool:
    """Whether a stock checkpoint that we fail to read goes to the stock load, or the resume is refused.

    the stock load is           the checkpoint is                          goes to stock
    of another front end        anything                                   no
    of the one that saved it    in a form that only its engine reads       yes
    of the one that saved it    damaged                                    if that load `settles_for_weights`
    """
    return is_its_own and (is_unsupported or settles_for_weights)
