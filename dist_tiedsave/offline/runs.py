"""A run's folder, which holds numbered checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.format.run_state import TRAINER_STATE
from dist_tiedsave.offline.summary import Resumes, summarize
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.series import OPTIMIZER_FILES, Series, lacks_optimizer

if TYPE_CHECKING:
    from dist_tiedsave.offline.verify import Verdict

# What `verify` finds in these keeps a resume from taking a checkpoint. A NaN among the weights, say, does not.
_STOPS_A_RESUME = ("missing file", "damaged file", "checksum", "stale files", "training state")


@dataclass(frozen=True)
class Listed:
    path: str
    bytes: int
    resumes: Resumes | None
    # Why it is damaged or unfinished, as far as sizes tell.
    fault: str | None


@dataclass(frozen=True)
class RunSummary:
    path: str
    checkpoints: list[Listed]


@dataclass(frozen=True)
class RunVerdict:
    path: str
    checkpoints: list[Verdict]
    would_resume: str | None


def series_at(path: Path) -> Series | None:
    """The numbered checkpoints in `path`, if it has any."""
    if not disk.is_folder(path):
        return None
    candidates = [
        Series(path, "checkpoint-", TRAINER_STATE),
        Series(path, "checkpoint_", "random_states_0.pkl"),
        Series(path / "checkpoints", "checkpoint_", "random_states_0.pkl"),
    ]
    return next((series for series in candidates if series.newest_first()), None)


def has_weights(path: Path) -> bool:
    """A run's folder has some where Trainer has saved the final model into it."""
    try:
        return bool(find_sources(path))
    except TiedSaveError:
        return False


def list_checkpoints(series: Series) -> list[Listed]:
    """Oldest first."""
    listed = []
    for checkpoint in reversed(series.newest_first()):
        fault, resumes = series.fault(checkpoint), None
        try:
            resumes = summarize(checkpoint).resumes if open_leniently(checkpoint).manifest else None
        except TiedSaveError as error:
            fault = fault or str(error)
        listed.append(Listed(str(checkpoint), _size(checkpoint), resumes, fault))
    return listed


def _size(checkpoint: Path) -> int:
    if not disk.in_bucket(checkpoint):
        return disk.size_under(checkpoint)
    with disk.one_look(checkpoint):
        return sum(disk.size_of(checkpoint / name) for name in disk.files_under(checkpoint))


def verify_run(path: Path, series: Series) -> RunVerdict:
    verdicts = {checkpoint: _verify_one(checkpoint, series) for checkpoint in reversed(series.newest_first())}
    chosen = next((c for c in series.in_order_of_choice() if _can_resume(c, verdicts[c], series)), None)
    return RunVerdict(str(path), list(verdicts.values()), None if chosen is None else str(chosen))


def _verify_one(checkpoint: Path, series: Series) -> Verdict:
    from dist_tiedsave.offline.verify import Verdict, verify  # it imports torch, which `inspect` does without

    try:
        verdict = verify(checkpoint)
        fault = None if verdict.findings else series.fault(checkpoint)
    except TiedSaveError as error:
        verdict, fault = Verdict(str(checkpoint), "unknown"), str(error)
    if fault:
        cause, remedy = "The save was cut short, or files were lost since.", "Use another checkpoint."
        verdict.findings.append(Finding("damaged file", (checkpoint.name,), fault, cause, remedy))
    return verdict


def _can_resume(checkpoint: Path, verdict: Verdict, series: Series) -> bool:
    if not open_leniently(checkpoint).has_run_state and not disk.exists(checkpoint / series.stock_marker):
        return False
    faults = [finding for finding in verdict.findings if finding.kind in _STOPS_A_RESUME]
    if lacks_optimizer(checkpoint):
        faults = [finding for finding in faults if not OPTIMIZER_FILES.fullmatch(finding.subjects[0])]
    return not faults
