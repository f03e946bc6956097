"""Counts optimizer steps, for the front ends whose framework does not."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.compat.tensors import writes_to
from dist_tiedsave.engines.optimizer import innermost
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.threads import living_keys


class StepCounter:
    """A DeepSpeed engine counts its own steps. Any other optimizer gets a hook.

    An optimizer such as SAM never runs its hook. Until one has run, a change to the weights counts as a step.
    """

    def __init__(self) -> None:
        # The steps of the first optimizer, and of any.
        self._first = self._any = 0
        self._engines: list[weakref.ref[Any]] = []
        self._hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._leader: weakref.ref[Any] | None = None
        self._when_last_asked = 0
        # The changes to the weights that no hook has told of, and torch's count of writes to them.
        self._unhooked = 0
        self._weight_versions: list[int] = []
        # The caller's own number of the last step that it has told, and our activity at that time.
        self._told = (0, 0)

    def watch(self, models: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """Call it again whenever there may be new ones."""
        engines = [model for model in models if isinstance(model, engine_classes()) and model.basic_optimizer]
        self._engines = [weakref.ref(engine) for engine in engines]
        if engines:
            return
        basics = [basic for basic in map(innermost, optimizers) if _takes_hooks(basic)]
        if basics and self._leader and self._leader() is not basics[0]:
            self._first = 0  # the script has begun another run
        self._leader = weakref.ref(basics[0]) if basics else None
        for basic in basics:
            if basic not in self._hooks:
                # A compiled step would be compiled again for each value of the count.
                hook = torch.compiler.disable(functools.partial(StepCounter._count, self))
                self._hooks[basic] = basic.register_step_post_hook(hook)
        self.activity()  # notes the weights as they are

    def stop(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def steps(self) -> int | None:
        """The first optimizer's, which may have taken some before it was watched. None if none can be counted."""
        if self._engines:
            return self.own_steps()
        return max(self._first, self.own_steps()) if self._hooks else self._first or None

    def own_steps(self) -> int:
        """As the engine or the optimizer itself counts them. Some, such as SGD, do not."""
        if engines := self._live_engines():
            return int(engines[0].global_steps)
        optimizer = self._leader() if self._leader else None
        state = next(iter(optimizer.state.values()), None) if optimizer else None
        own = state.get("step") if isinstance(state, dict) else None
        is_number = isinstance(own, int | float) or (isinstance(own, torch.Tensor) and own.ndim == 0)
        return int(own) if own is not None and is_number else 0

    def go_to(self, steps: int) -> None:
        self._first = steps
        if engines := self._live_engines():
            engines[0].global_steps = steps
        self._when_last_asked = self.activity()

    def activity(self) -> int:
        """A number that changes with each step of any optimizer. It never waits for a device."""
        if not self._any:
            before, self._weight_versions = self._weight_versions, [writes_to(p) for p in self._last_parameters()]
            self._unhooked += len(before) == len(self._weight_versions) and before != self._weight_versions
        return self._any + self._unhooked + sum(int(engine.global_steps) for engine in self._live_engines())

    def gradients(self) -> Hashable:
        """A value that changes with each backward. None while there are no gradients."""
        if engines := self._live_engines():
            return tuple(int(engine.micro_steps) for engine in engines)
        grads = [param.grad for param in self._last_parameters() if param.grad is not None]
        return tuple((id(grad), writes_to(grad)) for grad in grads) or None

    def sees_steps(self) -> bool:
        return bool(self._hooks or self._engines)

    def unseen_steps(self, step: int) -> int:
        """How many of the steps up to the caller's `step` we did not see, since it last told us its count."""
        (earlier_step, earlier_activity), self._told = self._told, (step, self.activity())
        return max(0, (step - earlier_step) - (self._told[1] - earlier_activity))

    def _last_parameters(self) -> list[Any]:
        """One trained parameter of each optimizer."""
        found: list[Any] = []
        for optimizer in living_keys(self._hooks):
            params = (param for group in optimizer.param_groups for param in reversed(group["params"]))
            found += itertools.islice((param for param in params if param.requires_grad), 1)
        return found

    def is_accumulating(self, loaders: Sequence[Follower]) -> bool:
        """For a script that accumulates by hand: work has been done, and no step has come since the last call."""
        if self._has_stepped_since_asked() or not self.sees_steps():
            return False
        return any(loader.track.has_untrained_batches for loader in loaders) or self._has_gradients()

    def _has_stepped_since_asked(self) -> bool:
        before, self._when_last_asked = self._when_last_asked, self.activity()
        return before != self._when_last_asked

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for o in self._hooks for group in o.param_groups for p in group["params"])

    def _live_engines(self) -> list[Any]:
        return [engine for reference in self._engines if (engine := reference()) is not None]

    def _count(self, optimizer: Any, *_: object) -> None:
        self._any += 1
        if self._leader and self._leader() is optimizer:
            self._first += 1


def _takes_hooks(optimizer: Any) -> bool:
    """Some wrappers derive from torch's class, and never call its constructor."""
    return isinstance(optimizer, torch.optim.Optimizer) and any("step_post_hooks" in name for name in vars(optimizer))
