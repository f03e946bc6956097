"""The `state` of a manifest: what a resume needs to know of the run that saved the checkpoint."""

from __future__ import annotations

import enum
import posixpath
import re
from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from dist_tiedsave.core.names import numbered
from dist_tiedsave.format.data_record import MOST_OF_A_KIND, Count, DataRecord, PacingRecord, Positive, Ranks
from dist_tiedsave.format.lineage import Lineage


class EngineName(str, enum.Enum):
    """The engine that has checkpoint files of its own, as the manifest spells it."""

    # No such engine: one process, DDP, or bare DTensors.
    PLAIN = "plain"
    ZERO_0 = "DeepSpeed ZeRO-0"
    ZERO_1 = "DeepSpeed ZeRO-1"
    ZERO_2 = "DeepSpeed ZeRO-2"
    ZERO_3 = "DeepSpeed ZeRO-3"
    FSDP1 = "FSDP1"
    FSDP2 = "FSDP2"
    # A stock checkpoint does not tell which version of FSDP wrote it.
    FSDP = "FSDP"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def of_zero(cls, stage: int) -> EngineName:
        return cls[f"ZERO_{int(stage)}"]

    @property
    def is_deepspeed(self) -> bool:
        return self in (EngineName.ZERO_0, EngineName.ZERO_1, EngineName.ZERO_2, EngineName.ZERO_3)

    @property
    def is_fsdp(self) -> bool:
        return self in (EngineName.FSDP1, EngineName.FSDP2, EngineName.FSDP)

    @property
    def may_shard(self) -> bool:
        return self not in (EngineName.PLAIN, EngineName.ZERO_0)


PLAIN = EngineName.PLAIN


class StateKind(enum.Enum):
    """The form in which a checkpoint holds the optimizer state."""

    # Our files, by parameter name. They resume on any engine and number of ranks.
    PORTABLE = enum.auto()
    # The files of the framework's stock save, which its stock load reads.
    STOCK = enum.auto()
    # Each engine or optimizer wrote its own files, rank by rank, because no stock save would keep them all.
    PER_RANK = enum.auto()


class SchedulerRecord(msgspec.Struct, frozen=True):
    class_name: str = msgspec.field(name="class")
    # How often it has been stepped, and how often it is stepped for each step of the optimizer.
    position: int
    pace: Positive
    # Samples per optimizer step over all ranks, if the data loaders told.
    batch_size: Count | None
    # For a schedule that is code: its factor at `position`, and at a fixed series of steps.
    here: list[float | None]
    curve: list[float | None]


class Names(msgspec.Struct, frozen=True):
    """What a Checkpointer's state calls them, in the order of their numbers."""

    models: list[str]
    optimizers: list[str]
    schedulers: list[str]


class RunState(msgspec.Struct, frozen=True):
    # The value of an EngineName. It stays text, since a later release may know more engines.
    engine: str
    ranks: Ranks
    # Why the optimizer state is in the engine's or the optimizer's own files. None if it is portable. See `kind`.
    native: str | None
    # The folder of each model's weights. None where they are not ours.
    models: list[str | None]
    optimizers: Annotated[int, msgspec.Meta(ge=0, le=MOST_OF_A_KIND)]
    schedulers: list[SchedulerRecord]
    # Why the weights are those of the stock save. None if they are ours.
    stock_weights: str | None = None
    # See `kind`.
    per_rank: bool = False
    # Accelerator.step, its count of batches for gradient accumulation.
    step: Count = 0
    # Set where some ranks add their RNG files after the commit. It ties those files to this save.
    stamp: Count | None = None
    # Trainer's save_only_model. None if Trainer did not save this.
    only_model: bool | None = None
    # The optimizer steps done, where they are known.
    global_step: Count | None = None
    # None in a checkpoint of release 0.1.0. Use `hosts.saved_through`.
    front_end: str | None = None
    # The names of the other stateful objects. None where Accelerate's own pickles hold them.
    objects: list[str] | None = None
    names: Names | None = None
    data: list[DataRecord] = []
    pacing: PacingRecord | None = None
    # `keep_state` has taken out the optimizer state, the schedulers and the random states.
    thinned: bool = False
    lineage: Lineage | None = None
    # The first few trained weights or tensors of optimizer state that hold NaN or infinity.
    non_finite: list[str] = []
    # For each model, a digest of how it was cut among the ranks, which is empty if it was whole. None if unknown.
    sharding: list[str] | None = None

    @property
    def training_data(self) -> DataRecord | None:
        """The loader that stands for the run: the first that was trained on, or else the first."""
        return min(self.data, key=lambda record: not record.is_trained_on, default=None)

    @property
    def kind(self) -> StateKind:
        if self.native is None:
            return StateKind.PORTABLE
        return StateKind.PER_RANK if self.per_rank else StateKind.STOCK

    @property
    def has_our_weights(self) -> bool:
        return self.stock_weights is None

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values


def optimizer_stem(index: int) -> str:
    return posixpath.join(numbered("optimizer", index), "state")


def check_against_sets(state: RunState, sets: Collection[str]) -> None:
    """Raises ValueError unless the manifest has a tensor set for all that `state` counts."""
    if max(map(len, (state.models, state.schedulers, state.objects or (), state.data))) > MOST_OF_A_KIND:
        raise ValueError(f"it has over {MOST_OF_A_KIND:,} models, schedulers, objects or data loaders")
    for folder in state.models:
        if folder and not any(stem.startswith(f"{folder}/") for stem in sets):
            raise ValueError(f"it has a model in {folder!r}, where there are no weights")
    for name in state.objects or ():
        if f"objects/{name}/state" not in sets:
            raise ValueError(f"it has an object {name!r}, for which there are no files")
    if state.kind is StateKind.PORTABLE:
        stems = [stem for stem in sets if re.fullmatch(r"optimizer(_\d+)?/state", stem)]
        if len(stems) != state.optimizers or set(stems) != set(map(optimizer_stem, range(len(stems)))):
            raise ValueError(f"it counts {state.optimizers} optimizers, and the files hold {len(stems)}")
