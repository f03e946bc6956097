"""The `state` of a manifest: what a resume needs to know of the run that saved the checkpoint."""

from __future__ import annotations

import posixpath
import re
from typing import Annotated, Any, Literal

import msgspec

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.names import numbered
from dist_tiedsave.storage.disk import read_json
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.storage.manifest import MANIFEST, Manifest

TRAINER_STATE = "trainer_state.json"
# The `engine` of a run that has no engine with files of its own: one process, DDP, or bare DTensors.
PLAIN = "plain"

FrontEnd = Literal["accelerate", "trainer", "checkpointer", "deepspeed"]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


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
    ranks: Positive
    # Why the optimizer state is in the engine's or the optimizer's own files. None if it is portable.
    native: str | None
    # The folder of each model's weights. None where they are not ours.
    models: list[str | None]
    optimizers: Count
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
    # The optimizer steps done, as the front end counts them. Accelerate does not.
    global_step: Count | None = None
    # None in a checkpoint of release 0.1.0. Use `saved_through`.
    front_end: FrontEnd | None = None
    # The names of the other stateful objects. None where Accelerate's own pickles hold them.
    objects: list[str] | None = None
    names: Names | None = None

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


def read_run_state(folder: Folder) -> RunState | None:
    """As `parse_run_state`, and checks that Trainer's own state belongs to it."""
    state = parse_run_state(folder)
    if state and state.only_model is not None:
        check_trainer_state(folder, state.global_step)
    return state


def parse_run_state(folder: Folder) -> RunState | None:
    """The manifest's state, validated whole, or None for an export or a stock folder."""
    manifest = folder.manifest
    if manifest is None or manifest.state is None:
        return None
    try:
        state = msgspec.convert(manifest.state, RunState)
        _check_against_sets(state, manifest)
    except (msgspec.ValidationError, ValueError) as error:
        raise DamagedError(
            f"{folder.path / MANIFEST} has a malformed state ({error}). Restore it from a copy, "
            "or take the weights alone with load_model."
        ) from error
    return state


def check_trainer_state(folder: Folder, step: int | None) -> None:
    """People edit this file, so it has no checksum. It must only be of the step that the weights are of.

    Where the manifest does not record the step, the name of the folder does.
    """
    path = folder.locate(TRAINER_STATE)
    found = read_json(path).get("global_step")
    if type(found) is not int:
        raise DamagedError(f"{path} has no global_step. Restore it from a copy, or use an earlier checkpoint.")
    if step is None and (name := re.fullmatch(r"checkpoint-(\d+)", folder.path.name)):
        step = int(name[1])
    if step is not None and found != step:
        raise DamagedError(
            f"{path} is of step {found}, and the checkpoint is of step {step}. Restore it from a copy, "
            "or use an earlier checkpoint."
        )


def optimizer_stem(index: int) -> str:
    return posixpath.join(numbered("optimizer", index), "state")


def _check_against_sets(state: RunState, manifest: Manifest) -> None:
    for folder in state.models:
        if folder and not any(stem.startswith(f"{folder}/") for stem in manifest.sets):
            raise ValueError(f"it has a model in {folder!r}, where there are no weights")
    for name in state.objects or ():
        if f"objects/{name}/state" not in manifest.sets:
            raise ValueError(f"it has an object {name!r}, for which there are no files")
    if state.native is None:
        stems = [stem for stem in manifest.sets if re.fullmatch(r"optimizer(_\d+)?/state", stem)]
        if len(stems) != state.optimizers or set(stems) != set(map(optimizer_stem, range(len(stems)))):
            raise ValueError(f"it counts {state.optimizers} optimizers, and the files hold {len(stems)}")
