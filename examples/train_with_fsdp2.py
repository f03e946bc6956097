"""A plain FSDP2 script. If it is run again it resumes, also on another number of ranks.

torchrun --nproc-per-node 2 examples/train_with_fsdp2.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from common import build_model, counting_batch, print_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts


class MovingAverage:
    """Of a model's parameters, and sharded as they are. Any object with the last two methods can be checkpointed."""

    def __init__(self, model, decay=0.9):
        self.decay = decay
        self.averages = {name: param.detach().clone() for name, param in model.named_parameters()}

    @torch.no_grad()
    def update(self, model):
        for name, param in model.named_parameters():
            self.averages[name].lerp_(param, 1 - self.decay)

    @torch.no_grad()
    def copy_to(self, model):
        for name, param in model.named_parameters():
            param.copy_(self.averages[name])

    def state_dict(self):
        return self.averages

    def load_state_dict(self, averages):
        self.averages = averages


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("runs/fsdp2"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
model = build_model()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=5)
ema = MovingAverage(model)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
with dts.Checkpointer(args.output, state, keep=2, background=True, signals=["SIGTERM"]) as checkpointer:
    for step in range(checkpointer.resume().step + 1, args.steps + 1):  # from 1 if there is no checkpoint yet
        loss = model(**counting_batch(step, device)).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        ema.update(model)
        print_loss(step, "FSDP2", loss)
        if checkpointer.due() or step % args.save_every == 0:
            checkpointer.save(step)

ema.copy_to(model)
dts.save_model(model, args.output / "final")
dist.destroy_process_group()
