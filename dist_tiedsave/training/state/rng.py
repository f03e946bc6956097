"""Random number generators: saved for a front end whose host does not do it, and borrowed to draw an order again."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import numpy
import torch

from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.state.pickles import load_safely
from dist_tiedsave.training.state.stateful import pickled


def rng_file(rank: int) -> str:
    return f"rng/rank{rank}.pt"


class CpuStates(TypedDict):
    """In a form that loads with weights_only=True."""

    python: Any
    numpy: Any
    torch: torch.Tensor


def cpu_states() -> CpuStates:
    numpys: Any = numpy.random.get_state()
    if isinstance(numpys, tuple):
        kind, keys, *rest = numpys
        numpys = (kind, keys.tolist(), *rest)
    return CpuStates(python=random.getstate(), numpy=numpys, torch=torch.get_rng_state())


def _set_cpu_states(states: CpuStates) -> None:
    random.setstate(states["python"])
    numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])


@contextmanager
def borrowed(states: CpuStates) -> Iterator[None]:
    """Inside, the host's generators have these states. Afterwards they have their own again."""
    own = cpu_states()
    _set_cpu_states(states)
    try:
        yield
    finally:
        _set_cpu_states(own)


@contextmanager
def kept() -> Iterator[None]:
    """Whatever happens inside, this rank's generators are afterwards as they were."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with borrowed(cpu_states()), torch.random.fork_rng(devices):
        yield


def rng_states() -> bytes:
    """This rank's."""
    states: dict[str, Any] = {**cpu_states()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return pickled(states)


def restore_own_states(files: Path, rank: int, saved_ranks: int) -> None:
    if rank >= saved_ranks or not disk.exists(files / rng_file(rank)):
        seed_new_rank(files / rng_file(0), rank)
        return
    states = load_safely(files / rng_file(rank))
    _set_cpu_states(states)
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
