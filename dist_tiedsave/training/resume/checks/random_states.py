"""Checks saved states of random number generators, by giving them to generators that nothing draws from."""

from __future__ import annotations

import random
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import torch

from dist_tiedsave.format.malformed import decoding, require, require_count
from dist_tiedsave.hosts import OUR_RNG_FILES, RngFiles
from dist_tiedsave.storage import disk
from dist_tiedsave.training.state.pickles import load_safely

# The length of the Mersenne Twister's state. numpy reads beyond it if the saved position says so.
_TWISTER_WORDS = 624


def check_rng_file(files: Path, layout: RngFiles, rank: int, saved_ranks: int, listed: Collection[str]) -> None:
    """The file that this rank will load, if the manifest has `listed` it."""
    name = layout.name(rank, saved_ranks)
    if rank >= saved_ranks or name not in listed or not disk.exists(files / name):
        return
    states = load_safely(files / name)
    with decoding(files / name):
        check_cpu_states(states, layout.keys)
        if layout is OUR_RNG_FILES:
            for kind, generators in states.get("devices", {}).items():
                require_count(generators["current"], f"the current device of {kind!r}")
                require(isinstance(generators["states"], list), f"the states of {kind!r}", generators, "a list")
                for state in generators["states"]:
                    check_generator_state(state, f"a state of {kind!r}")
        if layout is OUR_RNG_FILES and "cuda" in states:
            check_generator_state(states["cuda"], "'cuda'")
            if torch.cuda.is_available():
                torch.Generator("cuda").set_state(states["cuda"])


def check_cpu_states(states: Any, keys: tuple[str, str, str] = OUR_RNG_FILES.keys) -> None:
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
