"""Saves or resumes a run through Accelerate and through Trainer, and prints as JSON how it went on."""

from tests.support import environment  # noqa: F401

# isort: split
import argparse
import json
from pathlib import Path

import torch
from transformers import Trainer

from tests.support import trainers
from tests.support.ranks import run
from tests.support.training import job, linear_decay


def accelerate(folder, *, resume):
    def work(rank):
        live = job("zero2" if resume else "zero3", seed=int(resume), scheduler=linear_decay(40))
        if resume:
            live.accelerator.load_state(folder)
        else:
            live.train(range(3))
            live.accelerator.save_state(folder)
        return [*live.train(range(3, 7)), torch.rand(()).item()]  # the draw shows that the RNG state came along

    return run(work)[0]


class MeanLoss(Trainer):
    """Releases of transformers count a batch's tokens differently, which would scale the gradients."""

    def compute_loss(self, model, inputs, **_):
        return model(input_ids=inputs["input_ids"], labels=inputs["labels"])["loss"]


def trainer(folder, *, resume):
    """Each step has all the rows, since the two stacks need not shuffle them alike."""
    options = {"rows": trainers.ROWS[:12], "seed": int(resume), "cls": MeanLoss}
    if resume:
        final = trainers.train("single", 1, folder / "resumed", resume=str(folder / "checkpoint-3"), **options)
    else:
        final = trainers.train("zero3", 2, folder, **options)
    return final["model.norm.weight"].tolist()


def both(folder, *, resume):
    return {"accelerate": accelerate(folder / "a", resume=resume), "trainer": trainer(folder / "t", resume=resume)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()
    unbroken = both(args.save, resume=False) if args.save else None
    resumed = both(args.resume, resume=True) if args.resume else None
    print(json.dumps({"torch": torch.__version__, "unbroken": unbroken, "resumed": resumed}))
