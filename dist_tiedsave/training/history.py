"""What a live run descends from, and the lineage that its next checkpoint records."""

from __future__ import annotations

import time
import uuid
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.storage import local
from dist_tiedsave.storage.series import Checkpoint, Series, of_all_front_ends

# A lineage names this many earlier runs. What older ones wrote is never pruned.
_MOST_ANCESTORS = 1000
# Stands for the folder of a run that has none. A real one is absolute.
NO_FOLDER = Path()


@dataclass(frozen=True)
class Origin:
    """What a run inherits from the checkpoint that it resumes. A new run has the defaults."""

    name: str | None = None
    ancestors: dict[str, int] = field(default_factory=dict)
    # The checkpoints with no lineage that it descends from.
    adopted: frozenset[Path] = frozenset()
    # Each `fresh=` that has been applied already. A run in another folder inherits none.
    fresh: tuple[frozenset[str], ...] = ()


def origin_of(path: Path, lineage: Lineage | None, series: Series) -> Origin:
    """Of a run that resumes from `path`. If that has no lineage, it descends from all older ones that have none."""
    given = path
    if series.number(path) is None:
        path = local.resolved(path)  # it may be a link such as `last`
    folder = local.resolved(path.parent)
    if lineage:
        ancestors = dict([*lineage.ancestors.items(), (lineage.run, lineage.written)][-_MOST_ANCESTORS:])
        # A script that names each checkpoint has no folder, and may be the requeued job of any.
        is_own = series.parent == NO_FOLDER or local.resolved(series.parent) in (folder, local.resolved(given.parent))
        fresh = tuple(map(frozenset, lineage.fresh)) if is_own else ()
        return Origin(path.name, ancestors, frozenset(folder / name for name in lineage.adopted), fresh)
    if folder != local.resolved(series.parent):
        return Origin(path.name)
    names = [checkpoint.name for checkpoint in series.checkpoints() if not checkpoint.lineage]
    older = names[names.index(path.name) :] if path.name in names else []
    return Origin(path.name, adopted=frozenset(folder / name for name in older))


class History:
    """It belongs to a model, so that a second Checkpointer or a second `register` goes on with the same run."""

    def __init__(self) -> None:
        self._clock = 0
        self.begin(Origin())

    def begin(self, origin: Origin) -> None:
        """At a start, and at each resume: what the process wrote before then may have been abandoned."""
        self._run, self._origin = uuid.uuid4().hex[:16], origin
        self._clock = max([self._clock, *origin.ancestors.values()])
        # For each folder that the run has saved to: the checkpoints with no lineage that it found there.
        self._unrecorded: dict[Path, list[str]] = {}
        # The same for who saved last, and under which number.
        self._last_saves: dict[Path, tuple[str, int]] = {}

    def note_fresh(self, fresh: frozenset[str]) -> None:
        """The run has begun with these parts as the script built them."""
        if fresh and fresh not in self._origin.fresh:
            self._origin = replace(self._origin, fresh=(*self._origin.fresh, fresh))

    def next_lineage(self, path: Path, series: Series | None, saver_id: str) -> Lineage:
        """For the checkpoint at `path`, which may be one of `series`."""
        if series is None:
            return self._lineage(None)
        folder, number = local.resolved(series.parent), series.number(path) or 0
        last_saver, last_number = self._last_saves.get(folder, (saver_id, number))
        if saver_id != last_saver and number < last_number:
            self.begin(Origin())  # the script has started again with the same model
        self._last_saves[folder] = saver_id, number
        if folder not in self._unrecorded:
            self._enter(folder, of_all_front_ends(series), path)
        return self._lineage(folder)

    def _enter(self, folder: Path, found: list[Checkpoint], path: Path) -> None:
        self._clock = max([self._clock, *(checkpoint.lineage.written for checkpoint in found if checkpoint.lineage)])
        self._unrecorded[folder] = [checkpoint.name for checkpoint in found if not checkpoint.lineage]
        own = self._lineage(folder)
        if others := [c.name for c in found if not c.is_in(own) and c.path != path and not c.is_unreadable]:
            warn_once(
                f"{path.parent} has checkpoints that this run does not descend from: {abbreviate(others, 4)}. They are "
                "not pruned, and a resume takes this run's before them. Delete them if you no longer need them."
            )

    def _lineage(self, folder: Path | None) -> Lineage:
        self._clock = max(time.time_ns() // 1000, self._clock + 1)
        origin, unrecorded, adopted = self._origin, [], []
        if folder:
            unrecorded = self._unrecorded[folder]
            adopted = [name for name in unrecorded if folder / name in origin.adopted]
        fresh = [sorted(names) for names in origin.fresh]
        return Lineage(self._run, self._clock, origin.name, origin.ancestors, unrecorded, adopted, fresh)


_by_model: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


def history_of(model: nn.Module) -> History:
    """`model` has no wrapper."""
    return _by_model.setdefault(model, History())
