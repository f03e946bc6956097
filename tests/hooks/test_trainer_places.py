"""Trainer's place in streams, in a subclass's own loaders, and after a checkpoint that records none."""

import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import dist_tiedsave as dts
from tests.hooks.test_trainer_data import BY_LENGTH, ROWS, Noting, only_once
from tests.support import engines, models, trainers
from tests.support.marks import sweep
from tests.support.models import assert_same, weights
from tests.support.ranks import run, warnings


def collate(rows):
    tokens = torch.tensor([row["input_ids"][:3] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


class Tokens(IterableDataset):
    """Eight batches of two, in another order in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ROWS[self.epoch % 16 : 16] + ROWS[: self.epoch % 16])


def make(out, size, *, engine="single", cls=Noting, seed=0, **options):
    engines.forget_accelerator()
    defaults = {"per_device_train_batch_size": size, "max_steps": 12, "save_steps": 1, "rows": ROWS}
    trainer = trainers.make(engine, out, trainers.noisy(seed), cls=cls, **defaults | options)
    trainer.data_collator, trainer.batches = collate, []
    return trainer


def trained(out, size, resume=None, **options):
    options |= {"seed": 1, "save_strategy": "no"} if resume else {}
    trainer = make(out, size, **options)
    trainer.train(resume and str(resume))
    return trainer


def assert_goes_on(resumed, unbroken, stop):
    assert resumed.batches == [batch for batch in unbroken.batches if batch[0] >= stop]
    assert (resumed.state.global_step, resumed.state.epoch) == (unbroken.state.global_step, unbroken.state.epoch)
    assert_same(weights(resumed.model), weights(unbroken.model))


def assert_refused(out, size, checkpoint, match, **options):
    trainer = make(out, size, seed=1, **options)
    with pytest.raises(dts.MismatchError, match=match):
        trainer.train(str(checkpoint))
    assert_same(weights(trainer.model), weights(trainers.noisy(1)))


def rows_of(batches):
    return [row for _, rows, _ in batches for row in rows]


@pytest.mark.parametrize("register", [None, {}], ids=["stock", "ours"])
@pytest.mark.parametrize(("accumulation", "stops"), [sweep(1, [8, 10]), (3, [2, 3, 5])])
def test_a_stream_goes_on_to_the_last_step(tmp_path, register, accumulation, stops):
    def work(rank):
        only_once("single")
        options = {"gradient_accumulation_steps": accumulation}
        unbroken = trained(tmp_path / "run", 2, rows=Tokens(), register=register, **options)
        for stop in stops:
            resumed = trained(tmp_path / "later", 2, tmp_path / f"run/checkpoint-{stop}", rows=Tokens(), **options)
            assert_goes_on(resumed, unbroken, stop)

    run(work, 1)


class Stateful(Noting):
    def get_train_dataloader(self):
        from datasets import Dataset
        from torchdata.stateful_dataloader import StatefulDataLoader

        stream = Dataset.from_list(ROWS[:10]).to_iterable_dataset(num_shards=2)
        return StatefulDataLoader(stream, batch_size=2, collate_fn=collate)


def test_the_later_epochs_of_a_subclasses_stateful_stream_are_whole(tmp_path):
    def work(rank):
        only_once("single")
        unbroken = trained(tmp_path / "run", 2, cls=Stateful)
        for stop in (2, 5, 7):
            assert_goes_on(
                trained(tmp_path / "later", 2, tmp_path / f"run/checkpoint-{stop}", cls=Stateful), unbroken, stop
            )

    run(work, 1)


@pytest.mark.parametrize("options", [{}, {"max_steps": -1, "num_train_epochs": 2}, {"rows": Tokens(), "max_steps": 6}])
def test_a_stock_checkpoint_goes_on_by_samples_on_other_ranks(tmp_path, options):
    def before(rank):
        return trained(tmp_path / "run", 2, engine="ddp", register=None, **options).batches

    def after(rank):
        only_once("single")
        halved = trained(tmp_path / "a", 2, tmp_path / "run/checkpoint-3", **options)
        accumulated = trained(
            tmp_path / "b", 2, tmp_path / "run/checkpoint-3", gradient_accumulation_steps=2, **options
        )
        return halved.batches, accumulated.batches

    unbroken = [batch for of_ranks in zip(*run(before), strict=True) for batch in of_ranks if batch[0] >= 3]
    halved, accumulated = run(after, 1)[0]
    assert rows_of(halved) == rows_of(unbroken) and accumulated == unbroken
    assert [rate for _, _, rate in halved[::2]] == pytest.approx([rate for _, _, rate in unbroken[::2]])


def test_a_stock_checkpoint_whose_place_cannot_be_known_is_refused(tmp_path):
    def work(rank):
        only_once("single")
        trained(tmp_path / "run", 6, register=None, max_steps=7)
        shorter = {"rows": ROWS[:24], "max_steps": 7}
        assert_refused(tmp_path / "a", 6, tmp_path / "run/checkpoint-3", r"epoch 0\.50.*strict=False", **shorter)
        nearest = trained(tmp_path / "a", 6, tmp_path / "run/checkpoint-3", register={"strict": False}, **shorter)
        assert sorted(rows_of(nearest.batches)) == list(range(24)) and "begins again" in warnings[0]
        between_epochs = trained(tmp_path / "a", 6, tmp_path / "run/checkpoint-6", rows=ROWS[:24], max_steps=10)
        assert sorted(rows_of(between_epochs.batches)) == list(range(24))

        unbroken = trained(tmp_path / "grouped", 6, register=None, max_steps=8, **BY_LENGTH)
        resumed = trained(tmp_path / "b", 6, tmp_path / "grouped/checkpoint-3", max_steps=8, **BY_LENGTH)
        assert_goes_on(resumed, unbroken, 3)
        assert_refused(tmp_path / "b", 6, tmp_path / "grouped/checkpoint-7", "shuffled", max_steps=8, **BY_LENGTH)

    run(work, 1)


class BatchSamplerShard:
    """As ms-swift's."""

    def __init__(self, batch_size):
        self.batch_size, self.curr_seed = batch_size, 0

    def set_epoch(self, epoch):
        self.curr_seed = epoch

    def __iter__(self):
        order = torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(self.curr_seed))
        return (batch.tolist() for batch in order.split(self.batch_size))

    def __len__(self):
        return len(ROWS) // self.batch_size


class DataLoaderShard(DataLoader):
    def set_epoch(self, epoch):
        self.batch_sampler.set_epoch(epoch)

    def __iter__(self):
        yield from super().__iter__()


class WholeBatches(Noting):
    def get_train_dataloader(self):
        return DataLoaderShard(ROWS, batch_sampler=BatchSamplerShard(self._train_batch_size), collate_fn=collate)


class Batches:
    """No DataLoader. It has what Accelerate needs to skip batches."""

    def __init__(self, size):
        self.dataset, self.size = ROWS, size

    def __iter__(self):
        return iter(DataLoader(ROWS, self.size, collate_fn=collate))

    def __len__(self):
        return len(ROWS) // self.size


class NoLoader(Noting):
    def get_train_dataloader(self):
        return Batches(self._train_batch_size)


@pytest.mark.parametrize("register", [None, {}], ids=["stock", "ours"])
def test_a_loader_of_whole_batches_is_exact_at_its_size_and_refused_at_another(tmp_path, register):
    def work(rank):
        only_once("single")
        unbroken = trained(tmp_path / "run", 4, cls=WholeBatches, register=register)
        checkpoint = tmp_path / "run/checkpoint-4"
        assert_goes_on(trained(tmp_path / "a", 4, checkpoint, cls=WholeBatches), unbroken, 4)
        if register is None and not models.TRANSFORMERS_5:  # it goes back to the saved batch size
            assert_goes_on(trained(tmp_path / "a", 2, checkpoint, cls=WholeBatches), unbroken, 4)
            return
        warnings.clear()
        assert_refused(tmp_path / "a", 2, checkpoint, r"whole batches.*strict=False", cls=WholeBatches)
        assert not warnings
        after_epoch = trained(tmp_path / "a", 2, tmp_path / "run/checkpoint-9", cls=WholeBatches)
        assert rows_of(after_epoch.batches) == rows_of(unbroken.batches[9:])

    run(work, 1)


class OtherLoader(Noting):
    def get_batch_samples(self, epoch_iterator, num_batches, device):
        first = self.state.global_step * self._train_batch_size % len(ROWS)
        return super().get_batch_samples(iter([collate(ROWS[first : first + self._train_batch_size])]), 1, device)


@pytest.mark.parametrize(("cls", "stop"), [(NoLoader, 9), (OtherLoader, 4)])
def test_data_that_only_trainer_can_skip_is_refused_at_another_batch_size(tmp_path, cls, stop):
    def work(rank):
        only_once("single")
        unbroken, checkpoint = trained(tmp_path / "run", 4, cls=cls), tmp_path / f"run/checkpoint-{stop}"
        assert_goes_on(trained(tmp_path / "a", 4, checkpoint, cls=cls), unbroken, stop)
        assert_refused(tmp_path / "a", 2, checkpoint, r"batch size has changed.*ignore_data_skip", cls=cls)

    run(work, 1)


def test_a_signal_during_the_last_batches_of_a_stream_loses_no_gradient(tmp_path):
    """transformers 4 takes no step there, and carries the gradients into the next epoch."""

    class Signalled(Noting):
        def training_step(self, *args, **kwargs):
            if len(self.batches) == 7:
                signal.raise_signal(signal.SIGTERM)
            return super().training_step(*args, **kwargs)

    def work(rank):
        only_once("single")
        options = {"gradient_accumulation_steps": 3, "max_steps": 5, "save_strategy": "no"}
        unbroken = trained(tmp_path / "unbroken", 2, rows=Tokens(), **options)
        with pytest.raises(SystemExit, match="143"):
            trained(tmp_path / "run", 2, rows=Tokens(), cls=Signalled, register={"signals": ["SIGTERM"]}, **options)
        resumed = trained(tmp_path / "run", 2, tmp_path / "run/checkpoint-3", rows=Tokens(), **options)
        assert_goes_on(resumed, unbroken, 3)

    run(work, 1)
