"""The RNG files that ranks other than 0 add, outside the commit, when rank 0 saves alone.

No message passes between the ranks, so each file gets a stamp that all of them can work out from
the training state. A load compares it with the one in the manifest.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from dist_tiedsave.checkpoint.resume import Found
from dist_tiedsave.checkpoint.state import Run
from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.views import copy_out
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import crc32

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256


def rng_file(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def stamp_file(rank: int) -> str:
    return f"tiedsave.rank{rank}.json"


def stamp(run: Run) -> int:
    """A checksum of a sample of the trained weights, which data-parallel ranks hold alike."""
    params = [p for o in run.real_optimizers() for group in o.param_groups for p in group["params"] if p.requires_grad]
    crc = 0
    for param in params[:: max(1, len(params) // _SAMPLED_TENSORS)]:
        if type(param.data) is torch.Tensor and not param.is_meta and param.numel():
            sample = torch.empty(min(param.numel(), _SAMPLED_ELEMENTS), dtype=param.dtype, device="cpu")
            copy_out(param.data, 0, sample)
            crc = crc32(sample.view(torch.uint8).numpy().data, crc)
    return crc


def add(source: Path, folder: Path, rank: int, run_stamp: int) -> None:
    data = (source / rng_file(rank)).read_bytes()
    record = disk.json_bytes({"stamp": run_stamp, "crc32": crc32(data)})
    for name, content in ((rng_file(rank), data), (stamp_file(rank), record)):
        for retry in (True, False):  # rank 0 removes the folder that it made, if its save fails
            with suppress(*[FileNotFoundError] * retry):
                os.makedirs(folder, exist_ok=True)
                disk.write_synced(folder / name, content)
                break


def make_ready(found: Found, files: Path, rank: int) -> bool:
    """Whether `files` has this rank's RNG state. Stock loads any file of that name, and is silent if there is none."""
    state = found.state
    assert state
    if rank == 0 or rank >= state["ranks"] or state.get("stamp") is None:
        return bool(rank < state["ranks"])
    fault = _fault(files, rank, state["stamp"])
    if fault and files != found.path and _fault(found.path, rank, state["stamp"]) is None:
        # On a node-local disk the file never left this node.
        (files / rng_file(rank)).unlink(missing_ok=True)
        shutil.copyfile(found.path / rng_file(rank), files / rng_file(rank))
    elif fault:
        logger.warning("%s %s. Rank %d gets a new RNG state.", found.path / rng_file(rank), fault, rank)
        return False
    return True


def _fault(folder: Path, rank: int, run_stamp: int) -> str | None:
    """Why this rank's RNG file cannot be used, if it cannot."""
    if not (folder / rng_file(rank)).is_file():
        return "is missing"
    with suppress(DamagedError):
        record = disk.read_json(folder / stamp_file(rank))
        if record == {"stamp": run_stamp, "crc32": crc32((folder / rng_file(rank)).read_bytes())}:
            return None
    return "is from another save, or damaged"
