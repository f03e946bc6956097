"""Training loops over numbered rows, which note what they train on. The model is tiny, and has dropout."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dist_tiedsave as dts
from tests.support import engines


class Rows(Dataset):
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Stream(IterableDataset):
    def __init__(self, count, first=0):
        self.count, self.first = count, first

    def __iter__(self):
        return iter(range(self.first, self.count))


def noisy_collate(rows):
    """Draws from the global generator, as a collator for masked language modelling does."""
    return torch.tensor(rows) + torch.rand(len(rows)) / 2


def network():
    return nn.Sequential(nn.Linear(1, 7), nn.Dropout(0.3), nn.Linear(7, 1))


@dataclass
class Loop:
    """Through an Accelerator if there is one, and otherwise through a Checkpointer."""

    model: Any
    optimizer: Any
    loader: Any
    handle: Any
    accelerator: Any = None
    # The rows of each epoch, on this rank.
    seen: dict = field(default_factory=dict)
    start: Any = None

    def save(self, step):
        return self.accelerator.save_state() if self.accelerator else self.handle.save(step)

    def run(self, epochs, *, stop=None, after_epoch=lambda: None, after_step=lambda step: None):
        """Resumes, and trains to the end or to a checkpoint of the step `stop`."""
        self.start = self.handle.resume()
        step = self.start.step
        for epoch in range(self.start.epoch, epochs):
            if hasattr(self.loader.sampler, "set_epoch") and not self.accelerator:
                self.loader.sampler.set_epoch(epoch)
            for batch in self.loader:
                self.seen.setdefault(epoch, []).extend(batch.long().tolist())
                if not self.step(batch):
                    continue
                step += 1
                after_step(step)
                if self.handle.due() or step == stop:
                    self.save(step)
                if step == stop:
                    return self
            after_epoch()
        return self

    def step(self, batch):
        """Whether the optimizer has stepped."""
        inputs = batch.float()[:, None] / 10
        if self.accelerator is None:
            self.model(inputs).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return True
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(inputs).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.accelerator.sync_gradients

    def weights(self):
        return engines.gathered(self.model)


def with_accelerate(engine, folder, loader, *, seed=0, register=(), **start):
    accelerator = engines.start(engine, **start)
    handle = dts.register(accelerator, folder=folder, **dict(register))
    torch.manual_seed(seed)
    model = network()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05, 0.9), loader())
    return Loop(model, optimizer, loader, handle, accelerator)


def with_checkpointer(folder, loader, *, seed=0, **options):
    """On as many ranks as the process group has, if there is one."""
    torch.manual_seed(seed)
    model = nn.parallel.DistributedDataParallel(network()) if dist.is_initialized() else network()
    optimizer, data = torch.optim.SGD(model.parameters(), 0.05, 0.9), loader()
    checkpointer = dts.Checkpointer(folder, {"model": model, "optimizer": optimizer, "data": data}, **options)
    return Loop(model, optimizer, data, checkpointer)


def shuffled(count, batch_size, **options):
    return lambda: DataLoader(Rows(count), batch_size=batch_size, shuffle=True, **options)
