"""One rank's share of a real job: what a background save costs beside real steps, and what async DCP does."""

import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dist_tiedsave as dts
from benchmarks.contenders import OURS, Training
from benchmarks.measure import DISK, summary
from tests.support.environment import ON_GPU

RIVAL = "torch DCP, async, with pinned and overlapped staging"
# Sequences and their length, and how many such batches make a step.
BATCH, ACCUMULATION = ((4, 2048), 4) if ON_GPU else ((1, 8), 1)

# A save that has failed is never on disk.
MOST_STEPS = 1000

# What the next update of the weights has to wait for, and whether the checkpoint is on disk.
Pending = tuple[Callable[[], object], Callable[[], bool]]


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _step(live: Training, before_update: Callable[[], object] = lambda: None) -> None:
    device = live.accelerator.device
    for _ in range(ACCUMULATION):
        tokens = torch.randint(64, BATCH, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU):
            loss = live.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        live.accelerator.backward(loss)
    before_update()
    live.optimizer.step()
    live.optimizer.zero_grad()


def _seconds_of_a_step(live: Training) -> float:
    began = _now()
    _step(live)
    return _now() - began


def measure(live: Training, scratch: Path, rounds: int) -> dict[str, dict]:
    """The stall, and the time lost until the checkpoint is on disk. A first round, which gets memory, is not timed."""
    stager = DefaultStager(StagingOptions(ON_GPU, True, True, ON_GPU))
    group = dist.new_group(backend="gloo")

    def ours(folder: Path) -> Pending:
        live.accelerator.save_state(folder)
        return lambda: None, (folder / "tiedsave.json").exists

    def rival(folder: Path) -> Pending:
        response = dcp.async_save(
            live.for_dcp(state=True),
            checkpoint_id=folder,
            process_group=group,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=stager,
        )
        upload: Future = response.upload_completion
        return response.staging_completion.result, lambda: upload.done() and upload.result() is not None

    step = statistics.median(_seconds_of_a_step(live) for _ in range(3))
    tables: dict[str, dict] = {"stall": {}, f"time lost, beside steps of {step:.2f} s": {}}
    with dts.register(live.accelerator, background=True) as handle:
        for name, start in {OURS: ours, RIVAL: rival}.items():
            taken = []
            for _ in range(rounds + 1):
                began = _now()
                before_update, is_on_disk = start(scratch / "job")
                stall, steps = time.perf_counter() - began, 0
                while not (steps and is_on_disk()) and steps < MOST_STEPS:
                    _step(live, before_update)
                    steps += 1
                handle.wait()
                taken.append((stall, _now() - began - steps * step))
                nbytes = DISK.size(scratch / "job")
                shutil.rmtree(scratch / "job")
            for table, seconds in zip(tables.values(), zip(*taken[1:], strict=True), strict=True):
                table[name] = summary(list(seconds), nbytes, [])
    stager.close()
    return tables
