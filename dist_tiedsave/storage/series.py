"""A run's numbered checkpoints: which are complete, and which may go."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.format.run_state import TRAINER_STATE
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.storage.records import check_trainer_state, parse_run_state, read_run_state
from dist_tiedsave.storage.staged import IN_PLACE, RANK_FILES, STAGING, files_of_unfinished_save, read_commit
from dist_tiedsave.storage.store import store_for

# Ours, the optimizer's own, FSDP's and DeepSpeed's. People delete these from old checkpoints to get space back.
OPTIMIZER_FILES = re.compile(r"optimizer(_\d+)?(/.*|\.pt|\.bin)|.*_optim_states\.pt")


@dataclass(frozen=True)
class Series:
    parent: Path
    prefix: str
    # The file that a stock save writes last: a folder with no manifest is complete if it has this.
    stock_marker: str

    def path(self, number: int) -> Path:
        return self.parent / f"{self.prefix}{number}"

    def number(self, path: Path) -> int | None:
        found = re.fullmatch(rf"{re.escape(self.prefix)}(\d+)", path.name)
        return int(found[1]) if found and path.parent == self.parent else None

    def newest_first(self) -> list[Path]:
        with disk.one_look(self.parent):
            if not disk.is_folder(self.parent):
                return []
            entries = [self.parent / name for name in disk.names_in(self.parent)]
            found = [(n, path) for path in entries if (n := self.number(path)) is not None and disk.is_folder(path)]
        return [path for _, path in sorted(found, reverse=True)]

    def is_empty(self) -> bool:
        """Whether there is nothing but what dead saves have left."""
        return all(map(_is_debris, self.newest_first()))

    def in_order_of_choice(self) -> list[Path]:
        """As a resume tries them. Those whose optimizer state was deleted come last, and thinned ones not at all."""
        paths = [path for path in self.newest_first() if not _is_thinned(path)]
        return sorted(paths, key=lacks_optimizer)

    def thinned(self) -> list[Path]:
        return [path for path in self.newest_first() if _is_thinned(path)]

    def sound_after(self, number: int) -> list[Path]:
        """Our checkpoints with a higher number, which a resume would take before that one."""
        later = [path for path in self.newest_first() if (self.number(path) or 0) > number]
        return [path for path in later if _is_whole_checkpoint(path) and not _is_thinned(path)]

    def fault(self, path: Path) -> str | None:
        """Why a folder is damaged or unfinished, as far as sizes tell. A new save may take only such a one's place.

        A folder that is sound has no fault, even if it cannot be resumed from: an export, a checkpoint whose
        optimizer state the user deleted, or one of a later release.
        """
        try:
            folder = open_folder(path)
            names = list(folder.manifest.files) if folder.manifest else []
            if optimizer_was_deleted(folder):
                names = [name for name in names if not OPTIMIZER_FILES.fullmatch(name)]
            folder.check_sizes(names)
            check_run_state(folder)
        except UnsupportedError:
            return None
        except DamagedError as error:
            return str(error)
        if folder.manifest or disk.exists(path / self.stock_marker) or self._is_stock_export(path):
            return None
        return f"{path} was never finished."

    def next_number(self, skipped: Collection[Path]) -> int:
        """One more than the highest number of a sound folder. `skipped` are those that a resume passed over."""
        for path in self.newest_first():
            # A resume also finds wrong checksums, which `fault` does not. They explain only a whole checkpoint's skip.
            if self.fault(path) is None and not (path in skipped and _is_whole_checkpoint(path)):
                return (self.number(path) or 0) + 1
        return 0

    def prune(self, current: Path, limit: int | None, keep: Collection[Path], tick: Callable[[], None]) -> None:
        """After `current` is committed: clears dead saves, and keeps `limit` folders, `keep` among them."""
        others = []
        for path in self.newest_first():
            if path == current or path in keep:
                continue
            if not _is_debris(path):
                others.append(path)
            elif (self.number(path) or 0) < (self.number(current) or 0):
                _delete(path, tick)  # a higher number may be a save that another rank has already begun
        if not limit:
            return
        if self.stock_marker == MANIFEST:
            # No stock code saves into this series, so a folder that is not our checkpoint is the user's.
            others = [path for path in others if _was_our_checkpoint(path)]
        # Each front end's own order, which differs after a rerun: Accelerate goes by number, and Trainer by age.
        if self._is_trainers:
            others.sort(key=_saved_at, reverse=True)
        room = max(0, limit - len({current, *keep}))
        for path in others[room:]:
            logger.info("Deleting %s to keep %d checkpoints.", path, limit)
            _delete(path, tick)

    @property
    def _is_trainers(self) -> bool:
        return self.stock_marker == TRAINER_STATE

    def _is_stock_export(self, path: Path) -> bool:
        """Stock Accelerate writes no config into a checkpoint. Trainer does, so there one proves nothing."""
        configs = ("config.json", "adapter_config.json")
        return not self._is_trainers and any(disk.exists(path / name) for name in configs)


def check_run_state(folder: Folder) -> None:
    """Checks what a resume reads beside the tensors, in our checkpoint or in a stock Trainer's."""
    if read_run_state(folder) is None and disk.glob(folder.path, "rng_state*.pth"):
        check_trainer_state(folder, None)


def optimizer_was_deleted(folder: Folder) -> bool:
    """Whether all of the optimizer state is gone. The loss of only some of it is damage."""
    listed = folder.manifest.files if folder.manifest else {}
    names = [name for name in listed if OPTIMIZER_FILES.fullmatch(name)]
    with disk.one_look(folder.path):
        return bool(names) and not any(disk.lexists(folder.locate(name)) for name in names)


def lacks_optimizer(path: Path) -> bool:
    with suppress(DamagedError):
        return optimizer_was_deleted(open_folder(path))
    return False


def _is_thinned(path: Path) -> bool:
    with suppress(TiedSaveError):
        state = parse_run_state(open_folder(path))
        return state is not None and state.thinned
    return False


def checkpoints_in(folder: Path) -> list[Path]:
    """Our checkpoints in a run's folder, however its front end names them. Accelerate keeps them a level down."""
    manifests = [*disk.glob(folder, f"*/{MANIFEST}"), *disk.glob(folder, f"checkpoints/*/{MANIFEST}")]
    return [path.parent for path in manifests if _was_our_checkpoint(path.parent)]


def _was_our_checkpoint(path: Path) -> bool:
    """Whether its manifest says so, whatever has become of its files."""
    with suppress(TiedSaveError):
        return open_folder(path).has_run_state
    return False


def _is_whole_checkpoint(path: Path) -> bool:
    with suppress(TiedSaveError):
        folder = open_folder(path)
        folder.check_sizes()
        return folder.has_run_state
    return False


def _saved_at(path: Path) -> tuple[int, int]:
    """The second of the save, and a tie-break. A folder's own time is the last resort, since a copy changes it."""
    with suppress(TiedSaveError, OSError, ValueError):
        manifest = open_folder(path).manifest
        if manifest and manifest.written_by.time:
            second = datetime.fromisoformat(manifest.written_by.time).timestamp()
            # Thinning writes the manifest again, and leaves the weights.
            return int(second), min(disk.status(path / name).mtime_ns for name in _lasting_files(path, manifest))
    return disk.status(path).mtime_ns // 10**9, 0


def _lasting_files(path: Path, manifest: Manifest) -> list[str]:
    weights = [record.files[0] for stem, record in manifest.sets.items() if not OPTIMIZER_FILES.fullmatch(stem)]
    return [MANIFEST, *(name for name in weights if disk.exists(path / name))]


def _is_debris(path: Path) -> bool:
    names = disk.names_in(path)
    if MANIFEST in names:
        return False
    only_ours = all(name.startswith(STAGING) or RANK_FILES.fullmatch(name) for name in names)
    with suppress(TiedSaveError):
        return (only_ours or files_of_unfinished_save(path) is not None) and read_commit(path) is None
    return False


def _delete(path: Path, tick: Callable[[], None]) -> None:
    """Our manifest goes last, so that a half-deleted folder is seen to be damaged and not taken for stock."""
    if disk.is_link(path):
        disk.delete(path)
        return

    def delete(name: str) -> None:
        disk.delete(path / name)
        tick()

    names = disk.files_under(path)
    records = [name for name in names if name.endswith(MANIFEST) or name.startswith(f"{STAGING}/{IN_PLACE}")]
    disk.for_each(path, delete, [name for name in names if name not in records])
    disk.for_each(path, delete, records)
    # Under DDP a slower rank may still be adding its RNG file. The next save clears that.
    store_for(path).delete_tree(path, ignore_errors=True)
