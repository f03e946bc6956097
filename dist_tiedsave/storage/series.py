"""A run's numbered checkpoints: which are complete, and which may go."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.storage.disk import files_under
from dist_tiedsave.storage.folder import STAGING, open_folder
from dist_tiedsave.storage.manifest import MANIFEST

# What ranks other than 0 add to a folder outside its commit.
RANK_FILES = re.compile(r"random_states_[1-9]\d*\.pkl|tiedsave\.rank[1-9]\d*\.json")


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
        entries = self.parent.iterdir() if self.parent.is_dir() else ()
        found = [(number, path) for path in entries if (number := self.number(path)) is not None and path.is_dir()]
        return [path for _, path in sorted(found, reverse=True)]

    def fault(self, path: Path) -> str | None:
        """Why a folder is not a complete checkpoint, as far as sizes tell."""
        try:
            folder = open_folder(path)
            folder.check_sizes()
        except DamagedError as error:
            return str(error)
        if (folder.manifest and folder.manifest.state) or (path / self.stock_marker).exists():
            return None
        return f"{path} was never finished."

    def next_number(self, skipped: Collection[Path]) -> int:
        """One more than the highest number of a complete checkpoint."""
        complete = (path for path in self.newest_first() if path not in skipped and self.fault(path) is None)
        return next((int(self.number(path) or 0) + 1 for path in complete), 0)

    def prune(self, current: Path, limit: int | None, spare: Collection[Path], tick: Callable[[], None]) -> None:
        """After `current` is committed: clears dead saves, and keeps `limit` checkpoints, `spare` among them."""
        now = self.number(current) or 0
        others = [path for path in self.newest_first() if path != current and path not in spare]
        # Higher numbers are from a run that was abandoned, so they go before any older one.
        others.sort(key=lambda path: (self.number(path) or 0) > now)
        room = (limit or 0) - len({current, *spare})
        for path in others:
            older = (self.number(path) or 0) < now
            if _is_debris(path):
                # A higher number may be a save that another rank has already begun.
                if older:
                    _delete(path, tick)
            elif limit and room > 0 and self.fault(path) is None:
                room -= 1
            elif limit:
                logger.info("Deleting %s to keep %d checkpoints.", path, limit)
                _delete(path, tick)


def _is_debris(path: Path) -> bool:
    try:
        only_ours = all(e.name.startswith(STAGING) or RANK_FILES.fullmatch(e.name) for e in path.iterdir())
        return only_ours and open_folder(path).manifest is None
    except DamagedError:
        return False


def _delete(path: Path, tick: Callable[[], None]) -> None:
    """Our manifest goes last, so that a half-deleted folder is seen to be damaged and not taken for stock."""
    if path.is_symlink():
        path.unlink()
        return
    for name in sorted(files_under(path), key=lambda name: name.endswith(MANIFEST)):
        (path / name).unlink(missing_ok=True)
        tick()
    # Under DDP a slower rank may still be adding its RNG file. The next save clears that.
    shutil.rmtree(path, ignore_errors=True)
