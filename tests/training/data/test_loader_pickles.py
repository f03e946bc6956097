"""Reading a loader's file runs no code, and a loader resumes whatever its own state holds."""

import threading
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer

import dist_tiedsave as dts
from tests.support import engines, loops, trainers
from tests.support.models import VOCAB, assert_same, llama, weights
from tests.support.ranks import run, warnings
from tests.support.tampering import Touch, put, rewrite

LOADERS = "loaders/rank0.pt"


def trainer_in(folder, seed, **options):
    engines.forget_accelerator()
    return trainers.make("single", folder, llama(seed), **options)


@pytest.mark.parametrize("place", [("train", "own_state"), ("train", "passes"), ("other",)])
def test_another_object_in_a_trainers_loader_file_is_refused_and_not_run(tmp_path, place):
    def work(rank):
        trainer_in(tmp_path, 0, max_steps=3).train()
        rewrite(tmp_path / "checkpoint-3", LOADERS, put(*place, value=Touch(tmp_path / "ran")))
        trainer = trainer_in(tmp_path, 1)
        with pytest.raises(dts.UnsupportedError, match=r"checkpoint-3/loaders/rank0\.pt is a pickle that would run"):
            trainer.train(resume_from_checkpoint=True)
        assert_same(weights(trainer.model), weights(llama(1)))
        trainer_in(tmp_path, 1, register={"fresh": ["data"]}).train(resume_from_checkpoint=True)

    run(work, 1)
    assert not (tmp_path / "ran").exists()


def test_another_object_in_an_accelerators_loader_file_is_refused_and_not_run(tmp_path):
    def work(rank):
        loops.with_accelerate("single", tmp_path, loops.shuffled(11, 2)).run(1, stop=2)
        (checkpoint,) = tmp_path.glob("checkpoint*")
        rewrite(checkpoint, LOADERS, put("0", "own_state", value=Touch(tmp_path / "ran")))
        engines.forget_accelerator()
        loop = loops.with_accelerate("single", tmp_path, loops.shuffled(11, 2), seed=1)
        before = loop.weights()
        with pytest.raises(dts.UnsupportedError, match=r"loaders/rank0\.pt is a pickle that would run"):
            loop.handle.resume()
        assert_same(loop.weights(), before)

    run(work, 1)
    assert not (tmp_path / "ran").exists()


def test_one_ranks_loader_file_stops_a_trainer_on_all_ranks(tmp_path):
    trainers.train("ddp", 2, tmp_path, max_steps=3)
    rewrite(tmp_path / "checkpoint-3", "loaders/rank1.pt", put("other", value=Touch(tmp_path / "ran")))

    def work(rank):
        with pytest.raises(dts.TiedSaveError, match=r"loaders/rank1\.pt is a pickle that would run"):
            trainers.make("ddp", tmp_path, llama(1)).train(resume_from_checkpoint=True)

    run(work, limit=60)


def test_load_state_does_not_read_the_loader_file(tmp_path):
    def work(rank):
        loop = loops.with_accelerate("single", tmp_path, loops.shuffled(11, 2)).run(1, stop=2)
        (checkpoint,) = tmp_path.glob("checkpoint*")
        rewrite(checkpoint, LOADERS, put("0", "own_state", value=Touch(tmp_path / "ran")))
        loop.accelerator.load_state(checkpoint)

    run(work, 1)
    assert not (tmp_path / "ran").exists()


def row(number):
    return dict.fromkeys(("input_ids", "labels"), torch.arange(number, number + 4) % VOCAB)


@dataclass
class Cursor:
    rows_read: int


class Counting(IterableDataset):
    """Each epoch goes on where the last ended, so only its own state can take it back to its place."""

    def __init__(self):
        self.cursor = Cursor(0)

    def __iter__(self):
        while True:
            self.cursor.rows_read += 1
            yield row(self.cursor.rows_read)
            if self.cursor.rows_read % 8 == 0:
                return

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.cursor = state["cursor"]


class Holding(Dataset):
    """Its state holds `thing`, and its order is the loader's shuffle."""

    def __init__(self, thing):
        self.thing = thing

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return row(index)

    def state_dict(self):
        return {"thing": self.thing}

    def load_state_dict(self, state):
        pass


class WithStatefulLoader(Trainer):
    def get_train_dataloader(self):
        return StatefulDataLoader(self.train_dataset, 2, shuffle=isinstance(self.train_dataset, Holding))


def resumes_as_unbroken(folder, rows):
    """From the middle of the second epoch."""
    options = {"cls": WithStatefulLoader, "max_steps": 8, "save_steps": 6}
    unbroken = trainer_in(folder / "unbroken", 0, rows=rows(), **options)
    unbroken.train()
    resumed = trainer_in(folder / "resumed", 1, rows=rows(), **options)
    resumed.train(resume_from_checkpoint=str(folder / "unbroken/checkpoint-6"))
    assert_same(weights(resumed.model), weights(unbroken.model))


def test_an_own_state_with_the_scripts_dataclass_resumes_from_that_state(tmp_path):
    def work(rank):
        resumes_as_unbroken(tmp_path, Counting)
        assert not warnings

    run(work, 1)
    torch.load(tmp_path / "unbroken/checkpoint-6" / LOADERS, weights_only=True)


@pytest.mark.parametrize("thing", ["runs code", "cannot be pickled"])
def test_an_own_state_that_cannot_be_loaded_safely_resumes_by_reading_again(tmp_path, thing):
    def rows():
        return Holding(Touch(tmp_path / "ran") if thing == "runs code" else threading.Lock())

    run(lambda rank: resumes_as_unbroken(tmp_path, rows), 1)
    assert not (tmp_path / "ran").exists()
