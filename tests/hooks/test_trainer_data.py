"""Trainer goes on by samples, and saves on a signal."""

import os
import signal
from collections import Counter

import pytest
import torch
from transformers import Trainer, TrainerCallback

import dist_tiedsave as dts
from tests.support import engines, models, trainers
from tests.support.loops import Stream
from tests.support.marks import sweep
from tests.support.models import assert_same
from tests.support.ranks import run, warnings

ROWS = [{"input_ids": [row, 1, 2] + [3] * (row % 3), "labels": [row]} for row in range(36)]


def collate(rows):
    """The first token tells the row. The last is drawn at random, as in masked language modelling."""
    tokens = torch.tensor([[*row["input_ids"][:3], int(torch.randint(models.VOCAB, ()))] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


class Noting(Trainer):
    """Notes the epoch, the rows and the learning rate of each batch."""

    def training_step(self, model, inputs, *args, **kwargs):
        rate = self.optimizer.param_groups[0]["lr"]
        self.batches.append((self.state.global_step, inputs["input_ids"][:, 0].tolist(), rate))
        return super().training_step(model, inputs, *args, **kwargs)


class At(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.act()


def make(engine, out, size, *, seed=0, stop=None, rows=ROWS, register=(), **options):
    """It gets SIGTERM, on its last rank, during the step `stop`."""
    options = {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "no"} | options
    engines.forget_accelerator()
    trainer = trainers.make(engine, out, trainers.noisy(seed), cls=Noting, register=None, rows=rows, **options)
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = size
    trainer.data_collator, trainer.batches = collate, []
    if trainer.args.process_index == trainer.args.world_size - 1:
        trainer.add_callback(At(stop, lambda: signal.raise_signal(signal.SIGTERM)))
    trainer.start = dts.register(trainer, **{"signals": [signal.SIGTERM], **dict(register)}).resume()
    return trainer


def until_stopped(trainer):
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    return trainer


def only_once(engine):
    """Lets a rank build several Trainers."""
    state = engines.start_process_group(engine)
    engines.start_process_group = lambda _: state


BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if models.TRANSFORMERS_5 else {"group_by_length": True}


@pytest.mark.parametrize(
    ("engine", "options"),
    [sweep("single", BY_LENGTH), ("ddp", {"eval_strategy": "epoch", "gradient_accumulation_steps": 2})],
)
def test_it_ends_as_the_unbroken_run_with_a_random_collator(tmp_path, engine, options):
    def work(rank):
        only_once(engine)
        unbroken = make(engine, tmp_path / "unbroken", 4, **options)
        unbroken.train()
        steps, batches = unbroken.state.global_step, []
        for seed, stop in enumerate([1, steps // 2, steps // 2 + 1, steps]):
            batches += until_stopped(make(engine, tmp_path / "run", 4, seed=seed, stop=stop, **options)).batches
        last = make(engine, tmp_path / "run", 4, seed=9, **options)
        last.train()
        assert (last.start.step, last.start.epoch, last.start.samples) == (steps, 2, 72)
        assert batches == unbroken.batches and not last.batches
        assert_same(engines.gathered(last.model_wrapped), engines.gathered(unbroken.model_wrapped))

    run(work, 1 if engine == "single" else 2)


@pytest.mark.parametrize("length", [{}, {"max_steps": 18}])
@pytest.mark.parametrize("size", [2, 12])
def test_at_another_batch_size_the_data_the_steps_and_the_rate_go_on_by_samples(tmp_path, size, length):
    def work(rank):
        only_once("single")
        unbroken = make("single", tmp_path / "unbroken", 4, warmup_steps=4, **length)
        unbroken.train()
        first = until_stopped(make("single", tmp_path / "run", 4, stop=3, warmup_steps=4, **length))
        warnings.clear()
        rest = make("single", tmp_path / "run", size, seed=1, warmup_steps=4, **length)
        rest.train()
        assert rest.state.global_step == rest.state.max_steps == 3 + 60 // size
        return unbroken.batches, first.batches + rest.batches, warnings

    unbroken, resumed, said = run(work, 1)[0]
    assert [row for _, rows, _ in resumed for row in rows] == [row for _, rows, _ in unbroken for row in rows]
    done = 0
    for _, rows, rate in resumed:
        assert rate == pytest.approx(0.01 * (done / 16 if done < 16 else (72 - done) / 56))
        done += len(rows)
    assert len(said) == 1 and f"was 4 and is now {size}" in said[0]


def test_each_sample_is_trained_on_once_while_ranks_batch_size_and_accumulation_change(tmp_path):
    rows, rates = [], []
    starts = [("ddp", 2, 2, 1, 2), ("single", 1, 5, 2, 4), ("ddp", 3, 1, 3, 6), ("ddp", 2, 1, 4, None)]
    for engine, ranks, size, accumulation, stop in starts:

        def work(rank, engine=engine, size=size, accumulation=accumulation, stop=stop):
            trainer = make(engine, tmp_path, size, stop=stop, gradient_accumulation_steps=accumulation, warmup_steps=0)
            until_stopped(trainer) if stop else trainer.train()
            assert all(param.grad is None for param in trainer.model.parameters())
            return trainer.batches, trainer.optimizer.param_groups[0]["lr"]

        results = run(work, ranks)
        for batches in zip(*(result[0] for result in results), strict=True):
            rows += [row for _, own, _ in batches for row in own]
            rates.append(batches[0][2])
    # Three ranks have the last 8 rows of the first epoch, and Accelerate pads those with one. The 27 that two ranks
    # have of the second get one too.
    assert sorted(rows[:36]) == sorted(rows[37:73]) == list(range(36)) and Counter(rows).total() == 74
    assert rates == sorted(rates, reverse=True) and results[0][1] == 0


def test_a_stream_goes_on_by_samples_and_says_what_it_repeats(tmp_path):
    def work(rank):
        only_once("single")
        until_stopped(make("single", tmp_path, 6, stop=1, rows=Tokens(0), max_steps=4))
        rest = make("single", tmp_path, 2, rows=Tokens(0), max_steps=4)
        rest.train()
        assert [row for _, rows, _ in rest.batches for row in rows] == list(range(6, 24))
        assert any("first 6 items are read again" in message for message in warnings)

    run(work, 1)


@pytest.mark.parametrize(("length", "last_step"), [({"max_steps": 7}, 7), ({"num_train_epochs": 3}, 9)])
@pytest.mark.parametrize("stop", [2, 5])
def test_on_a_larger_dataset_it_ends_at_stocks_last_step(tmp_path, length, last_step, stop):
    nearest = {"strict": False}  # in the middle of an epoch, samples are repeated

    def work(rank):
        only_once("single")
        until_stopped(make("single", tmp_path, 12, stop=stop, rows=ROWS[:24], **length))
        rest = make("single", tmp_path, 12, rows=ROWS * (4 if "max_steps" in length else 1), register=nearest, **length)
        rest.train()
        assert [step for step, _, _ in rest.batches] == list(range(stop, last_step))

    run(work, 1)


def test_an_evaluation_that_is_not_the_best_does_not_cancel_the_signals_save(tmp_path):
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}

    def work(rank):
        trainer = make("single", tmp_path, 4, stop=3, eval_strategy="steps", eval_steps=1, **best)
        trainer.add_callback(At(3, lambda: setattr(trainer.state, "best_metric", 1e9)))
        assert until_stopped(trainer).state.global_step == 3 and "checkpoint-3" in os.listdir(tmp_path)

    run(work, 1)


def test_every_makes_trainer_save_by_itself(tmp_path):
    run(lambda _: make("single", tmp_path, 12, register={"every": 1e-9}, save_total_limit=4).train(), 1)
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint-{step}" for step in (3, 4, 5, 6)]


@pytest.mark.skipif(not models.TRANSFORMERS_5, reason="transformers 4 has no enable_jit_checkpoint")
@pytest.mark.parametrize(("engine", "background"), [("zero2", False), ("ddp", True)])
def test_stocks_just_in_time_checkpoint_is_of_one_whole_step_on_all_ranks(tmp_path, engine, background):
    def work(rank):
        options = {"register": {"signals": [], "background": background}, "enable_jit_checkpoint": True}
        trainer = make(engine, tmp_path / "run", 6, stop=2, **options)
        manager = next(c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        # Stock's handler sets the flag from a timer's thread, 3 seconds later.
        signal.signal(signal.SIGTERM, lambda *_: manager._enable_checkpoint())
        trainer.train()
        assert trainer.state.global_step == 2 and os.listdir(tmp_path / "run") == ["checkpoint-2"]

    def to_the_end(folder, seed):
        trainer = make(engine, tmp_path / folder, 6, seed=seed)
        trainer.train()
        return engines.gathered(trainer.model_wrapped)

    run(work)
    assert_same(*run(lambda _: (to_the_end("run", 1), to_the_end("unbroken", 0)))[0])


class Tokens(Stream):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize("best", [False, True])
def test_a_streams_last_gradients_are_in_the_checkpoint_of_its_epoch(tmp_path, best):
    """An epoch has 9 batches, and a step 2. transformers 4 carries the last batch's gradients into the next epoch."""
    options = {"rows": Tokens(0), "max_steps": 7, "gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    options |= {"eval_strategy": "epoch", "metric_for_best_model": "loss"} if best else {}

    def work(rank):
        only_once("single")
        unbroken = make("single", tmp_path, 4, **options)
        unbroken.train()
        rest = make("single", tmp_path, 4, seed=1, **options)
        rest.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
        assert rest.batches == unbroken.batches[-4:]
        assert_same(engines.gathered(rest.model_wrapped), engines.gathered(unbroken.model_wrapped))
        assert (tmp_path / "checkpoint-4").exists() == (best and not models.TRANSFORMERS_5)
        if (tmp_path / "checkpoint-4").exists():
            with pytest.raises(dts.MismatchError, match=r"ended inside a gradient accumulation.*strict=False"):
                make("single", tmp_path, 4, **options).train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))

    run(work, 1)


@pytest.mark.parametrize("is_stock", [False, True])
def test_ignore_data_skip_begins_the_epoch_anew_and_warns_of_no_place(tmp_path, is_stock):
    def work(rank):
        only_once("single")
        first = make("single", tmp_path, 12, max_steps=2, save_strategy="steps", save_steps=2)
        if is_stock:
            dts.register(first).remove()
        first.train()
        rest = make("single", tmp_path, 12, rows=ROWS[:24], max_steps=4, ignore_data_skip=True)
        rest.train()
        assert sorted(row for _, rows, _ in rest.batches for row in rows) == list(range(24))
        assert not [message for message in warnings if "data loader" in message]

    run(work, 1)
