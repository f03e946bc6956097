"""Models that are built with no values, and what to_empty() may leave in them."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import (
    PretrainedConfig,
    PreTrainedModel,
)

from tests.support import models
from tests.support.training import batch


def on_meta(reference, cls=None):
    with torch.device("meta"):
        return (cls or type(reference))(copy.deepcopy(reference.config))


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def emptied(model, garbage):
    """After to_empty(), with known contents in place of whatever the memory held."""
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        local = getattr(tensor, "_local_tensor", tensor).data
        local.copy_(garbage(local))
    return model


def zeros(like):
    return torch.zeros_like(like)


def pointers(like):
    words = torch.tensor([0x7A3C1F40, 0x00007F12], dtype=torch.int32).repeat(like.numel())
    return words.view(like.dtype)[: like.numel()].view(like.shape)


def old_weights(like):
    return (torch.arange(like.numel()).mul(2.4).sin() / 50 + 0.003).view(like.shape).to(like.dtype)


def assert_same_buffers(model, reference):
    models.assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))


def loss_after_a_step(model, optimizer):
    model.train()(**batch(0)).loss.backward()
    optimizer.step()
    return model(**batch(1)).loss.item()


def said(text, messages):
    return [message for message in messages if text in message]


class Scaled(nn.Module):
    """Only its constructor knows `scale`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("scale", torch.arange(1.0, 65.0), persistent=False)


class Resettable(Scaled):
    def reset_parameters(self):
        self.scale.copy_(torch.arange(1.0, 65.0))


class RemoteCode(PreTrainedModel):
    """As models are written for transformers 4: `_init_weights` knows neither its buffer nor its attribute."""

    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.body = Scaled()
        self.body.offsets = torch.arange(3) * 2
        self.post_init()
