"""One record for each front end, and the questions that are asked of all of them together.

A folder may hold checkpoints of any front end, so code that looks at files asks here and names none.
"""

from __future__ import annotations

import copyreg
import re

from dist_tiedsave.format.rank_stamp import stamp_file
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.hosts.checkpointer import CHECKPOINTER, OUR_RNG_FILES
from dist_tiedsave.hosts.deepspeed import DEEPSPEED
from dist_tiedsave.hosts.other_tools import OTHER_TOOLS
from dist_tiedsave.hosts.record import FrontEnd, RngFiles, Role
from dist_tiedsave.hosts.trainer import TRAINER

__all__ = ["FRONT_ENDS", "OUR_RNG_FILES", "FrontEnd", "RngFiles", "Role"]

# Where two have the same prefix, a folder of such checkpoints is taken for the first one's.
FRONT_ENDS = [TRAINER, ACCELERATE, CHECKPOINTER, DEEPSPEED]

_TRAINING_STATE = (Role.OPTIMIZER, Role.SCHEDULER, Role.SCALER, Role.RNG, Role.LOADERS, Role.ENGINE)


def named(name: str) -> FrontEnd:
    """A front end that this process does not know, as of a later release, gets the default record."""
    known = (front_end for front_end in (*FRONT_ENDS, *OTHER_TOOLS) if front_end.name == name)
    return next(known, None) or FrontEnd(name, CHECKPOINTER.prefix)


# Records are compared with `is`, so one that is sent to another rank has to arrive as that rank's own.
copyreg.pickle(FrontEnd, lambda front_end: (named, (front_end.name,)))


def saved_through(state: RunState) -> FrontEnd:
    """The front end that wrote a checkpoint."""
    if state.front_end is None:  # release 0.1.0 had two front ends, and did not record which
        return ACCELERATE if state.only_model is None else TRAINER
    return named(state.front_end)


def has_role(name: str, *roles: Role) -> bool:
    """Whether any front end gives the file at this path inside a checkpoint one of `roles`."""
    return any(front_end.role_of(name) in roles for front_end in FRONT_ENDS)


def is_optimizer_file(name: str) -> bool:
    """People delete these from old checkpoints to get space back."""
    return has_role(name, Role.OPTIMIZER)


def is_training_file(name: str) -> bool:
    """Whether only a resume needs this file, so that `keep_state` deletes it."""
    return has_role(name, *_TRAINING_STATE)


def is_other_state(name: str) -> bool:
    """Whether this file is known to hold no weights, although its suffix may be that of a weights file."""
    roles = (Role.OPTIMIZER, Role.SCHEDULER, Role.SCALER, Role.RNG, Role.STOCK_LOADERS)
    return name in unread_files() or has_role(name, *roles)


def markers() -> list[str]:
    return [front_end.marker for front_end in FRONT_ENDS if front_end.marker]


def progress_files() -> list[str]:
    return [front_end.progress_file for front_end in FRONT_ENDS if front_end.progress_file]


def unread_files() -> list[str]:
    return [name for front_end in FRONT_ENDS for name in front_end.unread_files]


def optimizer_entries() -> list[str]:
    """One of these leads a stock load to the optimizer's state. Our portable checkpoints have none of them."""
    return list(dict.fromkeys(name for front_end in FRONT_ENDS for name in front_end.optimizer_entries))


def stock_rng_files() -> list[str]:
    """Rank 0's. A stock save writes one of these into every checkpoint to resume from, after the optimizer."""
    files = [front_end.rng for front_end in FRONT_ENDS if front_end.rng and front_end.has_stock_save]
    files = [rng for rng in files if rng is not OUR_RNG_FILES]
    return list(dict.fromkeys(rng.name(0, ranks) for rng in files for ranks in (1, 2)))


def late_files(rank: int) -> list[str]:
    """What a rank other than 0 may add to a folder after its commit."""
    files = [front_end.rng for front_end in FRONT_ENDS if front_end.rng and front_end.rng.may_come_late]
    return [stamp_file(rank), *(rng.name(rank, rank + 1) for rng in files)]


def is_late_file(name: str) -> bool:
    rank = re.search(r"[1-9]\d*", name)
    return rank is not None and name in late_files(int(rank[0]))
