"""`make demo`: trains under DeepSpeed on 2 ranks, saves, resumes and reloads, beside the stock save."""

import argparse
import logging
import os
import shutil
import sys
import warnings
from pathlib import Path

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"

import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from common import build_model, counting_rows, model_class, use_cpu_if_no_gpu
from safetensors.torch import load_file
from torch.utils.data import default_collate

import dist_tiedsave as dts


def start(stage):
    use_cpu_if_no_gpu()
    zero = {"stage": stage, "reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    zero |= {"stage3_param_persistence_threshold": 1000}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config, zero3_init_flag=False))
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # so that from_pretrained builds a whole model
    return accelerator


def train(accelerator, model, steps):
    losses = []
    model.train()
    for step in steps:
        first = (step * accelerator.num_processes + accelerator.process_index) * 2
        batch = default_collate(counting_rows(first + 2)[first:])
        loss = model(**{name: value.to(accelerator.device) for name, value in batch.items()}).loss
        accelerator.backward(loss)  # under DeepSpeed this also steps the optimizer
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logits(model, device):
    tokens = counting_rows(1)[0]["input_ids"][None].to(device)
    model.eval()
    return model(input_ids=tokens, labels=tokens).logits.cpu()


def live_weights(module):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: value.cpu().clone() for name, value in module.state_dict().items()}


def describe(folder, expected):
    files = list(folder.glob("*.safetensors"))
    tensors = {name: value for file in files for name, value in load_file(file).items()}
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return f"{megabytes:.3f} MB, {sum(v.numel() for v in tensors.values()):,} of {expected:,} parameters"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name; by default, a small built-in Llama")
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--output", type=Path, default=Path("runs/demo"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    accelerator = start(args.stage)
    transformers.set_seed(0)
    module = build_model(args.model)
    count = module.num_parameters()
    model, _ = accelerator.prepare(module, torch.optim.AdamW(module.parameters(), lr=1e-4))
    train(accelerator, model, range(3))

    if accelerator.is_main_process:
        shutil.rmtree(args.output / "stock", ignore_errors=True)
        (args.output / "stock").mkdir(parents=True)
        accelerator.save(module.state_dict(), args.output / "stock/model.safetensors", safe_serialization=True)

    dts.register(accelerator)
    checkpoint = accelerator.save_state(args.output / "checkpoint")
    unbroken = train(accelerator, model, range(3, 5))
    accelerator.load_state(checkpoint)
    resumed = train(accelerator, model, range(3, 5))
    report = dts.save_model(model, args.output / "export")
    weights, live_logits = live_weights(module), logits(model, accelerator.device)
    accelerator.end_training()
    if not accelerator.is_main_process:
        return 0

    reloaded = model_class(args.model).from_pretrained(args.output / "export")
    for param in reloaded.parameters():
        param.data = param.data.to(accelerator.device, copy=True)
    equal = sum(torch.equal(value.cpu(), weights[name]) for name, value in reloaded.state_dict().items())
    gap = (logits(reloaded.to(accelerator.device), accelerator.device) - live_logits).abs().max().item()
    passed = equal == len(weights) and gap == 0 and resumed == unbroken
    print(
        f"\n{type(module).__name__}, ZeRO-{args.stage} on {accelerator.num_processes} ranks",
        f"  stock accelerator.save     {describe(args.output / 'stock', count)}",
        f"  dist_tiedsave.save_model   {describe(args.output / 'export', count)}",
        f"  ties stored once           {', '.join(f'{a} = {b}' for a, b in report.ties.items()) or 'none'}",
        f"  losses, unbroken run       {unbroken}",
        f"  losses, after load_state   {resumed}",
        f"  from_pretrained, weights   {equal} of {len(weights)} equal to the live model's",
        f"  from_pretrained, logits    largest difference {gap}",
        "Every weight and the logits are equal." if passed else "FAILED",
        sep="\n",
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
