"""Gives each rank its own generator back, on whichever device it now is.

Accelerate and Trainer save the generators of all of a node's devices, and restore them by device number. With
another number of GPUs on a node a rank has another device, and would get a generator that it never used. On one
process Trainer saves only the current device's, although the model may be on others.
"""

from __future__ import annotations

from pathlib import Path

import torch
from accelerate.utils import load

from dist_tiedsave.compat.numpy import arrays_of_either_release
from dist_tiedsave.storage import disk
from dist_tiedsave.training.state.device_generators import device_states, set_device_states

_DEVICE_KEY, _STATES_KEY = "tiedsave_cuda_device", "tiedsave_devices"


def note_device(path: Path) -> None:
    """Adds this rank's devices to the RNG file that the stock code has just written. Stock loaders ignore them."""
    if states := device_states():
        notes: dict[str, object] = {_STATES_KEY: states}
        if "cuda" in states:
            notes[_DEVICE_KEY] = states["cuda"]["current"]
        torch.save({**load(disk.real_path(path)), **notes}, disk.real_path(path))


def restore_own_generator(path: Path, key: str, rank: int) -> None:
    """Call it after the stock code has loaded the RNG file at `path`, whose entry `key` has CUDA's generators."""
    if not device_states() or not disk.exists(path):
        return
    with arrays_of_either_release():
        saved = load(disk.real_path(path))
    set_device_states(saved.get(_STATES_KEY, {}))
    if not torch.cuda.is_initialized():
        return
    generators = saved.get(key)
    if isinstance(generators, (list, tuple)) and generators:
        # A file with no note is from a run that gave its ranks the devices of each node in turn, as launchers do.
        torch.cuda.set_rng_state(generators[saved.get(_DEVICE_KEY, rank % len(generators))])
    elif isinstance(generators, torch.Tensor):
        torch.cuda.set_rng_state(generators)
