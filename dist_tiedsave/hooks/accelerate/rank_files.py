"""The RNG files that ranks other than 0 add after the commit, when they come too late for a save of rank 0's.

Each file gets a stamp that all ranks can work out from the training state. A load compares it with the manifest's.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import torch

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.views import copy_out
from dist_tiedsave.format.rank_stamp import RankStamp, stamp_file
from dist_tiedsave.hosts.accelerate import rng_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256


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


def add(rng_state: bytes, folder: Path, rank: int, run_stamp: int) -> None:
    disk.make_folder(folder)
    disk.write_synced(folder / rng_file(rank), rng_state)
    disk.write_synced(folder / stamp_file(rank), RankStamp(run_stamp, crc32(rng_state)).encode())


def make_ready(found: Resumable, files: Path, rank: int) -> bool:
    """Whether `files` has this rank's RNG state. Stock loads any file of that name, and is silent if there is none."""
    state = found.state
    assert state
    is_committed = found.opened.manifest is not None and rng_file(rank) in found.opened.manifest.files
    if is_committed or rank >= state.ranks or state.stamp is None:
        return rank < state.ranks
    fault = _fault(files, rank, state.stamp)
    if fault and files != found.path and _fault(found.path, rank, state.stamp) is None:
        # On a node-local disk the file never left this node.
        disk.copy(found.path / rng_file(rank), files / rng_file(rank))
    elif fault:
        logger.warning("%s %s. Rank %d gets a new RNG state.", found.path / rng_file(rank), fault, rank)
        return False
    return True


def _fault(folder: Path, rank: int, run_stamp: int) -> str | None:
    """Why this rank's RNG file cannot be used, if it cannot."""
    if not disk.is_file(folder / rng_file(rank)):
        return "is missing"
    with suppress(DamagedError):
        expected = RankStamp(run_stamp, crc32(disk.read_bytes(folder / rng_file(rank))))
        if expected.matches(disk.read_json(folder / stamp_file(rank))):
            return None
    return "is from another save, or damaged"
