"""Checks saved states of random number generators, by giving them to generators that nothing draws from."""

from __future__ import annotations

import random
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import torch

from dist_tiedsave.compat import trainer
from dist_tiedsave.format.malformed import decoding, require, require_count
from dist_tiedsave.format.run_state import FrontEnd
from dist_tiedsave.storage import disk
from dist_tiedsave.training.state import rng
from dist_tiedsave.training.state.pickles import load_safely

# The keys of Python's, numpy's and torch's states.
_OUR_KEYS = ("python", "numpy", "torch")
_TRAINERS_KEYS = ("python", "numpy", "cpu")
_ACCELERATES_KEYS = ("random_state", "numpy_random_seed", "torch_manual_seed")
# The length of the Mersenne Twister's state. numpy reads beyond it if the saved position says so.
_TWISTER_WORDS = 624


def check_rng_file(files: Path, front_end: FrontEnd, rank: int, saved_ranks: int, listed: Collection[str]) -> None:
    """The file that `front_end` will load on this rank, if the manifest has `listed` it."""
    name, keys = {
        "trainer": (trainer.rng_file(rank, saved_ranks), _TRAINERS_KEYS),
        "accelerate": (f"random_states_{rank}.pkl", _ACCELERATES_KEYS),
    }.get(front_end, (rng.rng_file(rank), _OUR_KEYS))
    if rank >= saved_ranks or name not in listed or not disk.exists(files / name):
        return
    states = load_safely(files / name)
    with decoding(files / name):
        check_cpu_states(states, keys)
        if front_end == "checkpointer" and "cuda" in states:
            check_generator_state(states["cuda"], "'cuda'")
            if torch.cuda.is_available():
                torch.Generator("cuda").set_state(states["cuda"])


def check_cpu_states(states: Any, keys: tuple[str, str, str] = _OUR_KEYS) -> None:
    require(isinstance(states, dict) and set(keys) <= states.keys(), "it", states, f"a dict with {', '.join(keys)}")
    pythons, numpys, torchs = (states[key] for key in keys)
    random.Random().setstate(pythons)
    if isinstance(numpys, dict):  # the script has given numpy another kind of generator
        kind = getattr(numpy.random, numpys["bit_generator"])
        require(issubclass(kind, numpy.random.BitGenerator), "numpy's generator", kind, "a BitGenerator")
        numpy.random.RandomState(kind(0)).set_state(numpys)
    else:
        require_count(numpys[2], "the position of numpy's generator", most=_TWISTER_WORDS)
        numpy.random.RandomState(0).set_state(numpys)
    torch.Generator().set_state(torchs)


def check_generator_state(state: Any, what: str) -> None:
    """Of a torch.Generator on any device. Each kind of device has its own length."""
    is_bytes = isinstance(state, torch.Tensor) and state.dtype == torch.uint8 and state.ndim == 1
    require(is_bytes and state.is_contiguous(), what, state, "a generator's state")
    generator = torch.Generator()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
