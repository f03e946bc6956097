"""Random number generators: saved where the framework does not do it, and borrowed to draw an order again."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import numpy
import torch

from dist_tiedsave.hosts import OUR_RNG_FILES
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.state.device_generators import device_states, set_device_states
from dist_tiedsave.training.state.pickles import load_safely
from dist_tiedsave.training.state.stateful import pickled
from dist_tiedsave.transfer.job_store import world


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
    """Inside, the CPU's generators have these states. Afterwards they have their own again."""
    own = cpu_states()
    _set_cpu_states(states)
    try:
        yield
    finally:
        _set_cpu_states(own)


@contextmanager
def kept() -> Iterator[None]:
    """Whatever happens inside, this rank's generators are afterwards as they were."""
    states = all_states()
    try:
        yield
    finally:
        set_all_states(states)


def all_states() -> dict[str, Any]:
    """This rank's generators, with those of its accelerators."""
    states: dict[str, Any] = {**cpu_states()}
    if devices := device_states():
        states["devices"] = devices
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()  # all that earlier releases read or wrote
    return states


def set_all_states(states: Any) -> None:
    _set_cpu_states(states)
    if "devices" in states:
        set_device_states(states["devices"])
    elif "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


def own_file() -> tuple[str, bytes]:
    """The name and the contents of this rank's file, for a front end whose framework writes none."""
    return OUR_RNG_FILES.name(*world()), pickled(all_states())


def restore_own_states(files: Path, saved_ranks: int) -> None:
    rank = world()[0]
    path = files / OUR_RNG_FILES.name(rank, saved_ranks)
    if rank < saved_ranks and disk.exists(path):
        set_all_states(load_safely(path))
    else:
        seed_new_rank(files / OUR_RNG_FILES.name(0, saved_ranks), rank)


def seed_new_rank(rank_0_file: Path, rank: int) -> None:
    """Gives a rank with no saved RNG state one that is its own, and the same at every resume."""
    if not disk.exists(rank_0_file):
        return  # another front end saved the checkpoint, or the file was deleted along with the optimizer state
    seed = crc32(f"rank {rank}".encode(), crc32(disk.read_bytes(rank_0_file)))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
