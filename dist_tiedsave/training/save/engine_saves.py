"""Around the engines' own checkpoint code."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed import engine_classes, finish_writing, writing_methods
from dist_tiedsave.compat.dtensor import waited_for
from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.run_state import EngineName


@contextmanager
def engines_writing(models: Sequence[Any], engine_name: EngineName) -> Iterator[None]:
    """Around an engine's own save. It ends when the files are written, and raises a write's failure only then.

    Engines write between collectives of their own. A rank that left at a full disk would leave the
    others waiting in one of those, where no message of ours can reach them.
    """
    caller = threading.current_thread()
    failures: list[Exception] = []

    def deferring(write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except Exception as error:
            if threading.current_thread() is not caller:
                raise
            failures.append(error)

    engines = [model for model in models if isinstance(model, engine_classes())]
    writes = [method for engine in engines for method in writing_methods(engine)]
    with ExitStack() as stack:
        if engine_name.is_fsdp:  # Accelerate's FSDP code calls torch.save directly, and has no object to patch
            stack.enter_context(patched(torch, save=functools.partial(_save_when_gathered, torch.save)))
            writes.append((torch, "save"))
        for owner, name in writes:
            stack.enter_context(patched(owner, **{name: functools.partial(deferring, getattr(owner, name))}))
        yield
        for engine in engines:
            finish_writing(engine)
    if failures:
        raise failures[0]


def _save_when_gathered(save: Callable[..., None], obj: Any, *args: Any, **kwargs: Any) -> None:
    save(waited_for(obj), *args, **kwargs)
