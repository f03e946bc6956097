"""Where one loader stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

import msgspec
import torch

from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.training.data.shuffle import Shuffle
from dist_tiedsave.training.state.rng import CpuStates


class RankState(TypedDict, total=False):
    """What each rank keeps of a loader, beside the record that all share."""

    # Of the epoch that has begun: the sampler as it drew the order, and the loader as it began to read a stream.
    shuffle: Shuffle
    stream: Shuffle
    # The sampler's generator as that stream began.
    sampler_generator_at_start: torch.Tensor
    # The indices at a few of the order's first positions, which show whether it has been drawn again.
    opening: dict[int, int]
    # The generators before a batch that was fetched ahead, since a collate function may draw from them.
    before_fetch: CpuStates
    # The most batches that one optimizer step has had.
    batches_per_step: int
    # Of the moment of the save.
    loader_generator: torch.Tensor
    sampler_generator: torch.Tensor
    sampler_epoch: int
    passes: int
    own_state: Any
    # On disk, in place of an own state that weights_only=True does not read by itself.
    pickled_own_state: bytes


@dataclass(frozen=True)
class Place:
    record: DataRecord
    state: RankState = field(default_factory=RankState)

    def next_epoch(self) -> Place:
        record = self.record
        return Place(msgspec.structs.replace(record, epoch=record.epoch + 1, offset=0, is_at_end=False))
