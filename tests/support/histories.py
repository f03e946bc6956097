"""A tiny run with a Checkpointer, whose weights say which save they are of."""

import os

import torch
from safetensors.torch import load_file

import dist_tiedsave as dts


class Job:
    """What one start of a script builds."""

    def __init__(self, folder, **options):
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.model(torch.ones(2)).backward()
        self.optimizer.step()
        self.checkpointer = dts.Checkpointer(folder, {"model": self.model, "optimizer": self.optimizer}, **options)

    @property
    def mark(self):
        return self.model.bias.item()

    def save(self, *steps, mark=None):
        """Each checkpoint's bias is `mark`, or else its step."""
        for step in steps:
            self.model.bias.data.fill_(step if mark is None else mark)
            self.checkpointer.save(step)
        self.checkpointer.wait()
        return self

    def resume(self, path=None):
        self.position = self.checkpointer.resume(path)
        return self

    def diverge(self, where="weight", value=float("nan")):
        weight = self.model.weight
        (weight.data if where == "weight" else self.optimizer.state[weight][where])[0, 0] = value
        return self


def steps_in(folder):
    """Nothing else may be in it."""
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir(folder))


def mark_of(checkpoint):
    return load_file(checkpoint / "model.safetensors")["bias"].item()
