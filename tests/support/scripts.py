"""The loop of `training.py` as a plain torchrun script has it, with no Accelerator."""

from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from dist_tiedsave.compat.base import at_least
from tests.support import engines, models
from tests.support.training import batch, linear_decay

PLAIN_ENGINES = ["single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3"]
LENGTH = 7


def give_cpu_streams_events():
    """FSDP2 waits on streams in a forward pass, and torch 2.6's stand-in for a CPU lacks the methods."""
    if not at_least("torch", "2.8"):
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None


def adamw(model):
    """As Trainer's default, which has no weight decay."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)


def mean_over_ranks(loss):
    total = loss.detach().double()
    if dist.is_initialized():
        dist.all_reduce(total)
        total /= dist.get_world_size()
    return total.item()


@dataclass
class Script:
    model: Any
    optimizer: Any
    scheduler: Any

    def state(self):
        if isinstance(self.model, deepspeed.DeepSpeedEngine):
            return {"model": self.model}
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        """The loss of each step, averaged over the ranks."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        losses = []
        for step in steps:
            loss = self.model(**batch(step, rank, ranks))["loss"]
            if isinstance(self.model, deepspeed.DeepSpeedEngine):
                self.model.backward(loss)
                self.model.step()
            else:
                loss.backward()
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            losses.append(mean_over_ranks(loss))
        return losses

    def weights(self):
        return engines.gathered(self.model)


def script(engine, *, model=models.llama, seed=0, optimizer=adamw, precision="no", **config):
    live, schedule = model(seed), linear_decay(LENGTH)
    if engine != "single":
        dist.init_process_group("gloo")
    if engine in engines.ZERO:
        engines.let_deepspeed_use_fp16()
        config = engines.zero_config(int(engine[-1]), precision, **config)
        live, built, _, scheduler = deepspeed.initialize(
            model=live, optimizer=optimizer(live), lr_scheduler=schedule, config=config
        )
    else:
        live = _wrapped(engine, live)
        built = optimizer(live)
        scheduler = schedule(built)
    engines.assert_wrapped(engine, live)
    torch.manual_seed(1000 * seed + (dist.get_rank() if dist.is_initialized() else 0))
    return Script(live, built, scheduler)


def _wrapped(engine, model):
    if engine == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp1":
        engines.let_stock_fsdp1_save_on_cpu()
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    if engine == "fsdp2":
        give_cpu_streams_events()
        # On a CPU, torch 2.6 takes its own second gather of a parameter for a change that autograd must refuse.
        reshard = at_least("torch", "2.8")
        for layer in model.model.layers:
            fully_shard(layer, reshard_after_forward=reshard)
        return fully_shard(model)
    return model
