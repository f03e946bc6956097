"""What a background save costs the training beside it."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dist_tiedsave as dts
from benchmarks.contenders import CHUNK, OURS, Training
from benchmarks.measure import Contender, compare, flush

ASYNC, COPY, NO_CHECKPOINT = "torch DCP, async", "floor: one copy of an even share", "no checkpoint"
PROCESS = "floor: a copy, then another process writes"
STEPS = 3
# The stand-in for a step on a GPU: this many small operations, each of which gives up the interpreter lock.
LAUNCHES = 500_000


def _async_saver(live: Training) -> Callable[[Path], object]:
    group = dist.new_group(backend="gloo")
    return lambda folder: dcp.async_save(live.for_dcp(state=True), checkpoint_id=folder, process_group=group)


def _copier(live: Training) -> Callable[[Path], None]:
    share = live.own_state()
    copies = [torch.zeros_like(tensor, device="cpu") for tensor in share]

    def copy(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for target, tensor in zip(copies, share, strict=True):
            target.copy_(tensor)

    return copy


def _writer_in_a_process(live: Training) -> Callable[[Path], subprocess.Popen]:
    """The least that a writer with an interpreter of its own could cost: the copy, and as many zeros from dd."""
    copy, chunks = _copier(live), sum(tensor.nbytes for tensor in live.own_state()) // CHUNK

    def start(folder: Path) -> subprocess.Popen:
        copy(folder)
        options = {"if": "/dev/zero", "of": folder / "zeros", "bs": CHUNK, "count": chunks, "conv": "fsync"}
        return subprocess.Popen(["dd", "status=none", *(f"{name}={value}" for name, value in options.items())])

    return start


def measure_stall(live: Training, scratch: Path, rounds: int) -> dict[str, dict]:
    """How long training stands still for a checkpoint."""
    with dts.register(live.accelerator, background=True) as handle:
        stalls = [
            Contender(OURS, live.accelerator.save_state, finish=lambda _: handle.wait()),
            Contender("stock", live.stock_save),
            Contender(ASYNC, _async_saver(live), finish=lambda future: future.result()),
            Contender(COPY, _copier(live)),
        ]
        return compare(stalls, scratch, rounds)


def measure_lost_time(live: Training, scratch: Path, rounds: int, step: Callable[[], None]) -> dict[str, dict]:
    """Some steps with one checkpoint before them, which is on disk by their end, and the same steps with none."""
    async_save = _async_saver(live)

    def with_steps(save: Callable[[Path], object], wait: Callable[[object], object] = id) -> Callable[[Path], None]:
        def run(folder: Path) -> None:
            pending = save(folder)
            for _ in range(STEPS):
                step()
            wait(pending)

        return run

    def stock(folder: Path) -> None:
        live.stock_save(folder)
        flush(folder, dist.get_rank(), dist.get_world_size())

    with dts.register(live.accelerator, background=True) as handle:
        runs = [
            Contender(OURS, with_steps(live.accelerator.save_state, lambda _: handle.wait())),
            Contender("stock", with_steps(stock)),
            Contender(ASYNC, with_steps(async_save, lambda future: future.result())),
            Contender(NO_CHECKPOINT, with_steps(lambda folder: folder.mkdir(exist_ok=True))),
        ]
        if dist.get_world_size() == 1:
            runs.append(Contender(PROCESS, with_steps(_writer_in_a_process(live), subprocess.Popen.wait)))
        return compare(runs, scratch, rounds)


def launch_kernels() -> None:
    value = torch.zeros(1)
    for _ in range(LAUNCHES):
        value.add_(1)
