"""A run's numbered checkpoints: which there are, and in which order they were written."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import DamagedError, NoCheckpointError, TiedSaveError, UnsupportedError
from dist_tiedsave.core.names import ADAPTER_CONFIG
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.format.optimizer_record import GROUPS
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import FrontEnd, Role, is_optimizer_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, parse_run_state


@dataclass(frozen=True)
class Checkpoint:
    """A folder that holds training state, or did before it was damaged."""

    path: Path
    # None if stock code wrote it, or if its manifest cannot be read.
    state: RunState | None = None
    # When we wrote it, to the second.
    time: str | None = None
    is_unreadable: bool = False
    # Its optimizer state was deleted, or never saved.
    has_only_weights: bool = False

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def lineage(self) -> Lineage | None:
        return self.state.lineage if self.state else None

    @property
    def is_state_dropped(self) -> bool:
        return self.state is not None and self.state.thinned

    @property
    def is_non_finite(self) -> bool:
        return self.state is not None and bool(self.state.non_finite)

    def is_milestone(self, keep_every: int | None) -> bool:
        if not keep_every or self.is_non_finite:
            return False
        step = self.state.global_step if self.state else _step_in_stock(self.path)
        return step is not None and step % keep_every == 0

    def is_in(self, lineage: Lineage) -> bool:
        """Whether the run that has this lineage wrote it, or descends from it."""
        if self.lineage:
            return lineage.descends_from(self.lineage)
        return self.name in lineage.adopted and not self.is_unreadable


@dataclass(frozen=True)
class Series:
    """The numbered checkpoints that one front end keeps in a folder."""

    parent: Path
    front_end: FrontEnd

    @property
    def prefix(self) -> str:
        return self.front_end.prefix

    def path(self, number: int) -> Path:
        return self.parent / f"{self.prefix}{number}"

    def number(self, path: Path) -> int | None:
        found = re.fullmatch(rf"{re.escape(self.prefix)}(\d+)", path.name)
        return int(found[1]) if found and path.parent == self.parent else None

    def highest_first(self) -> list[Path]:
        """All folders that have such a name, whatever they hold."""
        with disk.cached_listing(self.parent):
            if not disk.is_folder(self.parent):
                return []
            entries = [self.parent / name for name in disk.names_in(self.parent)]
            found = [(n, path) for path in entries if (n := self.number(path)) is not None and disk.is_folder(path)]
        return [path for _, path in sorted(found, reverse=True)]

    def checkpoints(self, known: Mapping[Path, Checkpoint] | None = None) -> list[Checkpoint]:
        """The one that was written last comes first. Exports, unfinished saves and users' folders are left out.

        Those that are `known` are not read again.
        """
        found = disk.for_each(self.parent, lambda p: (known or {}).get(p) or checkpoint_at(p), self.highest_first())
        return last_written_first([checkpoint for checkpoint in found if checkpoint])

    def of_other_front_ends(self) -> list[Series]:
        return [other for other in all_series_in(self.parent) if other.path(0) != self.path(0)]

    def fault(self, path: Path) -> str | None:
        """Why a folder is damaged or unfinished, as far as sizes tell. A new save may take only such a one's place.

        A folder that is intact has no fault, even if it cannot be resumed from: an export, a checkpoint whose
        optimizer state the user deleted, or one of a later release.
        """
        try:
            folder = open_folder(path)
            check_intact(folder)
        except UnsupportedError:
            return None
        except DamagedError as error:
            return str(error)
        if folder.manifest or _is_stock_checkpoint(path) or self._is_stock_export(path):
            return None
        return f"{path} was never finished."

    def next_number(self, skipped: Collection[Path]) -> int:
        """One more than the highest number of an intact folder. `skipped` are those that a resume passed over."""
        for path in self.highest_first():
            # A resume also finds wrong checksums, which `fault` does not. They explain only a whole checkpoint's skip.
            if self.fault(path) is None and not (path in skipped and _is_whole_checkpoint(path)):
                return (self.number(path) or 0) + 1
        return 0

    def _is_stock_export(self, path: Path) -> bool:
        configs = ("config.json", ADAPTER_CONFIG)
        return not self.front_end.stock_writes_config and any(disk.exists(path / name) for name in configs)


def all_series_in(folder: Path) -> list[Series]:
    """Each way in which a front end may have numbered the checkpoints in a run's folder."""
    by_first_path: dict[Path, Series] = {}
    for front_end in hosts.FRONT_ENDS:
        for series in (Series(folder, front_end), Series(folder / front_end.subfolder, front_end)):
            by_first_path.setdefault(series.path(0), series)
    return list(by_first_path.values())


def checkpoint_at(path: Path) -> Checkpoint | None:
    """Returns None for an export, a save that was never finished, or a folder of the user's."""
    with disk.cached_listing(path):
        try:
            folder = open_folder(path)
            state = parse_run_state(folder)
        except NoCheckpointError:
            return None
        except TiedSaveError:
            return Checkpoint(path, is_unreadable=True) if disk.is_folder(path) else None
        if state and folder.manifest:
            has_only_weights = bool(state.only_model) or optimizer_was_deleted(folder)
            return Checkpoint(path, state, folder.manifest.written_by.time, has_only_weights=has_only_weights)
        if disk.exists(path / "optimizer" / GROUPS):
            return Checkpoint(path, is_unreadable=True)  # ours, which has lost its manifest
        if _is_stock_checkpoint(path):
            return Checkpoint(path, has_only_weights=not any(map(is_optimizer_file, disk.files_under(path))))
    return None


def last_written_first(highest_first: list[Checkpoint]) -> list[Checkpoint]:
    """The times of files are not used, since a copy changes them.

    checkpoints                                          come       in the order of
    with no lineage, and unknown to the newest with one  first      their manifests' times, or else their numbers
    with a lineage                                       next       `written`
    with no lineage, and there before the newest         last       as the first
    """
    recorded = [(c.lineage, c) for c in highest_first if c.lineage]
    recorded.sort(key=lambda pair: pair[0].written, reverse=True)
    unrecorded = [c for c in highest_first if not c.lineage]
    if all(c.time or c.is_unreadable for c in unrecorded):
        unrecorded.sort(key=lambda c: c.time or "~", reverse=True)
    earlier = recorded[0][0].unrecorded if recorded else []
    return [
        *(c for c in unrecorded if c.name not in earlier),
        *(c for _, c in recorded),
        *(c for c in unrecorded if c.name in earlier),
    ]


def of_all_front_ends(series: Series) -> list[Checkpoint]:
    """The numbered checkpoints in a run's folder, with the one that was written last first.

    Another front end's that have no lineage count only if this one has none, since nothing tells which are newer.
    """
    own = series.checkpoints()
    others = [checkpoint for other in series.of_other_front_ends() for checkpoint in other.checkpoints()]
    return last_written_first([*own, *(checkpoint for checkpoint in others if checkpoint.lineage or not own)])


def in_order_of_choice(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that a search tries. The ones that have lost their optimizer state come last."""
    usable = [c for c in checkpoints if not (c.is_state_dropped or c.is_non_finite)]
    return sorted(usable, key=lambda c: c.has_only_weights and not _saves_only_weights(c))


def _saves_only_weights(checkpoint: Checkpoint) -> bool:
    """A run with save_only_model has nothing better, so its checkpoints keep their place."""
    return checkpoint.state is not None and bool(checkpoint.state.only_model)


def _step_in_stock(path: Path) -> int | None:
    for front_end in hosts.FRONT_ENDS:
        if front_end.progress_file and disk.is_file(path / front_end.progress_file):
            with suppress(TiedSaveError):
                step = disk.read_json(path / front_end.progress_file).get("global_step")
                return step if type(step) is int else None
    return None


def _is_stock_checkpoint(path: Path) -> bool:
    return any(disk.glob(path, marker) for marker in hosts.markers())


def check_intact(folder: Folder) -> None:
    """Checks as far as sizes tell. Optimizer state that was deleted whole is no damage."""
    names = list(folder.manifest.files) if folder.manifest else []
    if optimizer_was_deleted(folder):
        names = [name for name in names if not is_optimizer_file(name)]
    folder.check_sizes(names)
    check_run_state(folder)


def check_run_state(folder: Folder) -> None:
    """Checks what a resume reads beside the tensors, in our checkpoint or in a stock one."""
    if read_run_state(folder) is not None or not disk.is_folder(folder.path):
        return
    names = disk.names_in(folder.path)
    for front_end in hosts.FRONT_ENDS:
        # An export has no RNG files, and may have a count of steps that belongs to no checkpoint.
        if any(front_end.role_of(name) is Role.RNG for name in names):
            check_progress_file(folder, front_end)


def read_run_state(folder: Folder) -> RunState | None:
    """As `parse_run_state`, and checks that the front end's own count of steps belongs to it."""
    state = parse_run_state(folder)
    if state:
        check_progress_file(folder, hosts.saved_through(state), state.global_step)
    return state


def check_progress_file(folder: Folder, front_end: FrontEnd, step: int | None = None) -> None:
    """People edit this file, so it has no checksum. It must only be of the step that the weights are of.

    Where the manifest does not record the step, the name of the folder does.
    """
    if front_end.progress_file is None:
        return
    path = folder.locate(front_end.progress_file)
    found = disk.read_json(path).get("global_step")
    if type(found) is not int:
        raise DamagedError(f"{path} has no global_step. Restore it from a copy, or use an earlier checkpoint.")
    if step is None:
        step = Series(folder.path.parent, front_end).number(folder.path)
    if step is not None and found != step:
        raise DamagedError(
            f"{path} is of step {found}, and the checkpoint is of step {step}. Restore it from a copy, "
            "or use an earlier checkpoint."
        )


def optimizer_was_deleted(folder: Folder) -> bool:
    """Whether all of the optimizer state is gone. The loss of only some of it is damage."""
    listed = folder.manifest.files if folder.manifest else {}
    names = [name for name in listed if is_optimizer_file(name)]
    with disk.cached_listing(folder.path):
        return bool(names) and not any(disk.lexists(folder.locate(name)) for name in names)


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Our checkpoints in a run's folder, whatever their names. A front end may keep them a level down."""
    subfolders = sorted({front_end.subfolder for front_end in hosts.FRONT_ENDS})
    manifests = [path for name in subfolders for path in disk.glob(folder, posixpath.join(name, "*", MANIFEST))]
    found = (checkpoint_at(path.parent) for path in manifests)
    return [checkpoint for checkpoint in found if checkpoint and checkpoint.state]


def _is_whole_checkpoint(path: Path) -> bool:
    with suppress(TiedSaveError):
        folder = open_folder(path)
        folder.check_sizes()
        return folder.has_run_state
    return False
