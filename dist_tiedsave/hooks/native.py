"""Around the engines' own checkpoint code."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dist_tiedsave.compat.checkpoint_writers import finish_writing, writing_methods
from dist_tiedsave.engines.zero import engine_classes
from dist_tiedsave.hooks.handle import patched
from dist_tiedsave.hooks.pretrained import SavePretrained
from dist_tiedsave.storage.run_state import PLAIN


def engine_name(accelerator: Any) -> str:
    """The engine whose own files a native checkpoint holds."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return f"DeepSpeed ZeRO-{accelerator.state.deepspeed_plugin.zero_stage}"
    if kind == "FSDP":
        return "FSDP2" if accelerator.is_fsdp2 else "FSDP1"
    return PLAIN


@contextmanager
def stock_save_pretrained(model: torch.nn.Module) -> Iterator[None]:
    """Gives the models inside `model` their own save_pretrained back, for the length of one call."""
    with ExitStack() as stack:
        for module in model.modules():
            ours = vars(module).get("save_pretrained")
            if isinstance(ours, SavePretrained):
                stock = ours.replaced or functools.partial(type(module).save_pretrained, module)  # type: ignore[attr-defined]
                stack.enter_context(patched(module, save_pretrained=stock))
        yield


@contextmanager
def engines_writing(models: Sequence[Any]) -> Iterator[None]:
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

    writes: list[tuple[Any, str]] = [(torch, "save")]
    engines = [model for model in models if isinstance(model, engine_classes())]
    for engine in engines:
        writes += writing_methods(engine)
    with ExitStack() as stack:
        for owner, name in writes:
            stack.enter_context(patched(owner, **{name: functools.partial(deferring, getattr(owner, name))}))
        yield
        for engine in engines:
            finish_writing(engine)
    if failures:
        raise failures[0]
