"""Takes Trainer to its place in the data, at any global batch size.

Stock works the place out from the step, which holds only while the batch size stays. So while it does that, it is
shown the step that leads to the right epoch and batch. The loader itself then skips to the exact sample.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import msgspec
from torch.utils.data import DataLoader

from dist_tiedsave.compat.trainer import TrainingValues, is_version_4, trainer_module
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.patches import overriding, patched
from dist_tiedsave.format.data_record import DataRecord, PacingRecord
from dist_tiedsave.hooks.trainer.course import Course, plan_course
from dist_tiedsave.hooks.trainer.shared import Following, Hooked
from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.storage.records import read_progress
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.data.saved_places import saved_places
from dist_tiedsave.training.state.pacing import pace


def set_initial_training_values(ours: Hooked, args: Any, dataloader: Any, *more: Any, **options: Any) -> Any:
    values = TrainingValues(ours.stock.set_initial_training_values(args, dataloader, *more, **options))
    stop_following(ours)
    if not ours.shared.in_train or not _can_follow(ours, dataloader, values):
        return values.as_stock()

    follower = Follower("train", dataloader, lambda: ours.trainer.state.global_step, only_steps_count=True)
    step, place, is_recorded = _starting_place(ours, follower, values)
    batches, left = length_of(dataloader), follower.batches_left(place.record)
    accumulation, skipped, steps_left_in_epoch = args.gradient_accumulation_steps, 0, values.steps_per_epoch
    if batches is not None and left is not None and place.record.offset:
        skipped, steps_left_in_epoch = (batches - left) // accumulation, math.ceil(left / accumulation)
    else:
        left = None
        if not is_recorded:
            skipped = step % values.steps_per_epoch

    steps_behind = (place.record.epoch + 1) * values.steps_per_epoch - steps_left_in_epoch
    course = _plan(ours, values, step=step, steps_behind=steps_behind)
    if course.is_rescaled:
        values.rescale(course.schedule_length, course.last_step, has_length=batches is not None)
    if batches is not None and step < course.last_step:
        # Stock counts the epochs as if the dataset and the batch size had always been today's.
        later_steps = max(0, course.last_step - step - steps_left_in_epoch)
        values.epochs = max(values.epochs, place.record.epoch + 1 + math.ceil(later_steps / values.steps_per_epoch))
    # Stock would take one more step after a checkpoint of the last one.
    epoch = values.epochs if step >= course.last_step else place.record.epoch
    ours.shared.following = Following(
        follower,
        place,
        course,
        is_recorded,
        shown_step=epoch * values.steps_per_epoch + (skipped if step < course.last_step else 0),
        batches_in_epoch=None if left is None else skipped * accumulation + left,
    )
    ours.shared.following.patches.callback(follower.stop)
    return values.as_stock()


def _can_follow(ours: Hooked, loader: Any, values: TrainingValues) -> bool:
    """Under sequence parallelism, for one, Trainer takes several steps for each of the loader's batches."""
    if not isinstance(loader, DataLoader):
        return False
    batches = length_of(loader)
    return batches is None or math.ceil(batches / ours.args.gradient_accumulation_steps) == values.steps_per_epoch


def _starting_place(ours: Hooked, follower: Follower, values: TrainingValues) -> tuple[int, Place, bool]:
    """The step and the place to go on from, and whether the checkpoint records that place."""
    resuming, start = ours.shared.resuming, DataRecord(follower.name)
    if resuming is None:
        return 0, Place(start), False
    files, state = resuming.resume.files, resuming.resume.state
    step, epochs_done = read_progress(files, TRAINER)
    if "data" in ours.saver.policy.fresh:
        return step, Place(start), True

    run = replace(ours.run(weights_only=True), loaders=[follower])
    place = saved_places(state, files, run).get(follower) if state else None
    is_recorded = place is not None
    if place is None:
        epoch, steps = divmod(step, values.steps_per_epoch)
        batch_size = follower.order().batch_size * ours.args.gradient_accumulation_steps
        samples = step * ours.trainer.get_total_train_batch_size(ours.args)
        place = Place(msgspec.structs.replace(start, epoch=epoch, offset=steps * batch_size, samples=samples))
        if epochs_done and length_of(follower.loader):
            _warn_if_moved(ours, epochs_done, step / values.steps_per_epoch, values)
    if place.record.offset and follower.batches_left(place.record) == 0:
        place = Place(place.next_epoch().record, {**place.state, "passes": place.record.epoch + 1})
    elif ours.args.ignore_data_skip:
        place = Place(msgspec.structs.replace(place.record, offset=0))
    return step, place, is_recorded


def _warn_if_moved(ours: Hooked, saved: float, now: float, values: TrainingValues) -> None:
    if abs(saved - now) * values.steps_per_epoch >= 1 and ours.args.process_index == 0:
        logger.warning(
            "The checkpoint is from epoch %.2f and records no place in the data. With this batch size and dataset, "
            "Trainer goes on from epoch %.2f, and so %s the data between.",
            saved, now, "repeats" if now < saved else "skips",
        )  # fmt: skip


def _plan(ours: Hooked, values: TrainingValues, *, step: int, steps_behind: int) -> Course:
    args, resuming = ours.args, ours.shared.resuming
    size = ours.trainer.get_total_train_batch_size(args)
    saved = resuming.resume.state.pacing if resuming and resuming.resume.state else None
    live = PacingRecord(size, size, values.steps_per_epoch, args.max_steps, size)
    course = plan_course(
        live, saved, step=step, epochs=args.num_train_epochs, stock_steps=values.steps, steps_behind=steps_behind
    )
    if saved and saved.batch_size != size and args.process_index == 0:
        logger.warning(
            "The global batch size was %d and is now %d. The data, the remaining steps and the learning-rate "
            "schedule go on by samples: this run has %d steps left, and ends at step %d.",
            saved.batch_size, size, course.last_step - step, course.last_step,
        )  # fmt: skip
    return course


def load_callback_state(ours: Hooked) -> None:
    """Stock has just read its state. It works out its place next, and then calls init_training_references."""
    ours.stock._load_callback_state()
    following, state = ours.shared.following, ours.trainer.state
    if following is None:
        return
    course, stock = following.course, state.init_training_references

    def init_training_references(*args: Any, **kwargs: Any) -> None:
        del state.init_training_references
        stock(*args, **kwargs)
        state.global_step, state.max_steps = course.first_step, course.last_step

    state.global_step, state.init_training_references = following.shown_step, init_training_references


def start_anew(ours: Hooked) -> None:
    if following := ours.shared.following:
        following.follower.start_anew()


def go_to_place(ours: Hooked) -> None:
    """In a resume, once everything else is loaded."""
    following = ours.shared.following
    if following is None:
        return
    follower, course, patches = following.follower, following.course, following.patches
    follower.go_to(following.place)
    scheduler = getattr(ours.trainer.lr_scheduler, "scheduler", ours.trainer.lr_scheduler)
    if course.is_rescaled and scheduler is not None:
        patches.callback(pace(scheduler, course.pace, done=course.done, total=course.schedule_length))
    following.first_epoch = patches.enter_context(ExitStack())
    _stand_in_for_skipping(ours, following)
    if is_version_4() and following.batches_in_epoch is not None:
        # It has no _run_epoch, and asks the loader for its length at the start of each epoch.
        lengths = iter([following.batches_in_epoch])
        undo = overriding(follower.loader, __len__=lambda stock: next(lengths, None) or stock())
        following.first_epoch.callback(undo)
    elif is_version_4() and course.is_rescaled and length_of(follower.loader) is None:
        patches.enter_context(patched(ours.args, max_steps=course.last_step))  # it ends a stream's epoch there


def _stand_in_for_skipping(ours: Hooked, following: Following) -> None:
    stock, resuming = trainer_module().skip_first_batches, ours.shared.resuming
    assert resuming

    def skip_first_batches(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if loader is not following.follower.loader:
            return stock(loader, *args, **kwargs)
        if following.is_recorded:
            # Stock loads them after it has fetched a step's batches, and a collator may draw from them.
            ours.trainer._load_rng_state(resuming.folder)
            following.first_epoch.enter_context(patched(ours.trainer, _load_rng_state=lambda checkpoint: None))
        return loader

    following.first_epoch.enter_context(patched(trainer_module(), skip_first_batches=skip_first_batches))


def run_epoch(ours: Hooked, *args: Any, **kwargs: Any) -> Any:
    """Stock steps at the epoch's last batch only if that comes where it expects it."""
    following = ours.shared.following
    if following and following.batches_in_epoch is not None and kwargs.get("epoch") == following.place.record.epoch:
        kwargs["steps_in_epoch"] = batches = following.batches_in_epoch
        kwargs["num_update_steps_per_epoch"] = math.ceil(batches / ours.args.gradient_accumulation_steps)
    return ours.stock._run_epoch(*args, **kwargs)


def after_step(ours: Hooked) -> None:
    following = ours.shared.following
    if following is None:
        return
    following.first_epoch.close()
    if not following.follower.has_begun:
        following.follower.stop()  # a subclass trains on another loader, of which we know nothing


def stop_following(ours: Hooked) -> None:
    following, ours.shared.following = ours.shared.following, None
    if following:
        following.patches.close()
