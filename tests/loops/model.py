"""A tiny model with dropout, which notes the rows that it is trained on."""

import torch
from torch import nn


class Model(nn.Module):
    """In float64, so that the order in which three ranks add their gradients is far below any real difference."""

    def __init__(self, note):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)).double()
        self.note = note

    def forward(self, ids, inputs):
        if self.training:
            self.note(ids.tolist())
        return {"loss": (self.layers(inputs) - inputs.sin()).square().mean()}

    def weights(self):
        return nn.utils.parameters_to_vector(self.parameters()).tolist()


def optimizer_for(script, model):
    if script.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), lr=0.02)
