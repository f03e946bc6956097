"""The parts of a manifest's state that say where a run stands in its data, and in its schedule."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

MOST_STEPS = (1 << 63) - 1
MOST_RANKS = 1 << 20
# Of models, optimizers, schedulers, objects or data loaders in one run.
MOST_OF_A_KIND = 1 << 16

Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_STEPS)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=MOST_STEPS)]
Ranks = Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)]

# How a loader gets back to its place: by skipping indices, by its own state, or by reading and dropping batches.
Method = Literal["index", "own state", "reading"]


class DataRecord(msgspec.Struct, frozen=True):
    """One data loader, as rank 0 has followed it. Each count is that rank's, times `shares`."""

    name: str
    # The epochs that are over, and how much of the present one has been trained on.
    epoch: Count = 0
    offset: Count = 0
    # The samples of all epochs.
    samples: Count = 0
    # The script has had the epoch's last batch, but has not left its loop.
    is_at_end: bool = False
    # An optimizer has stepped between two of its batches, which tells it from a loader for evaluation.
    is_trained_on: bool = False
    # The dataset's, if it has one.
    length: Count | None = None
    # `offset` and `batch_size` count whole batches, because the sampler gives those, and not samples.
    is_of_batches: bool = False
    batch_size: Positive = 1
    # The number of ranks that each had a part of the order to themselves.
    shares: Ranks = 1
    method: Method = "index"
    # Set where nothing proves how the ranks' parts make up one order: how many different parts they have read.
    readers: Ranks | None = None

    @property
    def distinct_samples(self) -> int:
        """Ranks that read alike, as under tensor parallelism, count once."""
        return self.samples * (self.readers or self.shares) // self.shares


class PacingRecord(msgspec.Struct, frozen=True):
    """Lets Trainer go on by samples. Each batch size is the samples of one optimizer step over all ranks."""

    batch_size: Positive
    # The learning-rate schedule is counted in steps of the run's first batch size.
    first_batch_size: Positive
    first_steps_per_epoch: Positive
    # The argument, and the batch size at which it was meant.
    max_steps: int
    max_steps_batch_size: Positive
    # How many steps of the first size are done, as a fraction. None if the batch size has never changed.
    first_steps_done: tuple[Count, Positive] | None = None
