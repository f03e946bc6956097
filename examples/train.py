"""An ordinary Accelerate script. It runs under every file in launch_configs/, and resumes if it is run again."""

import argparse
import signal
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from common import build_model, counting_rows, use_cpu_if_no_gpu
from torch.utils.data import DataLoader

import dist_tiedsave as dts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="a hub name; by default, a small built-in Llama")
parser.add_argument("--output", type=Path, default=Path("runs/train"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
args = parser.parse_args()

use_cpu_if_no_gpu()
accelerator = Accelerator(project_config=ProjectConfiguration(total_limit=2))
handle = dts.register(accelerator, folder=args.output / "checkpoints", signals=[signal.SIGTERM, signal.SIGUSR1])

set_seed(0)
model = build_model(args.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader(counting_rows(4096), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for step, batch in zip(range(handle.resume().step + 1, args.steps + 1), loader, strict=False):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} on {accelerator.distributed_type.value}: loss {loss.item():.6f}", flush=True)
    if handle.due() or step % args.save_every == 0:
        accelerator.save_state()  # after a signal, this also ends the job

accelerator.save_model(model, args.output / "final")
accelerator.wait_for_everyone()
accelerator.end_training()
