"""The one line."""

from __future__ import annotations

import os
from collections.abc import Iterable

from accelerate import Accelerator
from torch import nn

from dist_tiedsave.compat import check_installed
from dist_tiedsave.compat.deepspeed import engine_classes
from dist_tiedsave.compat.lightning import is_lightnings
from dist_tiedsave.compat.trainer import is_trainer
from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.hooks import deepspeed
from dist_tiedsave.hooks.accelerate import registered
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.pretrained import take_over_save_pretrained
from dist_tiedsave.layouts import has_own_format
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.training.policy import Interval, OnCommit, Policy, Signals, checked_policy
from dist_tiedsave.training.save.saver import Saver
from dist_tiedsave.transfer.attempt import announce_start


def register(
    target: object,
    *,
    folder: str | os.PathLike[str] | None = None,
    every: Interval | None = None,
    signals: Signals | None = None,
    keep_state: int | None = None,
    keep_every: int | None = None,
    on_commit: OnCommit | None = None,
    fresh: Iterable[str] | None = None,
    strict: bool = True,
    native: bool = False,
    background: bool = False,
    trainable_only: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    writers: int | str = "auto",
    ties: str = "once",
    progress: bool | None = None,
) -> Handle:
    """Takes over the saving and loading of one Accelerator, Trainer, DeepSpeed engine or model.

    A model is one of transformers, PEFT, diffusers or sentence-transformers, or a module that has such inside it.
    Call it on every rank, before or after prepare(). It is not collective. A second call replaces the first.
    """
    options = Options(max_shard_size, ties, writers, trainable_only, timeout, progress)
    policy = checked_policy(
        every=every,
        signals=signals,
        keep_state=keep_state,
        keep_every=keep_every,
        on_commit=on_commit,
        fresh=fresh,
        strict=strict,
    )
    saver, parent = Saver(options, native, background, policy), None if folder is None else as_path(folder)
    check_installed()
    announce_start()
    if isinstance(target, Accelerator):
        return registered.take_over(target, saver, parent)
    if is_trainer(target):
        from dist_tiedsave.hooks.trainer import registered as trainer

        return trainer.take_over(target, saver, parent)
    if isinstance(target, nn.Module) and (parent is not None or policy != Policy(on_commit=on_commit)):
        raise UsageError(
            "folder, every, signals, keep_state, keep_every, fresh and strict are options for an Accelerator or a "
            "Trainer. To have them with a DeepSpeed engine or a model, give it to a Checkpointer."
        )
    if isinstance(target, engine_classes()):
        return deepspeed.take_over(target, saver)
    if isinstance(target, nn.Module) and any(map(has_own_format, target.modules())):
        if on_commit:
            raise UsageError("on_commit is called for checkpoints, and a model makes none. Give it to a Checkpointer.")
        handle = Handle(target)
        take_over_save_pretrained(handle, target, options)
        return handle
    if is_lightnings(target):
        raise UsageError(
            f"Lightning's {type(target).__name__} cannot be registered, because its strategies save in their own ways. "
            "Call save_model(model, path) on every rank, or turn one of its checkpoints into a from_pretrained folder "
            "with `dist-tiedsave consolidate`."
        )
    raise UsageError(
        "register takes an Accelerator, transformers' Trainer, a DeepSpeed engine or a transformers, diffusers or "
        f"sentence-transformers model, and got {type(target).__name__}. "
        "To save any other module, call save_model(model, path)."
    )
