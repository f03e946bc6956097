"""What due() costs at each training step, beside one all-reduce of a number on the job's own group."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import dist_tiedsave as dts
from tests.support import ranks

CALLS = 2000


def median_seconds(call: Callable[[], object], before: Callable[[], object]) -> float:
    seconds = []
    for _ in range(CALLS):
        before()
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def measure(scratch: Path) -> dict[str, float]:
    def work(rank: int) -> dict[str, float]:
        dist.init_process_group("gloo")
        model, number = torch.nn.Linear(1, 1), torch.zeros(1)
        optimizer = torch.optim.SGD(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        checkpointer = dts.Checkpointer(scratch, state, every="1h", signals=["SIGTERM"])
        return {
            "due()": median_seconds(checkpointer.due, optimizer.step),
            "all_reduce": median_seconds(lambda: dist.all_reduce(number), optimizer.step),
        }

    return ranks.run(work, 2)[0]
