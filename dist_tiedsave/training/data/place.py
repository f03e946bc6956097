"""Where one loader stands."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

import msgspec
import torch

from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data.shuffle import Shuffle
from dist_tiedsave.training.state.rng import CpuStates
from dist_tiedsave.transfer.job_store import world


class OwnRecord(TypedDict):
    """The fields of a DataRecord in which ranks can differ."""

    epoch: int
    offset: int
    samples: int
    is_at_end: bool
    length: int | None


class Digests(NamedTuple):
    """Of one batch. Each is None where it could not be made."""

    last_sample: int | None
    batch: int | None


class RankState(TypedDict, total=False):
    """What each rank keeps of a loader. docs/format.md describes each key."""

    record: OwnRecord
    batches_per_step: int
    is_replaced: bool
    # How many batches the script's own prefetcher reads ahead.
    lead: int
    # The offset at which the script ends an epoch by itself.
    cut_at: int

    # What makes the place inexact: a thread had fetched batches, or gradients waited for the next step.
    has_unknown_lead: bool
    has_lost_gradients: bool

    # How the epoch began.
    has_begun: bool
    shuffle: Shuffle
    stream: Shuffle
    sampler_generator_at_start: torch.Tensor
    before_first_fetch: CpuStates

    # The witness: what lies just before the place.
    opening: dict[int, int]
    digests: tuple[int | None, int | None]
    earlier_digests: dict[int, tuple[int | None, int | None]]

    # What had been drawn or fetched beyond the place.
    drawn: int
    before_fetches: list[CpuStates]
    # Earlier releases kept only the first of those.
    before_fetch: CpuStates

    # A state from which the loader or its dataset can go on, and how many of this rank's items lie before that.
    own_state: Any
    pickled_own_state: bytes
    dataset_state: Any
    worker_states: list[Any]
    state_at: int

    # Of the moment of the save.
    loader_generator: torch.Tensor
    sampler_generator: torch.Tensor
    sampler_epoch: int
    passes: int


@dataclass(frozen=True)
class Place:
    record: DataRecord
    state: RankState = field(default_factory=RankState)
    # Whether a loader that cannot take this place exactly is refused.
    strict: bool = True
    # It was worked out from a count of steps, and so may lie beyond the end of a stream that has no length.
    is_derived: bool = False
    is_from_other_ranks: bool = False

    @property
    def is_inside_epoch(self) -> bool:
        """A pass that has handed out a batch has drawn its order, even if nothing has been trained on."""
        return self.record.offset > 0 or self.state.get("has_begun", False)

    def with_record(self, **fields: Any) -> Place:
        return replace(self, record=msgspec.structs.replace(self.record, **fields))

    def with_state(self, **entries: Any) -> Place:
        state: Any = {**self.state, **entries}
        return replace(self, state=state)

    def without(self, *keys: str) -> Place:
        state: Any = {key: value for key, value in self.state.items() if key not in keys}
        return replace(self, state=state)

    def next_epoch(self) -> Place:
        record = msgspec.structs.replace(self.record, epoch=self.record.epoch + 1, offset=0, is_at_end=False)
        return Place(record, self.shape_of_loop())

    def shape_of_loop(self) -> RankState:
        """What holds for each epoch."""
        shape = RankState(batches_per_step=self.state.get("batches_per_step", 0), lead=self.state.get("lead", 0))
        if "cut_at" in self.state:
            shape["cut_at"] = self.state["cut_at"]
        return shape

    def refuse(self, cause: str, cost: str, *, is_of_this_rank: bool = False) -> None:
        """Raises, unless the script has accepted the nearest place. `cost` says how that differs from the exact one.

        Rank 0 speaks for all, unless the cause `is_of_this_rank`.
        """
        where = f"The data loader {self.record.name!r} cannot go on from its place in epoch {self.record.epoch}"
        if self.strict:
            raise MismatchError(
                f'{where}: {cause}. Resume as it was saved, or give fresh=["data"] to begin the data anew. '
                f"With strict=False, {cost}."
            )
        if is_of_this_rank or world()[0] == 0:
            logger.warning("%s: %s. Since strict=False, %s.", where, cause, cost)
