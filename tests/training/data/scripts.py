"""Runs a script with and without stops, and compares the two."""

import torch

from tests.support.loops import network
from tests.support.models import assert_same


class Script:
    """`train` takes one batch. A script is a function of this, and returns at its `stop`."""

    def __init__(self, folder, seed, stop):
        torch.manual_seed(seed)
        self.folder, self.stop, self.model, self.seen = folder, stop, network(), []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, 0.9)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def backward(self, batch):
        self.seen.append(batch.long().tolist())
        self.model(batch.float()[:, None] / 10).square().mean().backward()

    def train(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stops(self, checkpointer, step):
        if step == self.stop:
            checkpointer.save(step)
        return step == self.stop


def check(script, folder, *histories, same_weights=True):
    def once(folder, seed, stop):
        live = Script(folder, seed, stop)
        script(live)
        return live

    unbroken = once(folder / "unbroken", 0, None)
    for number, stops in enumerate(histories):
        parts = [once(folder / str(number), seed, stop) for seed, stop in enumerate([*stops, None])]
        assert [batch for part in parts for batch in part.seen] == unbroken.seen, stops
        if same_weights:
            assert_same(parts[-1].model.state_dict(), unbroken.model.state_dict())


def by_hand(live, batch, *, through_data):
    """As SAM and a captured graph do, this steps without the optimizer's hooks."""
    live.backward(batch)
    with torch.no_grad():
        for param in live.model.parameters():
            (param.data if through_data else param).sub_(param.grad, alpha=0.05)
            param.grad.data.zero_()
