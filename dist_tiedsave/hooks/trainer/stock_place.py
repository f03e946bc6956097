"""The place in the data for a checkpoint that records none, such as a stock one.

It follows from the step, and from the batches that the saving run made: `training_args.bin` tells their size, and
the epoch in `trainer_state.json` confirms the result. For example, step 3 of 2 ranks with 4 samples each is sample 24,
whatever this run's batches are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_pt_utils import LengthGroupedSampler

from dist_tiedsave.compat.loaders import base_of
from dist_tiedsave.compat.trainer import batch_size_of
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.foreign.pickles import load_pickle
from dist_tiedsave.hosts.trainer import TRAINER, TRAINER_STATE, TRAINING_ARGUMENTS
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.records import read_progress
from dist_tiedsave.training.data.derived import place_after
from dist_tiedsave.training.data.follower import Follower
from dist_tiedsave.training.data.order import length_of
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.run import Run


@dataclass(frozen=True)
class Batching:
    """The arguments that say how much data a step takes."""

    per_device: int
    ranks: int
    accumulation: int

    @classmethod
    def of(cls, trainer: Any) -> Batching:
        return cls(batch_size_of(trainer), trainer.args.world_size, trainer.args.gradient_accumulation_steps)

    def batch_against(self, live: Batching) -> Fraction:
        """The size of one batch over all ranks, as a multiple of the live one."""
        return Fraction(self.per_device * self.ranks, live.per_device * live.ranks)

    def step_against(self, live: Batching) -> Fraction:
        return self.batch_against(live) * Fraction(self.accumulation, live.accumulation)


@dataclass(frozen=True)
class Progress:
    """What Trainer's own files say of the run that saved them."""

    step: int
    # With the part of the present one. 0 if the checkpoint does not tell.
    epochs: float
    # The argument, and the step at which the run was to end.
    max_steps: int
    last_step: int
    batching: Batching


def read_trainers_progress(files: Path, trainer: Any) -> Progress:
    """Where the saved arguments cannot be read, they are taken to be the live ones."""
    args, live, state = trainer.args, Batching.of(trainer), disk.read_json(files / TRAINER_STATE)
    step, epochs = read_progress(files, TRAINER)
    last_step = state.get("max_steps")
    as_live = Progress(step, epochs, args.max_steps, last_step if type(last_step) is int else 0, live)
    try:
        saved = load_pickle(files / TRAINING_ARGUMENTS, any_class=True)  # with stand-ins, so that no code runs
        size, ranks = saved.per_device_train_batch_size * max(args.n_gpu, 1), saved.distributed_state.num_processes
        accumulation, max_steps = saved.gradient_accumulation_steps, saved.max_steps
    except (TiedSaveError, AttributeError, TypeError):
        return as_live
    if live.per_device != args.train_batch_size:
        size = state.get("train_batch_size")  # transformers 4 and auto_find_batch_size go by this one
    if args.accelerator_config.split_batches:
        ranks = live.ranks  # they share one batch, however many they are
    if type(max_steps) is not int or not all(type(count) is int and count > 0 for count in (size, ranks, accumulation)):
        return as_live
    return replace(as_live, max_steps=max_steps, batching=Batching(size, ranks, accumulation))


def steps_per_epoch(follower: Follower, saved: Progress, live: Batching) -> int:
    """Of the run that saved. Where the data has no length, Trainer makes one epoch of the whole run."""
    batches = _batches_per_epoch(follower, saved.batching.batch_against(live))
    return max(saved.last_step, 1) if batches is None else math.ceil(batches / saved.batching.accumulation)


def derived_place(follower: Follower, saved: Progress, live: Batching, run: Run, *, only_epoch: bool) -> Place:
    """Raises MismatchError if the loader cannot take that place exactly, and has to."""
    order, scale = follower.order(), saved.batching.batch_against(live)
    batches, accumulation = _batches_per_epoch(follower, scale), saved.batching.accumulation
    if batches is None:
        epoch, done = _in_stream(saved)
    else:
        epoch, steps = divmod(saved.step, math.ceil(batches / accumulation))
        done = steps * accumulation
        if saved.epochs and abs((saved.epochs - epoch) * batches - done) >= accumulation:
            return (
                place_after(follower, int(saved.epochs), 0, run) if only_epoch else _in_other_data(follower, saved, run)
            )
    if only_epoch:
        return place_after(follower, epoch, 0, run)

    # In its first epoch, a script that is seeded as before draws its shuffle again by itself.
    is_drawn_again = batches is not None and epoch == 0 and saved.batching == live
    place = place_after(follower, epoch, 0 if is_drawn_again else done, run)
    offset = math.floor(done * order.batch_size * scale)
    if offset and not is_drawn_again and isinstance(order.sampler, LengthGroupedSampler):
        place.refuse("the checkpoint does not record how this epoch was shuffled", _cost(offset))
    if offset and (cause := _why_not_by_samples(follower, saved.batching, live, offset)):
        place.refuse(cause, _cost(offset))
        offset -= offset % order.batch_size
    samples = place.record.samples - place.record.offset + offset
    if batches is None:
        samples = math.floor(saved.step * accumulation * order.batch_size * scale)
    # Trainer's own count of a stream's epochs makes it needless to look for the stream's end.
    return replace(place.with_record(offset=offset, samples=samples), is_derived=place.is_derived and not saved.epochs)


def draw_workers_seed(follower: Follower) -> None:
    """A resumed pass by index draws none. The saving run drew one just before its shuffle, which depends on that."""
    if follower.order().method == "index":
        torch.empty((), dtype=torch.int64).random_(generator=base_of(follower.loader).generator)


def _batches_per_epoch(follower: Follower, scale: Fraction) -> int | None:
    """If each batch were `scale` times the live one."""
    order, batches = follower.order(), length_of(follower.loader)
    if batches is None or scale == 1:
        return batches
    items = order.length or length_of(base_of(follower.loader).dataset) or batches * order.batch_size
    exact = items / (order.batch_size * scale)
    return max(math.floor(exact) if order.drop_last else math.ceil(exact), 1)


def _in_stream(saved: Progress) -> tuple[int, int]:
    """The epoch and its batches. Trainer counts those as a part of all the batches that the run is to have."""
    accumulation = saved.batching.accumulation
    if not saved.epochs or not saved.last_step:
        return 0, saved.step * accumulation
    epoch = math.ceil(saved.epochs) - 1
    return epoch, round((saved.epochs - epoch) * saved.last_step * accumulation)


def _in_other_data(follower: Follower, saved: Progress, run: Run) -> Place:
    """The saved epoch does not fit the step. Between two epochs, that does no harm."""
    place = place_after(follower, int(saved.epochs), 0, run)
    if not float(saved.epochs).is_integer():
        place.refuse(
            f"the checkpoint records no place, and its step {saved.step} does not lead to its epoch "
            f"{saved.epochs:.2f} in this data, so the dataset's length or the batch size has changed",
            "that epoch begins again",
        )
    return place


def _why_not_by_samples(follower: Follower, saved: Batching, live: Batching, offset: int) -> str | None:
    """None if the first `offset` items are those that were trained on, although the batches may have changed."""
    order, base = follower.order(), base_of(follower.loader)
    has_other_size = saved.per_device != live.per_device
    if saved.ranks != live.ranks and order.is_per_rank and not hasattr(base.dataset, "num_processes"):
        return f"each rank has an order of its own, and there are {live.ranks} ranks and not {saved.ranks}"
    if has_other_size and order.is_of_batches:
        return f"its sampler makes whole batches, which had {saved.per_device} samples and not {live.per_device}"
    if order.method == "index":
        return None
    if has_other_size and base.num_workers > 1:
        return f"its workers take turns with batches, which had {saved.per_device} samples and not {live.per_device}"
    can_skip_samples = base.num_workers == 0 and order.iterates_as_usual and not order.is_per_rank
    if offset % order.batch_size and not can_skip_samples:
        return f"it skips whole batches, and {offset} samples are no multiple of {order.batch_size}"
    return None


def _cost(offset: int) -> str:
    return f"up to {offset} samples are repeated in this epoch, and as many are skipped"
