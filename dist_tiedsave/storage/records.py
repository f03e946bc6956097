"""Reads the files that `format/` decodes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.stored import Stored
from dist_tiedsave.format import header
from dist_tiedsave.format.manifest import MANIFEST, Manifest, decode_manifest
from dist_tiedsave.format.optimizer_record import OptimizerRecord, decode_optimizer_record
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import FrontEnd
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
    """As `parse_run_state`, and checks that the front end's own count of steps belongs to it."""
    state = parse_run_state(folder)
    if state:
        check_progress_file(folder, hosts.saved_through(state), state.global_step)
    return state


def read_progress(folder: Path, front_end: FrontEnd) -> tuple[int, float]:
    """The steps and the epochs that the front end's own file says are done. `check_progress_file` has passed it."""
    assert front_end.progress_file
    progress = disk.read_json(folder / front_end.progress_file)
    epoch = progress.get("epoch")
    return progress["global_step"], epoch if isinstance(epoch, int | float) else 0.0


def check_progress_file(folder: Folder, front_end: FrontEnd, step: int | None = None) -> None:
    """People edit this file, so it has no checksum. It must only be of the step that the weights are of.

    Where the manifest does not record the step, the name of the folder does.
    """
    if front_end.progress_file is None:
        return
    path = folder.locate(front_end.progress_file)
    found = disk.read_json(path).get("global_step")
    if type(found) is not int:
        raise DamagedError(f"{path} has no global_step. Restore it from a copy, or use an earlier checkpoint.")
    if step is None and (name := re.fullmatch(rf"{re.escape(front_end.prefix)}(\d+)", folder.path.name)):
        step = int(name[1])
    if step is not None and found != step:
        raise DamagedError(
            f"{path} is of step {found}, and the checkpoint is of step {step}. Restore it from a copy, "
            "or use an earlier checkpoint."
        )
