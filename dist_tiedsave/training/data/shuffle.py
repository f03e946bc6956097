"""What decides a sampler's order, so that the same order can be drawn again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict

import torch
from torch.utils.data import RandomSampler

from dist_tiedsave.core.patches import patched
from dist_tiedsave.training.state import rng

# The numbers from which torch's, Accelerate's and transformers' samplers derive an order. A sampler that groups by
# length sorts within runs of `batch_size`.
SETTINGS = ("epoch", "seed", "initial_seed", "batch_size")


class Shuffle(TypedDict):
    random_states: rng.CpuStates
    settings: dict[str, int]
    # The state of the generator that the order is drawn from, and whether that generator is the sampler's own.
    generator: torch.Tensor
    has_generator: bool


def capture(sampler: Any) -> Shuffle:
    """Call it just before the sampler draws. It changes nothing."""
    own = generator_of(sampler)
    generator = own
    if generator is None:
        # On one process Accelerate leaves a sampler without a generator, and on several it gives it one.
        generator = torch.Generator()
        generator.set_state(torch.get_rng_state())
        if isinstance(sampler, RandomSampler):
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
            generator.manual_seed(int(seed))
    settings = {name: value for name in SETTINGS if type(value := attributes_of(sampler).get(name)) is int}
    return Shuffle(
        random_states=rng.cpu_states(),
        settings=settings,
        generator=generator.get_state(),
        has_generator=own is not None,
    )


@contextmanager
def replayed(saved: Shuffle, sampler: Any, *, is_of_batches: bool) -> Iterator[None]:
    """Inside, the sampler draws the saved order. Its own generator and its epoch then go on from there."""
    live = attributes_of(sampler)
    settings: dict[str, Any] = {n: v for n, v in saved["settings"].items() if n in live and live[n] != v}
    if is_of_batches:
        settings.pop("batch_size", None)
    if "epoch" in settings:
        sampler.epoch = settings.pop("epoch")
    if (own := generator_of(sampler)) is not None:
        set_state(own, saved["generator"])
    elif saved["has_generator"] and "generator" in live:
        settings["generator"] = torch.Generator(torch.get_default_device())
        set_state(settings["generator"], saved["generator"])
    with ExitStack() as stack:
        if settings:
            stack.enter_context(patched(sampler, **settings))
        stack.enter_context(rng.borrowed(saved["random_states"]))
        yield


def generator_of(value: Any) -> torch.Generator | None:
    generator = getattr(value, "generator", None)
    # torch.manual_seed() returns the global generator, which is no sampler's own.
    return generator if isinstance(generator, torch.Generator) and generator is not torch.default_generator else None


def set_state(generator: torch.Generator | None, state: torch.Tensor | None) -> None:
    """A generator on another kind of device cannot take the state, and is left as it is."""
    if generator is not None and state is not None and generator.get_state().shape == state.shape:
        generator.set_state(state)


def has_seed_of(generator: torch.Generator, state: torch.Tensor) -> bool:
    other = torch.Generator(generator.device)
    set_state(other, state)
    return other.initial_seed() == generator.initial_seed()


def attributes_of(sampler: Any) -> dict[str, Any]:
    """A list or a range can be a sampler too, and has none."""
    return getattr(sampler, "__dict__", {})
