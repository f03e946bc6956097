"""The runs that wrote all other files in this folder. The tests resume them.

Those files stand for what commit dd40e91 wrote, so they are never written again. This was the command, in the
repository's root, where RELEASED is a checkout of that commit:

    PYTHONPATH=$RELEASED python tests/storage/format_1_dd40e91/write.py $RELEASED
"""

from tests.support import environment  # noqa: F401

# isort: split
import json
import os
import random
import shutil
import sys
from collections import defaultdict, deque
from importlib.metadata import version
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer

import dist_tiedsave as dts
from tests.storage.format_1.write import tiny_base, tiny_llama
from tests.support import engines, models, trainers
from tests.support.loops import Loop, Rows, network
from tests.support.ranks import run
from tests.support.scripts import script

HERE = Path(__file__).parent
SAVED_AT, STEPS = 3, 7
# With three batches in an epoch, this is the first step of the second.
LOOP_SAVED_AT, EPOCHS = 4, 3
CLIENT_STATE = {"epoch": 2, "note": "warm"}


class Average:
    """A stateful object: the moving average of a weight."""

    def __init__(self, weight):
        self.weight, self.value, self.updates = weight, torch.zeros_like(weight), 0

    def update(self, step):
        self.value, self.updates = 0.5 * (self.value + self.weight.detach()), self.updates + 1

    def state_dict(self):
        return {"value": self.value, "updates": self.updates}

    def load_state_dict(self, state):
        self.value, self.updates = state["value"], state["updates"]


def run_loop(folder, seed, stop=None):
    """Resumes if it can. The model has dropout and the loader shuffles, so the random states count too."""
    torch.manual_seed(seed)
    model = network()
    optimizer, average = torch.optim.AdamW(model.parameters(), 0.05), Average(model[0].weight)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = DataLoader(Rows(11), batch_size=4, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader, "average": average}
    with dts.Checkpointer(folder, state) as checkpointer:
        loop = Loop(model, optimizer, loader, checkpointer)
        loop.run(EPOCHS, stop=stop, after_step=lambda step: (scheduler.step(), average.update(step)))
    rows = [row for epoch in loop.seen.values() for row in epoch]
    return {"rows": rows, "average": average.value.flatten().tolist(), "updates": average.updates}


def write_checkpointer():
    done = run_loop("checkpointer", 0, stop=LOOP_SAVED_AT)["rows"]
    unbroken = run_loop("no checkpoints", 0)
    shutil.rmtree("no checkpoints", ignore_errors=True)
    return unbroken | {"rows": unbroken["rows"][len(done) :]}


def write_engine():
    live = script("zero2", model=tiny_llama)
    dts.register(live.model)
    live.train(range(SAVED_AT))
    live.model.save_checkpoint("engine", client_state=dict(CLIENT_STATE))
    return {"weights": models.digest(live.weights()), "losses": live.train(range(SAVED_AT, STEPS))}


def write_thinned():
    live, weights = script("single", model=tiny_llama), {}
    with dts.Checkpointer("thinned", live.state(), keep_state=1) as checkpointer:
        for step in range(SAVED_AT):
            live.train([step])
            if step > 0:
                checkpointer.save(step + 1)
                weights[f"checkpoint-{step + 1}"] = models.digest(live.weights())
    return {"weights": weights, "losses": live.train(range(SAVED_AT, STEPS))}


class Drawn(IterableDataset):
    """Endless random rows. Its state is plain data, in forms that torch.load does not take with weights_only=True."""

    def __init__(self, seed):
        self.state = {
            "numpy": numpy.random.default_rng(seed),
            "legacy": numpy.random.RandomState(seed),
            "python": random.Random(seed),
            "recent": deque([1, 2], maxlen=2),
            "counts": defaultdict(int),
            "total": numpy.int64(0),
            "order": numpy.arange(3),
        }

    def __iter__(self):
        while True:
            state = self.state
            token = state["numpy"].integers(9) + state["legacy"].randint(9) + state["python"].randrange(9)
            state["counts"][int(token) % 2] += 1
            state["total"] += token
            row = [*state["recent"], token, state["counts"][0], state["total"], *state["order"]]
            state["recent"].append(int(token))
            tokens = torch.tensor(row) % models.VOCAB
            yield {"input_ids": tokens, "labels": tokens}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class WithStatefulLoader(Trainer):
    def get_train_dataloader(self):
        return StatefulDataLoader(self.train_dataset, batch_size=2)


def stream_trainer(folder, seed):
    options = {"max_steps": STEPS, "save_steps": SAVED_AT, "logging_steps": 1, "rows": Drawn(seed)}
    return trainers.make("single", folder, tiny_llama(seed), cls=WithStatefulLoader, **options)


def losses_after_the_save(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][SAVED_AT:]


def write_stream():
    trainer = stream_trainer("stream", 0)
    trainer.train()
    for later in set(Path("stream").iterdir()) - {Path(f"stream/checkpoint-{SAVED_AT}")}:
        shutil.rmtree(later)
    return {"losses": losses_after_the_save(trainer)}


def write_model_pickle():
    model = tiny_base()
    dts.register(model, max_shard_size=1000)
    torch.save(model, "registered_model.pt")
    return {"weights": models.digest(models.weights(model))}


def write_accelerator_pickle():
    accelerator = engines.start("single")
    dts.register(accelerator, max_shard_size=40)
    torch.manual_seed(0)
    model = network()
    loader = DataLoader(list(range(11)), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05), loader)
    torch.save({"accelerator": accelerator, "model": model, "optimizer": optimizer}, "registered_accelerator.pt")
    return {"weights": models.digest(models.weights(model))}


def main(released):
    def on_released(write, ranks=1):
        def work(rank):
            assert Path(dts.__file__).is_relative_to(released), dts.__file__
            if ranks == 1:
                engines.start_process_group("single")
            return write()

        return run(work, ranks, limit=300)[0]

    os.chdir(HERE)  # paths get into the pickles, so they are all relative
    libraries = ("torch", "accelerate", "deepspeed", "transformers", "torchdata", "numpy")
    recorded = {
        "versions": {name: version(name) for name in libraries},
        "checkpointer": on_released(write_checkpointer),
        "engine": on_released(write_engine, 2),
        "thinned": on_released(write_thinned),
        "stream": on_released(write_stream),
        "registered_model": on_released(write_model_pickle),
        "registered_accelerator": on_released(write_accelerator_pickle),
    }
    Path("recorded.json").write_text(json.dumps(recorded, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
