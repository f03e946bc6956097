"""An ordinary Accelerate script. It runs under every file in launch_configs/, and resumes if it is run again."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, broadcast_object_list, set_seed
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
project = ProjectConfiguration(str(args.output), automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(project_config=project)
dts.register(accelerator)  # the one added line

set_seed(0)
model = build_model(args.model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader(counting_rows(args.steps * 2 * accelerator.num_processes), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

# Only rank 0 needs to see the checkpoints, so it decides.
if broadcast_object_list([any(args.output.glob("checkpoints/*/tiedsave.json"))])[0]:
    accelerator.load_state()
done = project.iteration * args.save_every

model.train()
for step, batch in enumerate(accelerator.skip_first_batches(loader, done), start=done + 1):
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} on {accelerator.distributed_type.value}: loss {loss.item():.6f}")
    if step % args.save_every == 0:
        accelerator.save_state()

accelerator.save_model(model, args.output / "final")
accelerator.wait_for_everyone()
accelerator.end_training()
