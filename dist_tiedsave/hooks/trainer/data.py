"""Takes Trainer to its place in the data, at any global batch size.

Stock works the place out from the step, which holds only while the batch size stays. So while it does that, it is
shown the step that leads to the right epoch and batch. The loader itself then skips to the exact sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from dist_tiedsave.compat.trainer import TrainingValues, is_version_4, trainer_module
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.patches import overriding, patched
from dist_tiedsave.format.data_record import PacingRecord
from dist_tiedsave.hooks.trainer.course import Course, plan_course
from dist_tiedsave.hooks.trainer.shared import Following, Hooked
from dist_tiedsave.hooks.trainer.start import Start, agreed_start
from dist_tiedsave.hooks.trainer.stock_place import draw_workers_seed
from dist_tiedsave.hooks.trainer.triggers import carries_gradients
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.state.pacing import pace


def set_initial_training_values(ours: Hooked, args: Any, dataloader: Any, *more: Any, **options: Any) -> Any:
    """Collective in a resume, which it may refuse."""
    values = TrainingValues(ours.stock.set_initial_training_values(args, dataloader, *more, **options))
    stop_following(ours)
    if not ours.shared.in_train:
        return values.as_stock()

    with ExitStack() as on_failure:
        follower = None
        if _can_follow(ours, dataloader, values):
            follower = Follower(
                "train",
                dataloader,
                lambda: ours.trainer.state.global_step,
                only_steps_count=True,
                holds_gradients=lambda: carries_gradients(ours.trainer),
            )
            on_failure.callback(follower.stop)
        start = agreed_start(ours, follower)
        if follower:
            _follow(ours, follower, start, values)
        on_failure.pop_all()
    return values.as_stock()


def _follow(ours: Hooked, follower: Follower, start: Start, values: TrainingValues) -> None:
    step, place, accumulation = start.step, start.place, ours.args.gradient_accumulation_steps
    batches, left = length_of(follower.loader), follower.batches_left(place.record)
    skipped, steps_left_in_epoch = 0, values.steps_per_epoch
    if batches is not None and left is not None and place.record.offset:
        skipped, steps_left_in_epoch = (batches - left) // accumulation, math.ceil(left / accumulation)
    else:
        left = None
        if batches is None and place.record.offset:
            # The rest of a stream may be empty. Stock ends the run there, unless it has skipped something.
            steps_done = place.record.offset // follower.order().batch_size // accumulation
            skipped = min(max(steps_done, 1), step)

    steps_behind = (place.record.epoch + 1) * values.steps_per_epoch - steps_left_in_epoch
    course = _plan(ours, values, start, steps_behind=steps_behind)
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
        start.is_recorded,
        shown_step=epoch * values.steps_per_epoch + (skipped if step < course.last_step else 0),
        batches_in_epoch=None if left is None else skipped * accumulation + left,
    )
    ours.shared.following.patches.callback(follower.stop)


def _can_follow(ours: Hooked, loader: Any, values: TrainingValues) -> bool:
    """Under sequence parallelism, for one, Trainer takes several steps for each of the loader's batches."""
    if not isinstance(loader, DataLoader):
        return False
    batches = length_of(loader)
    return batches is None or math.ceil(batches / ours.args.gradient_accumulation_steps) == values.steps_per_epoch


def _plan(ours: Hooked, values: TrainingValues, start: Start, *, steps_behind: int) -> Course:
    args, step, saved = ours.args, start.step, start.pacing
    size = ours.trainer.get_total_train_batch_size(args)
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
    resuming = ours.shared.resuming
    assert resuming

    def skip(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        if loader is not following.follower.loader:
            return stock(loader, *args, **kwargs)
        if following.is_recorded:
            # Stock loads them after it has fetched a step's batches, and a collator may draw from them.
            ours.trainer._load_rng_state(resuming.folder)
            following.first_epoch.enter_context(patched(ours.trainer, _load_rng_state=lambda checkpoint: None))
        else:
            draw_workers_seed(following.follower)
        return loader

    # A subclass may skip in its own way in the second, which transformers 4 lacks.
    for owner, name in ((trainer_module(), "skip_first_batches"), (ours.trainer, "get_resumed_dataloader")):
        if stock := getattr(owner, name, None):
            following.first_epoch.enter_context(patched(owner, **{name: functools.partial(skip, stock)}))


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


def after_epoch(ours: Hooked) -> None:
    """The rest of a stream may have had too few batches for a step. Its epoch is over all the same."""
    following, resuming = ours.shared.following, ours.shared.resuming
    if following is None or resuming is None:
        return
    is_first = ours.trainer.state.global_step == following.course.first_step and not following.has_ended_epoch
    following.has_ended_epoch = True
    if is_first and following.place.record.offset:
        following.follower.go_to(following.place.next_epoch())
        if not resuming.has_set_generators:  # transformers 4 sets them only at a batch
            ours.trainer._load_rng_state(resuming.folder)


def stop_following(ours: Hooked) -> None:
    following, ours.shared.following = ours.shared.following, None
    if following:
        following.patches.close()
