"""`dist-tiedsave consolidate --merge` beside PEFT's merge and save, each as a whole command from a cold cache."""

import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.consolidate import compare_commands
from benchmarks.contenders import OURS
from benchmarks.models import llama, randomize
from tests.support import ranks

WITH_PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM

adapter, out, base = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), adapter)
model.merge_and_unload().save_pretrained(out)
"""


def measure(scratch: Path, scale: float, deeper: int, rounds: int) -> dict[str, dict]:
    """A bf16 base with `deeper` times its layers, and LoRA of rank 16 on every linear layer."""
    source, out = scratch / "lora", scratch / "out"
    base, adapter = source / "base", source / "adapter"

    def save(rank: int) -> None:
        model = llama(scale, torch.bfloat16, deeper)
        randomize([param.data for param in model.parameters()])
        model.save_pretrained(base)
        config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
        get_peft_model(model, config).save_pretrained(adapter)

    ranks.run(save, 1, limit=900)
    commands = {
        OURS: ["-m", "dist_tiedsave", "consolidate", adapter, out, "--merge", base],
        "merge_and_unload, save_pretrained": ["-c", WITH_PEFT, adapter, out, base],
    }
    rows = compare_commands(commands, source, out, rounds)
    shutil.rmtree(source)
    return rows
