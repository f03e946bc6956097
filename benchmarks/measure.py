"""Times contenders in turn on the same ranks, flushed to disk, with each rank's extra memory."""

import ctypes
import gc
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Path], object]
    # For a load: writes the folder that `run` then reads.
    prepare: Callable[[Path], object] | None = None
    # For a background save: waits for its end, which is not timed.
    finish: Callable[[object], object] | None = None


class Place:
    """Where the contenders' folders are: on the disk, unless a subclass says otherwise."""

    def size(self, folder: Path) -> int:
        return sum(path.stat().st_size for path in files_in(folder))

    def clear(self, folder: Path) -> None:
        shutil.rmtree(folder)


DISK = Place()


def status(field: str, process: int | str = "self") -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flush(folder: Path, share: int = 0, shares: int = 1, *, evict: bool = False) -> None:
    for path in files_in(folder)[share::shares]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def summary(seconds: list[float], nbytes: int, memory: list[int]) -> dict:
    return {
        "median": statistics.median(seconds),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "bytes": nbytes,
        "extra_memory": memory,
    }


def reset_peak_memory() -> bool:
    """False in a container that does not allow it. Memory is then not reported."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return status("VmHWM") > 0


def _wait_for_all() -> None:
    """For the GPU's queue too, or a copy that is still on it would not be timed."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


def _once(contender: Contender, folder: Path) -> tuple[float, int]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if contender.prepare:
        flush(folder, rank, ranks, evict=True)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier contender freed would hide this one's
    reset_peak_memory()
    before = status("VmRSS")
    _wait_for_all()
    began = time.perf_counter()
    pending = contender.run(folder)
    _wait_for_all()
    if not contender.prepare and not contender.finish:
        flush(folder, rank, ranks)
        dist.barrier()
    seconds = time.perf_counter() - began
    if contender.finish:
        contender.finish(pending)
        dist.barrier()
    return seconds, status("VmHWM") - before


def compare(contenders: list[Contender], scratch: Path, rounds: int, place: Place = DISK) -> dict[str, dict]:
    """Collective. One more round than `rounds` runs first: it counts for memory, and not for time."""
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    memory, sizes = dict.fromkeys(seconds, 0), dict.fromkeys(seconds, 0)
    folders = {contender.name: scratch / str(index) for index, contender in enumerate(contenders)}

    def clear(folder: Path) -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            place.clear(folder)
            os.sync()
        dist.barrier()

    for contender in (contender for contender in contenders if contender.prepare):
        contender.prepare(folders[contender.name])
        dist.barrier()
    for turn in range(rounds + 1):
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            name, folder = contender.name, folders[contender.name]
            took, extra = _once(contender, folder)
            seconds[name] += [took] if turn else []
            memory[name] = max(memory[name], extra)
            sizes[name] = place.size(folder)
            if not contender.prepare or turn == rounds:
                clear(folder)
    by_rank: list = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, memory)
    if not reset_peak_memory():
        by_rank = []
    return {name: summary(seconds[name], sizes[name], [rank[name] for rank in by_rank]) for name in seconds}
