"""What the rest of the package may know of a front end."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dist_tiedsave.core.names import numbered


class Role(enum.Enum):
    """What a file in a checkpoint is for."""

    OPTIMIZER = enum.auto()
    SCHEDULER = enum.auto()
    SCALER = enum.auto()
    RNG = enum.auto()
    # The state of data loaders, as we save it and as the stock save does.
    LOADERS = enum.auto()
    STOCK_LOADERS = enum.auto()
    # DeepSpeed's or FSDP's own checkpoint, beside the weights that `from_pretrained` reads.
    ENGINE = enum.auto()
    # Anything else that a later save into the same folder makes obsolete. `keep_state` leaves these.
    OTHER = enum.auto()


@dataclass(frozen=True)
class RngFiles:
    """The files in which each rank keeps its random number generators."""

    # The file's name, from the rank and the number of ranks.
    name: Callable[[int, int], str]
    # The entries that hold Python's, numpy's and torch's generator.
    keys: tuple[str, str, str]
    # The entry that holds CUDA's.
    cuda_key: str
    # Whether ranks other than 0 may add their files after the commit.
    may_come_late: bool = False


@dataclass(frozen=True, eq=False)
class FrontEnd:
    """What a script saves through. The defaults describe one for which we write every file ourselves."""

    # As the manifest records it.
    name: str
    # Its numbered checkpoints are `<prefix><number>`, in the run's folder or else in `subfolder` of that.
    prefix: str
    subfolder: str = ""
    # Whether a resume searches those. DeepSpeed is told a tag instead.
    searches: bool = True
    # Its framework's logger, whose level says how much the user wants to read. The default is Python's root.
    logger: str = ""

    # The files that it writes, as a regular expression for each role. A folder's name ends with a slash.
    files: Mapping[Role, str] = field(default_factory=dict)
    rng: RngFiles | None = None
    scheduler_suffix: str = ".bin"
    # A JSON file with `global_step` and `epoch`. People edit it, so it has no checksum.
    progress_file: str | None = None
    # Files that no resume reads.
    unread_files: tuple[str, ...] = ()

    # Whether its framework has a save of its own, which the fallbacks can call. Such a save pickles what it is given.
    has_stock_save: bool = False
    # The file that the stock save writes last, as a glob. A folder without our manifest is complete if it has this.
    marker: str | None = None
    # The files by which the stock load finds the optimizer's state.
    optimizer_entries: tuple[str, ...] = ()
    # The roles of the files that the stock load does without, if they are absent.
    optional_roles: frozenset[Role] = frozenset()
    # Whether the stock save writes a config.json. If not, a folder that has one is an export.
    stock_writes_config: bool = False
    # Whether the stock save keeps the script's other stateful objects, in pickles of its own.
    stock_saves_objects: bool = False
    # Whether a script has to give it an optimizer, so that a checkpoint without one has lost it.
    needs_optimizer: bool = False
    # Whether it has an option to save the weights alone as a checkpoint, as Trainer's `save_only_model`.
    can_save_only_model: bool = False
    # Whether the stock load unpickles the script's objects with weights_only=False, so that we have to as well.
    unpickles_objects_in_full: bool = False

    # Whether the script can give it `fresh=`.
    takes_fresh: bool = True
    # For messages: how a script goes on without the saved optimizer state or schedulers, or with an inexact result.
    without_optimizer: str = 'fresh=["optimizer"]'
    without_scheduler: str = 'fresh=["scheduler"]'
    not_strict: str = "strict=False"
    # Whether the script names its stateful objects, so that it can be told of one that it lacks.
    names_objects: bool = False
    # After a save at an epoch's last batch: whether training goes on with the next epoch, or first ends this one.
    skips_ended_epoch: bool = False

    def scheduler_file(self, index: int) -> str:
        return numbered("scheduler", index) + self.scheduler_suffix

    def role_of(self, name: str) -> Role | None:
        """The role of a file, given by its path inside a checkpoint. A file in a folder has that folder's role."""
        folder, slash, _ = name.partition("/")
        for role, pattern in self.files.items():
            if re.fullmatch(pattern, name) or (slash and re.fullmatch(pattern, folder + slash)):
                return role
        return None

    def stock_writes(self, entry: str) -> bool:
        """Whether the stock save writes a file or a folder of this name at the root of a checkpoint."""
        if not self.has_stock_save or "/" in entry:
            return False
        return bool(self.role_of(entry) or self.role_of(f"{entry}/"))
