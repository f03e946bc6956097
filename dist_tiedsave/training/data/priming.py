"""Tells from the first steps of a pass how many batches the script keeps in hand, beyond those it trains on.

A prefetcher takes more batches before the first step than before each later one. So does a loop that skips its first
batches, and the two differ in this:

| the first batches                                               | they are             |
|-----------------------------------------------------------------|----------------------|
| are taken by a wrapper, at a line that takes no later ones      | prefetched           |
| are as many as the script still holds after each later step     | prefetched           |
| are put aside by a generator, under a second name or in a queue | prefetched           |
| are none of these                                                | skipped, or not more |
"""

from __future__ import annotations

import inspect
import itertools
import statistics
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from dist_tiedsave.training.data.call_site import Stack, frames_of_script, stack_of_script

MOST_AHEAD = 64
_STEPS_TO_WATCH = 4


class Priming:
    def __init__(self) -> None:
        # The batches that were taken before each step, and since the last.
        self._per_step: list[int] = []
        self._taken = self._before_backward = 0
        # Where the script took those before its first step, and the later ones.
        self._first_sites: list[Stack] = []
        self._later_sites: set[Stack] = set()
        self._batches: list[weakref.ref[Any] | None] = []
        # How many batches the script held at its second step.
        self._held = 0
        # How many a generator had put aside when it last asked for one before the first step.
        self._put_aside = 0

    def note_take(self, batch: Any, *, has_had_backward: bool) -> None:
        self._taken += 1
        self._before_backward += not (has_had_backward or self._per_step)
        if self._taken > MOST_AHEAD + 1:
            self._batches.clear()
            return
        self._batches.append(_reference_into(batch))
        if self._per_step:
            self._later_sites.add(stack_of_script())
        else:
            self._first_sites.append(stack_of_script())
            if self._taken > 1 and not has_had_backward:
                self._put_aside = min(_put_aside_by_generator(), self._taken - 1)

    def note_step(self) -> None:
        self._per_step.append(self._taken)
        self._taken = 0
        if len(self._per_step) == 2:
            self._held = sum(1 for _ in itertools.takewhile(_is_alive, reversed(self._batches)))

    @property
    def is_filled_when_made(self) -> bool:
        """Whether a wrapper's constructor has taken batches, and no step has followed."""
        return not self._per_step and any(code.co_name == "__init__" for code, _ in self._first_sites[0][-2:])

    @property
    def has_compared_steps(self) -> bool:
        return len(self._per_step) > 1

    @property
    def is_settled(self) -> bool:
        return self._per_step[:1] == [1] or len(self._per_step) >= _STEPS_TO_WATCH

    def lead(self, *, saved: int) -> int:
        """After one step it is a first estimate, for which the checkpoint's lead comes before all else."""
        first, *later = self._per_step
        sites = self._first_sites
        if not later:
            # A function that is called twice for one step is no prefetcher.
            is_other_code = [code for code, _ in sites[0]] != [code for code, _ in sites[-1]]
            is_primed = _is_in_wrapper(sites[0], sites[-1]) and (is_other_code or sites[0][-1] != sites[-1][-1])
            guess = min(sites.count(sites[0]), max(self._before_backward - 1, 0)) if is_primed else 0
            return min(first - 1, saved or guess or self._put_aside)
        excess = max(0, first - min(statistics.multimode(later)))
        primed = list(itertools.takewhile(lambda site: site not in self._later_sites, sites))
        if primed and any(_is_in_wrapper(primed[0], site) for site in self._later_sites):
            # Among so few steps, one that has skipped a batch can hide the excess.
            least = 0 if self.is_settled else min(saved, first - 1)
            return min(max(excess, least), len(primed), MOST_AHEAD)
        if excess and self._put_aside:
            return min(excess, self._put_aside)
        # A script that collects a step's batches in a list holds just those.
        return excess if self._held == excess + 1 != later[0] and excess <= MOST_AHEAD else 0


def _is_in_wrapper(one: Stack, other: Stack) -> bool:
    """Whether two different sites part inside an iterator's code, or both lead into functions from where they part."""
    for depth, (frame, others) in enumerate(zip(one, other, strict=False), start=1):
        if frame != others:
            code = frame[0]
            is_iterator = bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in ("__next__", "next")
            return is_iterator or depth < min(len(one), len(other))
    return False


def _put_aside_by_generator() -> int:
    """Of the generator that is asking for a batch. timm's prefetcher, for one, has `input = next_input`."""
    frames = frames_of_script()
    if not frames or not frames[0].f_code.co_flags & inspect.CO_GENERATOR:
        return 0
    values = [value for value in frames[0].f_locals.values() if isinstance(value, deque) or _reference_into(value)]
    queued = [len(value) for value in values if isinstance(value, deque) and value and _reference_into(value[0])]
    has_two_names = len(set(map(id, values))) < len(values)
    return max(queued, default=int(has_two_names))


def _reference_into(batch: Any, depth: int = 3) -> weakref.ref[Any] | None:
    """To its first tensor."""
    if isinstance(batch, torch.Tensor | numpy.ndarray):
        return weakref.ref(batch)
    if not depth or not isinstance(batch, Mapping | list | tuple):
        return None
    parts = itertools.islice(batch.values() if isinstance(batch, Mapping) else batch, 8)
    return next(filter(None, (_reference_into(part, depth - 1) for part in parts)), None)


def _is_alive(reference: weakref.ref[Any] | None) -> bool:
    return reference is not None and reference() is not None
