"""What meeting, planning and committing cost on many real ranks. The model is tiny, so there is little else."""

import collections
import functools
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from dist_tiedsave.compat.distributed import default_store
from dist_tiedsave.transfer import connections, team
from tests.support import ranks

RANKS = (4, 8, 16, 32)
SAVES = 5
_STORE_OPERATIONS = ("set", "get", "add", "check", "compare_set", "delete_key")


def count_calls() -> collections.Counter:
    """From now on: this process's store operations, and its messages outside the data."""
    counts: collections.Counter = collections.Counter()

    def counted(method, name_of):
        @functools.wraps(method)
        def call(*args):
            counts[name_of(*args)] += 1
            return method(*args)

        return call

    def kind_of_message(*args) -> str:
        return "data" if args[-1] >= connections.FIRST_DATA_TAG else "messages"

    for name in _STORE_OPERATIONS:
        setattr(dist.Store, name, counted(getattr(dist.Store, name), lambda *_: "store"))
    team._Ranks._start = counted(team._Ranks._start, kind_of_message)
    return counts


def _sockets() -> int:
    return len(psutil.Process().net_connections())


def on_ranks(count: int, folder: Path) -> dict[str, float]:
    """For each save after the first."""

    def work(rank: int) -> dict[str, float]:
        dist.init_process_group("gloo")
        model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(1, 64)).sum().backward()
        optimizer.step()
        checkpointer, sockets = dts.Checkpointer(folder, {"model": model, "optimizer": optimizer}), _sockets()
        checkpointer.save(0)
        dist.barrier()
        keys, counts, began = default_store().num_keys(), count_calls(), time.perf_counter()
        for step in range(SAVES):
            checkpointer.save(1 + step)
        seconds = time.perf_counter() - began
        dist.barrier()
        totals = {"seconds": seconds, "keys": default_store().num_keys() - keys, **counts}
        return {name: total / SAVES for name, total in totals.items()} | {"sockets": _sockets() - sockets}

    first, *others = ranks.run(work, count, limit=900)
    return {
        "seconds": first["seconds"],
        "store operations": first["store"] + sum(found["store"] for found in others),
        "keys left": first["keys"],
        "messages of rank 0": first["messages"],
        # The server's end of every connection to the store is rank 0's.
        "most sockets of another rank": max(found["sockets"] for found in others),
    }


def measure(scratch: Path) -> dict[int, dict[str, float]]:
    return {count: on_ranks(count, scratch / f"scale{count}") for count in RANKS}
