"""A plain DeepSpeed script. If it is run again it resumes, also with another stage or number of ranks.

torchrun --nproc-per-node 2 examples/train_with_deepspeed.py
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from common import build_model, counting_batch, print_loss, run_deepspeed_on_cpu

import dist_tiedsave as dts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("runs/deepspeed"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--stage", type=int, default=3, help="the ZeRO stage")
args = parser.parse_args()

if not torch.cuda.is_available():
    run_deepspeed_on_cpu()
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")

torch.manual_seed(0)
config = {
    "train_batch_size": 24,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-3, "warmup_num_steps": 5}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1_000_000},  # the default bucket takes 2 GB
}
model = build_model()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
dts.register(engine)  # the one added line

engine.load_checkpoint(args.output)  # it loads nothing if there is no checkpoint yet
for step in range(engine.global_steps + 1, args.steps + 1):
    loss = engine(**counting_batch(step, engine.device)).loss
    engine.backward(loss)
    engine.step()
    print_loss(step, f"ZeRO{args.stage}", loss)
    if step % args.save_every == 0:
        engine.save_checkpoint(args.output)

dts.save_model(engine, args.output / "final")
dist.destroy_process_group()
