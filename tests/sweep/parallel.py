"""Exports every causal language model that AutoTP can split small, and one for each of AutoEP's presets.

Class names as arguments run only those.
"""

import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

from tests.support import environment  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"

import torch.distributed as dist

import dist_tiedsave as dts
from tests.support import parallel, ranks, reports
from tests.support.cli import cli
from tests.support.models import digests
from tests.sweep import tiny

PRESETS = {
    "MixtralForCausalLM": "mixtral",
    "Qwen2MoeForCausalLM": "qwen3_moe",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "MiniMaxM3VLForCausalLM": "minimax_m3",
}
EXACT, UNSPLIT = "exact", "not split by DeepSpeed"


def check(name, model_type, kind, folder):
    """On each of two ranks. The files must be those of the whole model, before and after a load of other values."""
    try:
        config = tiny.tiny_config(name, model_type)
        models = [tiny.build(name, config, seed) for seed in range(2)]
    except Exception:
        return UNSPLIT
    own = folder / os.environ["RANK"]
    for seed, model in enumerate(models):
        dts.save_model(model, own / f"whole{seed}")
    sizes = [param.numel() for param in models[0].parameters()]
    names = set(models[0].state_dict())
    options = parallel.config_of(kind, 2)
    if kind == "autoep":
        options["expert_parallel"]["preset_model"] = PRESETS[name]
    try:
        engine = parallel.start(f"{kind}:2:2", model=models[0], **options).model
    except Exception as error:
        return f"{UNSPLIT}: {error!r}"
    if [param.numel() for param in engine.parameters()] == sizes:
        return UNSPLIT
    if kind == "autotp" and names - set(engine.module.state_dict()):
        return "DeepSpeed drops a parameter of the model"
    try:
        dts.save_model(engine, folder / "split0")
    except dts.UnsupportedError as error:
        return f"refused: {error.cause.partition(', where ranks')[0].removeprefix('This model runs under ')}"
    dts.load_model(engine, own / "whole1")
    dts.save_model(engine, folder / "split1")
    dist.barrier()
    for seed in range(2):
        for pattern in ("*.safetensors*", "config.json"):
            if digests(folder / f"split{seed}", pattern) != digests(own / f"whole{seed}", pattern):
                return f"FAILED: {pattern} differs"
    if kind == "autoep":
        engine.save_checkpoint(str(folder / "stock"))
        dist.barrier()
        cli("consolidate", folder / "stock", own / "consolidated", "--config", own / "whole1")
        if digests(own / "consolidated") != digests(own / "whole1"):
            return "FAILED: the consolidated stock checkpoint differs"
    return EXACT


def one(name, model_type, kind):
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = ranks.run(lambda rank: check(name, model_type, kind, Path(folder)), limit=90)[0]
        except AssertionError as error:
            found = f"FAILED: {' '.join(str(error)[-400:].split())}"
    print(kind, name, found[:500], file=sys.stderr, flush=True)
    return UNSPLIT if found.startswith(UNSPLIT) else found


def page(results):
    import deepspeed
    import transformers

    lines = ["# Model parallelism", ""]
    lines += [
        f"Made by `make sweep-parallel`, with DeepSpeed {deepspeed.__version__} and transformers "
        f"{transformers.__version__}, on 2 ranks under ZeRO-2.",
        "*Exact* means that the weights and the config have the bytes of one process's export, also after a load.",
        "Under AutoEP, so have those that `consolidate` makes of DeepSpeed's own checkpoint.",
    ]
    for kind, title in (("autotp", "AutoTP"), ("autoep", "AutoEP")):
        lines += ["", f"## {title}", "", "| result | count | classes |", "|---|--:|---|"]
        by_result = {}
        for name, found in results[kind].items():
            by_result.setdefault(found, []).append(name.removesuffix("ForCausalLM"))
        for found, names in sorted(by_result.items()):
            lines.append(f"| {found} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def main(only):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    wanted = {name: kind for name, kind in tiny.architectures().items() if name in (only or causal)}
    results = {
        "autoep": {name: one(name, kind, "autoep") for name, kind in wanted.items() if name in PRESETS},
        "autotp": {name: one(name, kind, "autotp") for name, kind in wanted.items()},
    }
    print(page(results))
    if not only:
        reports.write("parallel", page(results))
    failed = any(found.startswith("FAILED") for of_kind in results.values() for found in of_kind.values())
    return failed or any(found != EXACT for found in results["autoep"].values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
