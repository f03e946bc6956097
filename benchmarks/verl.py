"""`dist-tiedsave consolidate` of a verl folder beside scripts that join its files in memory, from a cold cache."""

import shutil
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from benchmarks.consolidate import compare_commands
from benchmarks.contenders import OURS
from benchmarks.models import llama, randomize
from tests.support import ranks

RANKS = 2
JOIN = f"""
import sys
import torch
import torch.distributed.tensor

source, out = sys.argv[1:]
files = [f"{{source}}/model_world_size_{RANKS}_rank_{{rank}}.pt" for rank in range({RANKS})]
shards = [torch.load(file, weights_only=False) for file in files]
weights = {{name: torch.cat([shard.pop(name)._local_tensor for shard in shards]) for name in list(shards[0])}}
"""
SAVE_PRETRAINED = """
from transformers import AutoConfig, AutoModelForCausalLM

config = AutoConfig.from_pretrained(f"{source}/huggingface")
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config)
model.save_pretrained(out, state_dict=weights)
"""
SAVE_FILE = """
import os
from safetensors.torch import save_file

os.mkdir(out)
save_file(weights, f"{out}/model.safetensors")
"""


def _save(folder: Path, scale: float, rank: int) -> None:
    dist.init_process_group("gloo")
    model = llama(scale, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    randomize([param.to_local().detach() for param in model.parameters()])
    torch.save(model.state_dict(), folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        model.config.save_pretrained(folder / "huggingface")


def measure(scratch: Path, scale: float, rounds: int) -> dict[str, dict]:
    source, out = scratch / "actor", scratch / "out"
    source.mkdir()
    ranks.run(partial(_save, source, scale), RANKS, limit=900)
    commands = {
        OURS: ["-m", "dist_tiedsave", "consolidate", source, out, "--dtype", "float32"],
        "load, join, save_pretrained": ["-c", JOIN + SAVE_PRETRAINED, source, out],
        "load, join, save_file": ["-c", JOIN + SAVE_FILE, source, out],
    }
    rows = compare_commands(commands, source, out, rounds)
    shutil.rmtree(source)
    return rows
