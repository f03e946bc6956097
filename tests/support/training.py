"""A training loop whose global batch is the same on 1 to 4 ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import dist_tiedsave as dts
from tests.support import engines, models

GLOBAL_BATCH = 12


def batch(step, rank=0, ranks=1):
    tokens = torch.randint(models.VOCAB, (GLOBAL_BATCH, 8), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens.chunk(ranks)[rank], "labels": tokens.chunk(ranks)[rank]}


@dataclass
class Job:
    accelerator: Any
    handle: Any
    model: Any
    optimizer: Any
    scheduler: Any = None

    def train(self, steps):
        """The loss of each step, averaged over the ranks."""
        accelerator, losses = self.accelerator, []
        self.model.train()
        for step in steps:
            inputs = batch(step, accelerator.process_index, accelerator.num_processes)
            loss = self.model(**{name: value.to(accelerator.device) for name, value in inputs.items()})["loss"]
            accelerator.backward(loss)
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            self.optimizer.zero_grad()
            total = loss.detach().double()
            if accelerator.num_processes > 1:
                dist.all_reduce(total)
            losses.append(total.item() / accelerator.num_processes)
        return losses

    def rates(self, steps):
        """The learning rate that each step uses."""
        found = []
        for step in steps:
            found.append(self.optimizer.param_groups[0]["lr"])
            self.train([step])
        return found

    def weights(self):
        return engines.gathered(self.model)


def job(engine, precision="no", *, model=models.llama, seed=0, optimizer=None, scheduler=None, register=(), **start):
    """With `register=None` everything is stock; otherwise it has the options of dts.register."""
    accelerator = engines.start(engine, precision, **start)
    handle = None if register is None else dts.register(accelerator, **dict(register))
    prepared = engines.prepare(accelerator, engine, model(seed), optimizer, scheduler)
    torch.manual_seed(1000 * seed + accelerator.process_index)
    return Job(accelerator, handle, *prepared)


def two_groups(model):
    params = [param for param in model.parameters() if param.requires_grad]
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    norms = [param for name, param in named if "norm" in name]
    rest = [param for param in params if not any(param is norm for norm in norms)]
    return torch.optim.AdamW([{"params": rest}, {"params": norms, "lr": 0.02, "weight_decay": 0.0}], lr=0.01)


def linear_decay(length):
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / length))
