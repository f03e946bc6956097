"""Random number generators, for a front end whose host does not save them."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import numpy
import torch

from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.stateful import pickled


def rng_file(rank: int) -> str:
    return f"rng/rank{rank}.pt"


def rng_states() -> bytes:
    """This rank's, in a form that loads with weights_only=True."""
    numpys: Any = numpy.random.get_state()
    kind, keys, *rest = numpys
    states = {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return pickled(states)


def restore_rng_states(path: Path) -> None:
    states = torch.load(disk.real_path(path), weights_only=True)
    random.setstate(states["python"])
    numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


def seed_new_rank(rank_0_file: Path, rank: int) -> None:
    """Gives a rank with no saved RNG state one that is its own, and the same at every resume."""
    if not disk.exists(rank_0_file):
        return  # another front end saved the checkpoint, or the file was deleted along with the optimizer state
    seed = crc32(f"rank {rank}".encode(), crc32(disk.read_bytes(rank_0_file)))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
