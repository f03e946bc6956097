"""Reads the files that `format/` decodes."""

from __future__ import annotations

from pathlib import Path

from dist_tiedsave.core.stored import Stored
from dist_tiedsave.format import header
from dist_tiedsave.format.manifest import Manifest, decode_manifest
from dist_tiedsave.format.optimizer_record import OptimizerRecord, decode_optimizer_record
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.storage import disk


def read_manifest(path: Path) -> Manifest:
    return decode_manifest(disk.read_json(path), path)


def read_optimizer_record(path: Path) -> OptimizerRecord:
    return decode_optimizer_record(disk.read_json(path), path)


def read_header(path: Path, name: str, *, of_pieces: bool = False) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of the file at `path`, which its checkpoint calls `name`."""
    size = disk.require_file(path)
    with disk.open_file(path) as file:
        text = file.read(header.length_of(file.read(header.PREFIX_BYTES), size, path))
    return header.decode_header(text, size, path, name, of_pieces=of_pieces)


def read_index(path: Path) -> dict[str, str]:
    return header.decode_index(disk.read_json(path), path)


def read_progress(folder: Path, front_end: FrontEnd) -> tuple[int, float]:
    """The steps and the epochs that the front end's own file says are done. `check_progress_file` has passed it."""
    assert front_end.progress_file
    progress = disk.read_json(folder / front_end.progress_file)
    epoch = progress.get("epoch")
    return progress["global_step"], epoch if isinstance(epoch, int | float) else 0.0
