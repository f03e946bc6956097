"""Reads the files that `format/` decodes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.stored import Stored
from dist_tiedsave.format import header
from dist_tiedsave.format.manifest import MANIFEST, Manifest, decode_manifest
from dist_tiedsave.format.optimizer_record import OptimizerRecord, decode_optimizer_record
from dist_tiedsave.format.run_state import TRAINER_STATE, RunState
from dist_tiedsave.storage import disk

if TYPE_CHECKING:
    from dist_tiedsave.storage.folder import Folder


def read_manifest(path: Path) -> Manifest:
    return decode_manifest(disk.read_json(path), path)


def read_optimizer_record(path: Path) -> OptimizerRecord:
    return decode_optimizer_record(disk.read_json(path), path)


def read_header(path: Path, name: str) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of the file at `path`, which its checkpoint calls `name`."""
    size = disk.require_file(path)
    with disk.open_file(path) as file:
        text = file.read(header.length_of(file.read(header.PREFIX_BYTES), size, path))
    return header.decode_header(text, size, path, name)


def read_index(path: Path) -> dict[str, str]:
    return header.decode_index(disk.read_json(path), path)


def parse_run_state(folder: Folder) -> RunState | None:
    """The manifest's state, validated whole, or None for an export or a stock folder."""
    return folder.manifest.run_state(folder.path / MANIFEST) if folder.manifest else None


def read_run_state(folder: Folder) -> RunState | None:
    """As `parse_run_state`, and checks that Trainer's own state belongs to it."""
    state = parse_run_state(folder)
    if state and state.only_model is not None:
        check_trainer_state(folder, state.global_step)
    return state


def read_trainer_progress(folder: Path) -> tuple[int, float]:
    """The steps and the epochs that Trainer's own state says are done. `check_trainer_state` has passed it."""
    state = disk.read_json(folder / TRAINER_STATE)
    epoch = state.get("epoch")
    return state["global_step"], epoch if isinstance(epoch, int | float) else 0.0


def check_trainer_state(folder: Folder, step: int | None) -> None:
    """People edit this file, so it has no checksum. It must only be of the step that the weights are of.

    Where the manifest does not record the step, the name of the folder does.
    """
    path = folder.locate(TRAINER_STATE)
    found = disk.read_json(path).get("global_step")
    if type(found) is not int:
        raise DamagedError(f"{path} has no global_step. Restore it from a copy, or use an earlier checkpoint.")
    if step is None and (name := re.fullmatch(r"checkpoint-(\d+)", folder.path.name)):
        step = int(name[1])
    if step is not None and found != step:
        raise DamagedError(
            f"{path} is of step {found}, and the checkpoint is of step {step}. Restore it from a copy, "
            "or use an earlier checkpoint."
        )
