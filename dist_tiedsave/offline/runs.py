"""A run's folder, which holds numbered checkpoints."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.patches import patched
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.offline.summary import Resumes, summarize
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.series import Series, all_series_in, of_all_front_ends

if TYPE_CHECKING:
    from dist_tiedsave.offline.verify import Verdict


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
    # Why a resume refuses the checkpoint that it finds, and the way on. `would_resume` is then None.
    would_refuse: str | None = None


def series_at(path: Path) -> Series | None:
    """The numbered checkpoints in `path`, if it has any."""
    if not disk.is_folder(path):
        return None
    candidates = [series for series in all_series_in(path) if series.front_end.searches]
    return next((series for series in candidates if series.highest_first()), None)


def has_weights(path: Path) -> bool:
    """A run's folder has some where Trainer has saved the final model into it."""
    try:
        return bool(find_sources(path))
    except TiedSaveError:
        return False


def list_checkpoints(series: Series) -> list[Listed]:
    listed = []
    for checkpoint in _oldest_first(series):
        fault, resumes = series.fault(checkpoint), None
        try:
            resumes = summarize(checkpoint).resumes if open_leniently(checkpoint).manifest else None
        except TiedSaveError as error:
            fault = fault or str(error)
        listed.append(Listed(str(checkpoint), disk.total_size(checkpoint), resumes, fault))
    return listed


def _oldest_first(series: Series) -> list[Path]:
    """The checkpoints in the order in which they were written, and then any other folders that have such names."""
    checkpoints = [checkpoint.path for checkpoint in reversed(of_all_front_ends(series))]
    return checkpoints + [path for path in reversed(series.highest_first()) if path not in checkpoints]


def verify_run(path: Path, series: Series) -> RunVerdict:
    verdicts = [_verify_one(checkpoint, series) for checkpoint in _oldest_first(series)]
    return RunVerdict(str(path), verdicts, *_ask_the_resume(series))


def _ask_the_resume(series: Series) -> tuple[str | None, str | None]:
    """The checkpoint that it takes, or else why it refuses one. The findings already say what it would warn of."""
    from dist_tiedsave.foreign.stock_load import AS_SAVED
    from dist_tiedsave.foreign.stock_optimizer import why_no_optimizer_as_saved
    from dist_tiedsave.training.resume.decisions import why_weights_only
    from dist_tiedsave.training.resume.phases import Resume
    from dist_tiedsave.transfer.team import Team

    with patched(logger, disabled=True), suppress(TiedSaveError), Resume.open(Team(), series, None, AS_SAVED) as resume:
        if resume.state:
            cause = why_weights_only(resume.state, optimizer_deleted=resume.found.optimizer_deleted)
        else:
            cause = why_no_optimizer_as_saved(resume.path, series.front_end)
        if cause is None:
            return str(resume.path), None
        return None, f"{resume.path} {cause}. To go on from its weights, give {series.front_end.without_optimizer}."
    return None, None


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
