"""Lets a data loader's workers outlive the signals that make a checkpoint due.

torchrun and Slurm signal all of a job's processes. A worker would die of that, and torch would then raise in the
middle of the step. But workers cannot just ignore SIGTERM: at exit, multiprocessing sends it and waits for them. So
they share a flag with their parent, which says that it is ending.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing.sharedctypes
import multiprocessing.util
import os
import signal
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from dist_tiedsave.compat.loaders import STARTS_WORKERS, after_worker_sets_handlers

# The signals to outlive, by whoever has asked for it.
_shields: dict[object, Sequence[signal.Signals]] = {}
# By the id of the process, since a fork gets a copy of this.
_is_ending: dict[int, Any] = {}
# In a worker: the signals that it outlives.
_outlived: set[signal.Signals] = set()


def shield_workers(owner: object, signals: Sequence[signal.Signals]) -> None:
    """For the workers that start from now on."""
    _shields[owner] = signals
    if os.getpid() not in _is_ending:
        flag = _is_ending[os.getpid()] = multiprocessing.sharedctypes.RawValue(ctypes.c_bool)
        # multiprocessing runs this just before it ends its children.
        multiprocessing.util.Finalize(None, setattr, args=(flag, "value", True), exitpriority=100)


def unshield_workers(owner: object) -> None:
    _shields.pop(owner, None)


def shielding(worker_init_fn: Callable[[int], object] | None) -> Callable[[int], object] | None:
    """For a loader whose workers may be spawned. Those that are forked need no help from their loader."""
    return _ShieldingInit(worker_init_fn, _signals(), _is_ending[os.getpid()]) if _shields else worker_init_fn


def _signals() -> set[signal.Signals]:
    return {number for numbers in _shields.values() for number in numbers}


@dataclass(frozen=True)
class _ShieldingInit:
    stock: Callable[[int], object] | None
    signals: Collection[signal.Signals]
    is_ending: Any

    def __call__(self, worker: int) -> None:
        _outlive(self.signals, self.is_ending)
        if self.stock:
            self.stock(worker)


def _outlive(signals: Collection[signal.Signals], is_ending: Any) -> None:
    """In a worker. A handler, unlike a blocked or ignored signal, is not passed on to the programs that it starts."""

    def end_with_parent(*_: object) -> None:
        if is_ending.value:
            os._exit(0)

    for number in signals:
        signal.signal(number, end_with_parent)
    _outlived.update(signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def _after_fork() -> None:
    while _outlived:  # this is a worker's own child
        signal.signal(_outlived.pop(), signal.SIG_DFL)
    signals, is_ending = _signals(), _is_ending.get(os.getppid())
    _shields.clear()
    if not signals or is_ending is None:
        return
    if any(frame.f_globals.get("__name__") in STARTS_WORKERS for frame, _ in traceback.walk_stack(None)):
        # They wait until torch has installed its handler, which ours has to replace.
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        after_worker_sets_handlers(functools.partial(_outlive, signals, is_ending))


os.register_at_fork(after_in_child=_after_fork)
