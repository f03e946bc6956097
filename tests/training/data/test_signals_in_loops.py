"""A signal ends in a checkpoint, also in a loop whose steps no hook tells of."""

import json
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.support.loops import Rows
from tests.training.data.scripts import Script, by_hand


def replacing_the_optimizer(live, batch, step):
    if step == 2:
        live.optimizer = live.state["optimizer"] = torch.optim.SGD(live.model.parameters(), 0.01, 0.9)
    live.train(batch)


@pytest.mark.parametrize(
    "train",
    [
        replacing_the_optimizer,
        lambda live, batch, step: by_hand(live, batch, through_data=False),
        lambda live, batch, step: live.train(batch) if step < 2 else by_hand(live, batch, through_data=True),
    ],
    ids=["a new optimizer", "SAM", "a graph"],
)
def test_a_signal_ends_in_a_checkpoint_at_the_right_place(tmp_path, train):
    live = Script(tmp_path, 0, None)
    live.state["data"] = DataLoader(Rows(200), 2)
    with dts.Checkpointer(tmp_path, live.state, signals=["SIGUSR1"]) as checkpointer, pytest.raises(SystemExit):
        for step, batch in enumerate(live.state["data"], start=1):
            train(live, batch, step)
            if step == 5:
                signal.raise_signal(signal.SIGUSR1)
            if checkpointer.due():
                checkpointer.save(step)
    (manifest,) = tmp_path.glob("*/tiedsave.json")
    assert json.loads(manifest.read_text())["state"]["data"][0]["samples"] == 2 * len(live.seen)
