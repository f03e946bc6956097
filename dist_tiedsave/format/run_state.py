"""The `state` of a manifest: what a resume needs to know of the run that saved the checkpoint."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from dist_tiedsave.core.names import numbered
from dist_tiedsave.format.data_record import MOST_OF_A_KIND, Count, DataRecord, PacingRecord, Positive, Ranks
from dist_tiedsave.format.lineage import Lineage

TRAINER_STATE = "trainer_state.json"
# The `engine` of a run that has no engine with files of its own: one process, DDP, or bare DTensors.
PLAIN = "plain"

FrontEnd = Literal["accelerate", "trainer", "checkpointer", "deepspeed"]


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
    # Such as "DeepSpeed ZeRO-2" or "FSDP2", or PLAIN.
    engine: str
    ranks: Ranks
    # Why the optimizer state is in the engine's or the optimizer's own files. None if it is portable.
    native: str | None
    # The folder of each model's weights. None where they are not ours.
    models: list[str | None]
    optimizers: Annotated[int, msgspec.Meta(ge=0, le=MOST_OF_A_KIND)]
    schedulers: list[SchedulerRecord]
    # Why the weights are those of the stock save. None if they are ours.
    stock_weights: str | None = None
    # On the lower rungs, each rank wrote files of its own, because no stock save would keep them all.
    per_rank: bool = False
    # Accelerator.step, its count of batches for gradient accumulation.
    step: Count = 0
    # Set where some ranks add their RNG files after the commit. It ties those files to this save.
    stamp: Count | None = None
    # Trainer's save_only_model. None if Trainer did not save this.
    only_model: bool | None = None
    # The optimizer steps done, where they are known.
    global_step: Count | None = None
    # None in a checkpoint of release 0.1.0. Use `saved_through`.
    front_end: FrontEnd | None = None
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

    @property
    def training_data(self) -> DataRecord | None:
        """The loader that stands for the run: the first that was trained on, or else the first."""
        return min(self.data, key=lambda record: not record.is_trained_on, default=None)

    @property
    def saved_through(self) -> FrontEnd:
        return self.front_end or ("accelerate" if self.only_model is None else "trainer")

    def scheduler_file(self, index: int) -> str:
        return "scheduler.pt" if self.saved_through == "trainer" else f"{numbered('scheduler', index)}.bin"

    @property
    def stock_loads_optimizers(self) -> bool:
        return self.native is not None and not self.per_rank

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
    if state.native is None:
        stems = [stem for stem in sets if re.fullmatch(r"optimizer(_\d+)?/state", stem)]
        if len(stems) != state.optimizers or set(stems) != set(map(optimizer_stem, range(len(stems)))):
            raise ValueError(f"it counts {state.optimizers} optimizers, and the files hold {len(stems)}")
