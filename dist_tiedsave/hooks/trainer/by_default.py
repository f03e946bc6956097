"""The option `resume`: a call of train() that is given no checkpoint goes on from the newest, if there is one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.hooks.handle import Handle
from dist_tiedsave.hooks.trainer.subclass import hooked

# ms-swift adds such a folder to output_dir at each start.
_NAMED_BY_TIME = re.compile(r"v\d+-\d{8}-\d{6}")
# The folders into which this process has trained.
_used: set[Path] = set()


def resume_by_default(trainer: Any, handle: Handle) -> None:
    handle.patch(trainer, "train", _Train(trainer, handle))


@dataclass(eq=False)
class _Train:
    trainer: Any
    handle: Handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ours = hooked(self.trainer)
        folder, given = ours.series().parent, args[0] if args else kwargs.get("resume_from_checkpoint")
        if not given and ours.shared.opened is None:
            _check_folder(folder, is_trial=kwargs.get("trial") is not None)
            self.handle.resume()
        if ours.args.save_strategy != "no" or ours.saver.policy.has_triggers:
            _used.add(folder)
        return type(self.trainer).train(self.trainer, *args, **kwargs)


def _check_folder(folder: Path, *, is_trial: bool) -> None:
    if is_trial:
        raise UsageError("resume cannot act in a search for hyperparameters, whose trials differ. Leave it out.")
    if folder in _used:
        raise UsageError(
            f"resume cannot act, because train() is called a second time for {folder}, and nothing tells which call "
            "a checkpoint belongs to. Give each call its own output_dir, or leave out resume."
        )
    if _NAMED_BY_TIME.fullmatch(folder.name):
        raise UsageError(
            f"resume cannot act, because {folder} is named by the time, and the next start would look in another "
            "folder. Set `add_version: false`, or give the checkpoints a folder of their own with the option folder."
        )
