"""DeepSpeed's tensor, expert or pipeline parallelism. If it is run again it resumes, also at another degree.

torchrun --nproc-per-node 2 examples/train_model_parallel.py launch_configs/autotp.json
"""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from common import build_model, counting_rows, print_loss, run_deepspeed_on_cpu
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM

import dist_tiedsave as dts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=Path, help="autotp.json, autoep.json or pipeline.json from launch_configs/")
parser.add_argument("--output", type=Path, default=Path("runs/parallel"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
args = parser.parse_args()
config = json.loads(args.config.read_bytes())

if not torch.cuda.is_available():
    run_deepspeed_on_cpu()
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")


def build_pipeline(stages):
    """Its first and its last stage share the embedding."""
    words = ("words", nn.Embedding, 1000, 64)
    layers = [TiedLayerSpec(*words), *[LayerSpec(nn.Linear, 64, 64)] * 4]
    layers.append(TiedLayerSpec(*words, forward_fn=lambda embedding, hidden: hidden @ embedding.weight.T))
    return PipelineModule(layers, stages, loss_fn=lambda logits, labels: nn.functional.cross_entropy(logits.mT, labels))


def build_mixtral():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(vocab_size=1000, num_attention_heads=4, num_key_value_heads=4, **sizes))


def build_optimizer(params):
    """ZeRO wants experts in groups of their own."""
    return torch.optim.AdamW(configure_moe_param_groups(list(params)), lr=1e-3)


torch.manual_seed(0)
if "pipeline" in config:
    model = build_pipeline(config["pipeline"]["stages"])
else:
    model = build_mixtral() if "expert_parallel" in config else build_model()
engine, *_ = deepspeed.initialize(model=model, optimizer=build_optimizer, config=config)
dts.register(engine)  # the one added line

engine.load_checkpoint(args.output)
rows = torch.stack([row["input_ids"] for row in counting_rows(4096)]).to(engine.device)
replica, replicas = dist.get_rank(engine.data_parallel_group), engine.dp_world_size
size = engine.train_micro_batch_size_per_gpu()
done = engine.global_steps * engine.gradient_accumulation_steps()
batches = iter(rows[replica::replicas].split(size)[done:])
for step in range(engine.global_steps + 1, args.steps + 1):
    if "pipeline" in config:
        loss = engine.train_batch((tokens, tokens + 1) for tokens in batches)
    else:
        tokens = next(batches).contiguous()
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
    print_loss(step, args.config.stem, loss)
    if step % args.save_every == 0:
        engine.save_checkpoint(args.output)

dts.save_model(engine, args.output / "final")
dist.destroy_process_group()
