"""Around the engines' own checkpoint code."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed import engine_classes, finish_writing, writing_methods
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
    if engine_name.is_fsdp:
        writes.append((torch, "save"))  # Accelerate's FSDP code calls it directly, and has no object to patch
    with ExitStack() as stack:
        for owner, name in writes:
            stack.enter_context(patched(owner, **{name: functools.partial(deferring, getattr(owner, name))}))
        yield
        for engine in engines:
            finish_writing(engine)
    if failures:
        raise failures[0]
