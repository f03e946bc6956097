"""The same with Trainer. Run it with python, or under any file in launch_configs/. Run it again to resume."""

import argparse
import os

import torch
from common import build_model, counting_rows, use_cpu_if_no_gpu
from transformers import Trainer, TrainingArguments, set_seed

import dist_tiedsave as dts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="a hub name; by default, a small built-in Llama")
parser.add_argument("--output", default="runs/trainer")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

use_cpu_if_no_gpu()
training = TrainingArguments(
    args.output,
    max_steps=args.steps,
    save_steps=5,
    save_total_limit=2,
    bf16=os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16",  # DeepSpeed needs it to match the launch config
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
)
set_seed(0)
trainer = Trainer(build_model(args.model), training, train_dataset=counting_rows(512))
dts.register(trainer, signals=["SIGTERM", "SIGUSR1"]).resume()  # the one added line

trainer.train()
trainer.save_model(f"{args.output}/final")
