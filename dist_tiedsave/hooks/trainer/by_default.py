"""The option `resume`: a call of train() that is given no checkpoint goes on from the newest, if there is one."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.hooks.trainer.resuming import open_for_next_train
from dist_tiedsave.hooks.trainer.shared import Hooked

# ms-swift adds such a folder to output_dir at each start.
_NAMED_BY_TIME = re.compile(r"v\d+-\d{8}-\d{6}")
# The folders into which this process has trained.
_used: set[Path] = set()


def open_newest(ours: Hooked, given: Any, trial: Any) -> None:
    """At the start of train(). Collective."""
    folder = ours.series().parent
    if not given and ours.shared.opened is None:
        if cause := _why_it_cannot_act(ours, folder, trial):
            raise UsageError(f"The option resume cannot act, because {cause}, or leave out resume.")
        open_for_next_train(ours, None)
    if ours.args.save_strategy != "no" or ours.saver.policy.has_triggers:
        _used.add(folder)


def _why_it_cannot_act(ours: Hooked, folder: Path, trial: Any) -> str | None:
    """Each ends with a remedy."""
    policy = ours.saver.policy
    if trial is not None:
        return "the trials of a search for hyperparameters differ. Train without a search"
    if folder in _used:
        return (
            f"train() is called a second time for {folder}, and nothing tells which call a checkpoint belongs to. "
            "Give each call its own output_dir and no common folder"
        )
    if _NAMED_BY_TIME.fullmatch(folder.name):
        return (
            f"{folder} is named by the time, and the next start would look in another folder. "
            "Set `add_version: false`, give the option folder"
        )
    if ours.args.save_only_model and policy.strict and "optimizer" not in policy.fresh:
        return "save_only_model leaves no optimizer state to go on from. Turn that off, give the option fresh optimizer"
    return None
