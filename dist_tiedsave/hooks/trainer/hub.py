"""Keeps the hub's token out of the files, and a stale manifest out of what Trainer pushes."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dist_tiedsave.core.patches import patched
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.storage import disk, stock
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.resume_copy import files_of

# The second is transformers 4's older name for the first.
_TOKENS = ("hub_token", "push_to_hub_token")
SAVING_METHODS = ("save_model", "_save", "_save_checkpoint", "_push_from_checkpoint")
# Stock pushes these sets of a checkpoint.
_PUSHED = ("model", "adapter_model")


def pickled_without_token(arguments: Any) -> AbstractContextManager[None]:
    """Inside, a pickle of the TrainingArguments has no token, whoever makes it. The live ones keep theirs."""
    stock_state = getattr(arguments, "__getstate__", lambda: vars(arguments))

    def state() -> dict[str, Any]:
        values = {name: value for name, value in stock_state().items() if name != "__getstate__"}
        return values | {name: None for name in _TOKENS if name in values}

    return patched(arguments, __getstate__=state)


def without_token(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a Trainer's method that saves. It goes outside a subclass's code, which may pickle the arguments too."""

    @functools.wraps(method)
    def wrapped(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with pickled_without_token(trainer.args):
            return method(trainer, *args, **kwargs)

    return wrapped


def renew_manifest(output_dir: Path, checkpoint: Path) -> None:
    """Before stock copies the checkpoint's weights to `output_dir`, and pushes that folder.

    An earlier export's manifest may be there, or in the repository. Only a new one replaces both.
    """
    old, source = open_leniently(output_dir).manifest, open_leniently(checkpoint).manifest
    if source is None or (old and old.state is not None):
        return
    stems = [stem for stem in _PUSHED if stem in source.sets]
    files = {name: source.files[name] for name in files_of(source, stems)}
    new = Manifest(uuid.uuid4().hex, {stem: source.sets[stem] for stem in stems}, files, written_by=source.written_by)
    disk.replace_file(output_dir / MANIFEST, new.encode())
    if old:
        for name in stock.superseded(old, files):
            disk.delete(output_dir / name)
