"""Loaders that are made after the resume, once or for each epoch. The oracle is the same script, run without a stop."""

import functools
import inspect

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_tiedsave as dts
from tests.support.loops import Rows
from tests.training.data.scripts import Script, check

EPOCHS = 4


def seeded(seed):
    return torch.Generator().manual_seed(seed)


LOADERS = {
    "plain": lambda epoch: DataLoader(Rows(9), 3, shuffle=True),
    "draws its own seed": lambda epoch: StatefulDataLoader(Rows(9), 3, shuffle=True),
    "always the same seed": lambda epoch: DataLoader(Rows(9), 3, shuffle=True, generator=seeded(7)),
    "the epoch's seed": lambda epoch: StatefulDataLoader(Rows(9), 3, shuffle=True, generator=seeded(7 + epoch)),
    "a random subset": lambda epoch: DataLoader(Subset(Rows(30), torch.randperm(30)[:9].tolist()), 3, shuffle=True),
}


def is_stopped_after_epoch(live, checkpointer, loader, epoch):
    live.state["data"] = loader
    for batch in loader:
        live.train(batch)
    return live.stops(checkpointer, 3 * (epoch + 1))


def once(live, make):
    with dts.Checkpointer(live.folder, live.state) as checkpointer:
        start = checkpointer.resume()
        loaders = {}
        for split in ("train", "validation"):
            loaders[split] = make(0)
        for epoch in range(start.epoch, EPOCHS):
            if is_stopped_after_epoch(live, checkpointer, loaders["train"], epoch):
                return


def in_a_for_loop(live, make):
    with dts.Checkpointer(live.folder, live.state) as checkpointer:
        for epoch in range(checkpointer.resume().epoch, EPOCHS):
            if is_stopped_after_epoch(live, checkpointer, make(epoch), epoch):
                return


def in_a_while_loop(live, make):
    with dts.Checkpointer(live.folder, live.state) as checkpointer:
        epoch = checkpointer.resume().epoch
        while epoch < EPOCHS and not is_stopped_after_epoch(live, checkpointer, make(epoch), epoch):
            epoch += 1


def all_in_advance(live, make):
    with dts.Checkpointer(live.folder, live.state) as checkpointer:
        start = checkpointer.resume()
        loaders = [make(epoch) for epoch in range(EPOCHS)]
        for epoch in range(start.epoch, EPOCHS):
            if is_stopped_after_epoch(live, checkpointer, loaders[epoch], epoch):
                return


@pytest.mark.parametrize(
    ("script", "loader"),
    [
        *((once, name) for name in LOADERS if name != "a random subset"),
        *((script, name) for script in (in_a_for_loop, in_a_while_loop) for name in LOADERS),
        (all_in_advance, "the epoch's seed"),
    ],
)
def test_the_next_epoch_has_the_unbroken_runs_shuffle(tmp_path, script, loader):
    check(functools.partial(script, make=LOADERS[loader]), tmp_path, [3], [6], [3, 6, 9])


def test_the_loaders_constructor_keeps_its_signature_and_is_put_back(tmp_path):
    once(Script(tmp_path, 0, 3), LOADERS["plain"])
    stock = DataLoader.__init__
    with dts.Checkpointer(tmp_path, Script(tmp_path, 1, None).state) as checkpointer:
        checkpointer.resume()
        assert inspect.signature(DataLoader.__init__) == inspect.signature(stock)
        assert len(DataLoader(dataset=Rows(9), batch_size=3)) == 3
    assert DataLoader.__init__ is stock
