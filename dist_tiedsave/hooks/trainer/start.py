"""Decides where in the data a call of train() begins, and refuses a resume that would not be exact.

the checkpoint         the loader                         begins at
records a place        is one that we follow              that place
records none           is one that we follow              the place that follows from the step and the saved batches
is any                 is one that only Trainer can skip  Trainer's place, if the global batch size has not changed
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.format.data_record import DataRecord, PacingRecord
from dist_tiedsave.hooks.trainer import stock_place
from dist_tiedsave.hooks.trainer.shared import Hooked
from dist_tiedsave.hooks.trainer.stock_place import Batching, Progress
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.data.saved_places import saved_places
from dist_tiedsave.training.resume.phases import Resume
from dist_tiedsave.training.run import Run


@dataclass(frozen=True)
class Start:
    """Where a call of train() begins."""

    step: int
    place: Place
    is_recorded: bool = False
    # That of the run which saved the checkpoint.
    pacing: PacingRecord | None = None


def agreed_start(ours: Hooked, follower: Follower | None) -> Start:
    """One rank's refusal is raised on all."""
    resuming, anew = ours.shared.resuming, Place(DataRecord("train"))
    if resuming is None:
        return Start(0, anew)
    resume, run = resuming.resume, replace(ours.run(weights_only=True), loaders=[follower] if follower else [])
    with ours.saver.loading("resume_from_checkpoint", resume.path) as team:
        saved = team.lead(lambda: stock_place.read_trainers_progress(resume.files, ours.trainer))
        # A checkpoint with pacing and no place is of a subclass that trains on another loader than it has shown us.
        if follower is None or (resume.state and resume.state.pacing and not resume.state.data):
            _check_stocks_place(ours, resume, saved, run, is_followed=follower is not None)
        start = _saved_start(ours, follower, resume, saved, run) if follower else Start(saved.step, anew)
        team.barrier()
    return start


def _check_stocks_place(ours: Hooked, resume: Resume, saved: Progress, run: Run, *, is_followed: bool) -> None:
    """Where we cannot move the loader, Trainer works the place out from the step and today's global batch size."""
    pacing = resume.state.pacing if resume.state else None
    if pacing:
        is_same = (
            pacing.batch_size == ours.trainer.get_total_train_batch_size(ours.args) and not pacing.first_steps_done
        )
    else:
        is_same = saved.batching.step_against(Batching.of(ours.trainer)) == 1
    if ours.args.ignore_data_skip or ("data" in run.fresh and is_followed):
        return
    if "data" in run.fresh:
        cause = 'fresh=["data"] was given'
    elif not is_same:
        cause = "the global batch size has changed"
    else:
        return
    problem = f"This Trainer's data loader can only go to the place that follows from step {saved.step}, and {cause}."
    if run.strict:
        raise MismatchError(
            f"{problem} Nothing was loaded. Resume {resume.path} as it was saved, or set ignore_data_skip=True to "
            "begin the epoch anew. With strict=False, samples are repeated or skipped."
        )
    if ours.args.process_index == 0:
        logger.warning("%s Since strict=False, samples are repeated or skipped.", problem)


def _saved_start(ours: Hooked, follower: Follower, resume: Resume, saved: Progress, run: Run) -> Start:
    state, live = resume.state, Batching.of(ours.trainer)
    pacing = state.pacing if state else None
    if pacing is None and (scale := saved.batching.step_against(live)) != 1:
        size = math.ceil(ours.trainer.get_total_train_batch_size(ours.args) * scale)
        pacing = PacingRecord(size, size, stock_place.steps_per_epoch(follower, saved, live), saved.max_steps, size)
    if "data" in run.fresh:
        return Start(saved.step, Place(DataRecord(follower.name)), is_recorded=True, pacing=pacing)

    only_epoch = ours.args.ignore_data_skip
    recorded = saved_places(state, resume.files, run, only_epoch=only_epoch).get(follower) if state else None
    place = recorded or stock_place.derived_place(follower, saved, live, run, only_epoch=only_epoch)
    if place.record.offset and follower.batches_left(place.record) == 0:
        place = Place(place.next_epoch().record, {**place.state, "passes": place.record.epoch + 1})
        place = place.without("has_begun")
    elif only_epoch:
        place = Place(place.with_record(offset=0).record)
    elif recorded:
        _check_whole_batches(follower, place, saved.batching, live)
    return Start(saved.step, place, is_recorded=recorded is not None, pacing=pacing)


def _check_whole_batches(follower: Follower, place: Place, saved: Batching, live: Batching) -> None:
    """Such a place counts batches, and only Trainer's arguments tell that they now have another size."""
    order = follower.order()
    if order.method == "index" or not order.is_of_batches or not place.record.offset:
        return
    if saved.per_device != live.per_device == getattr(order.sampler, "batch_size", None):
        place.refuse(
            f"its sampler makes whole batches, which had {saved.per_device} samples and not {live.per_device}",
            f"it skips {place.record.offset} batches of the new size, so samples are repeated or skipped",
        )
