"""Runs the real planner as rank 0 would, for models and clusters that are not here."""

import math
import pickle
import time
import tracemalloc
from dataclasses import replace

import torch

from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, parse_size
from dist_tiedsave.core.plan import make_plan
from dist_tiedsave.core.routes import RankLocation, make_routes
from dist_tiedsave.core.sharding import ShardIndex
from dist_tiedsave.core.tensors import TensorSet, in_stripe

# Width, MLP width and depth of Llama 3.1. Both have 128,256 tokens and 1,024 columns of keys and values.
MODELS = {"70B": (8192, 28672, 80), "405B": (16384, 53248, 126)}
RANKS, PER_NODE = (8, 64, 256, 1024), 8


def llama_shapes(width: int, mlp: int, depth: int) -> dict[str, tuple[int, ...]]:
    layer = {"q": (width, width), "k": (1024, width), "v": (1024, width), "o": (width, width)}
    layer |= {"gate": (mlp, width), "up": (mlp, width), "down": (width, mlp), "norm1": (width,), "norm2": (width,)}
    ends = {"embed": (128_256, width), "head": (128_256, width), "norm": (width,)}
    return ends | {f"layers.{index}.{name}": shape for index in range(depth) for name, shape in layer.items()}


def _plan(shapes: dict[str, tuple[int, ...]], ranks: int, *, state: bool) -> dict:
    def described(prefix: str, dtype: torch.dtype) -> list:
        stripes = (torch.empty(-(-math.prod(shape) // ranks), dtype=dtype, device="meta") for shape in shapes.values())
        return [
            replace(in_stripe(shape, stripe, 0, ranks, ShardIndex("all", 0)), name=prefix + name)
            for (name, shape), stripe in zip(shapes.items(), stripes, strict=True)
        ]

    sets = [TensorSet("model", tuple(described("", torch.bfloat16)))]
    if state:
        moments = [t for key in ("master/", "exp_avg/", "exp_avg_sq/") for t in described(key, torch.float32)]
        sets.append(TensorSet("optimizer/state", tuple(moments)))
    plan = make_plan(sets, parse_size(DEFAULT_SHARD_SIZE))
    plan.outline()
    places = [RankLocation(f"node{rank // PER_NODE}", True, None, (rank,)) for rank in range(ranks)]
    pickle.loads(pickle.dumps(make_routes(plan, places, "auto")))
    return {
        "tensors": sum(len(tensor_set.tensors) for tensor_set in sets),
        "ranks": ranks,
        "files": len(plan.files),
        "bytes": plan.nbytes,
    }


def simulate(shapes: dict[str, tuple[int, ...]], ranks: int, *, state: bool = False) -> dict:
    began = time.perf_counter()
    result = _plan(shapes, ranks, state=state)
    seconds = time.perf_counter() - began
    tracemalloc.start()
    _plan(shapes, ranks, state=state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result | {"plan_seconds": seconds, "plan_memory": peak}


def measure() -> dict[str, dict]:
    results = {"1,000 tensors": simulate({f"t.{i}": (4096 + i, 4096) for i in range(1000)}, 1024)}
    for name, sizes in MODELS.items():
        for ranks in RANKS:
            results[f"{name} with Adam, {ranks} ranks"] = simulate(llama_shapes(*sizes), ranks, state=True)
    return results
