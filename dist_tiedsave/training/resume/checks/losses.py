"""Refuses a checkpoint that lacks what the run needs to go on exactly, unless the script does without it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dist_tiedsave.core.errors import MismatchError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.training.resume.decisions import Outcome, outcome_of_loss, why_weights_only
from dist_tiedsave.training.resume.parts import Parts
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run


@dataclass(frozen=True)
class _Loss:
    # Words that follow the checkpoint's path, and what going on would mean.
    cause: str
    cost: str
    # What to do for an exact resume, and the option that accepts the cost.
    remedy: str
    option: str
    is_left_out: bool


def check_losses(found: Resumable, run: Run, parts: Parts, files: Path, *, say: bool) -> None:
    nearest = []
    for loss in _losses(found, run, parts, files):
        outcome = outcome_of_loss(is_left_out=loss.is_left_out, strict=run.strict)
        if outcome is Outcome.REFUSED:
            raise MismatchError(
                f"{found.path} {loss.cause}. Nothing was loaded. {loss.remedy}, or give {loss.option}, "
                f"with which {loss.cost}."
            )
        if outcome is Outcome.NEAREST:
            nearest.append(loss)
    if say:
        for loss in nearest:
            logger.warning("%s %s: %s.", found.path, loss.cause, loss.cost)
        if found.weights_only and found.lacks_schedulers and "optimizer" in run.fresh and not nearest:
            logger.warning("%s has no state of a scheduler either, so any schedule starts anew.", found.path)


def _losses(found: Resumable, run: Run, parts: Parts, files: Path) -> Iterator[_Loss]:
    front_end, whole = run.front_end, "Resume from a whole checkpoint"
    if cause := why_weights_only(found.state, optimizer_deleted=found.optimizer_deleted):
        keeps_schedule = run.strict and not found.lacks_schedulers
        cost = "the optimizer starts anew" if keeps_schedule else "the optimizer and scheduler start anew"
        remedy = whole
        if found.state and found.optimizer_deleted and not found.state.thinned:
            remedy = "If it is a copy, copy its subfolders too. Otherwise resume from a whole checkpoint"
        yield _Loss(cause, cost, remedy, front_end.without_optimizer, parts.leaves_out_optimizers(run))
    elif found.lacks_schedulers:
        cause, cost = "has had its scheduler's state deleted", "the schedule starts anew"
        yield _Loss(cause, cost, whole, front_end.without_scheduler, parts.leaves_out_schedulers(run))
    if parts.step and found.has_uncounted_steps(files):
        cause, cost = "does not tell how many steps were done", "the steps and the data start from 0"
        yield _Loss(cause, cost, "Load it as the script that saved it would", 'fresh=["data"]', "data" in run.fresh)
    if renamed := [r for r in run.renamed if not run.fresh & {r.name, r.kind}]:
        cause = f"has no state under the names {abbreviate(r.name for r in renamed)}"
        cost = "by their order " + abbreviate(f"{r.name} gets that of {r.saved_name}" for r in renamed)
        remedy = f"Use the names that it has in state=, which are {abbreviate(r.saved_name for r in renamed)}"
        yield _Loss(cause, cost, remedy, front_end.not_strict, is_left_out=False)
