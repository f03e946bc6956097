"""`dist-tiedsave consolidate` beside DeepSpeed's scripts, each as a whole command from a cold cache."""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.contenders import OURS, Training
from benchmarks.measure import files_in, flush, status, summary
from benchmarks.models import llama
from tests.support import ranks


def _private_memory(process: psutil.Process) -> int:
    """Of the process and its workers. Mapped files do not count, since they are the kernel's to drop."""
    try:
        return sum(status("RssAnon", each.pid) for each in (process, *process.children(recursive=True)))
    except (psutil.NoSuchProcess, OSError):
        return 0


def _command(command: list, source: Path, out: Path) -> tuple[float, int]:
    """Seconds, and the peak of private memory."""
    flush(source, evict=True)
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, _private_memory(process))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    flush(out)
    return time.perf_counter() - began, peak


def compare_commands(commands: dict[str, list], source: Path, out: Path, rounds: int) -> dict[str, dict]:
    """Each command reads `source` and writes `out`."""
    runs: dict[str, list] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append((*_command(command, source, out), sum(path.stat().st_size for path in files_in(out))))
            shutil.rmtree(out)
    return {n: summary([r[0] for r in found], found[0][2], [max(r[1] for r in found)]) for n, found in runs.items()}


def _stock_checkpoint(scratch: Path, scale: int, *, train: bool) -> Path:
    def save(rank: int) -> None:
        live = Training("zero3", partial(llama, scale), train=train)
        live.accelerator.save_state(str(scratch / "zero"))
        live.model.module.config.save_pretrained(scratch / "config" / str(rank))

    ranks.run(save, 2, limit=900)
    return scratch / "zero"


def measure(scratch: Path, scale: int, rounds: int) -> dict[str, dict]:
    source, out = _stock_checkpoint(scratch, scale, train=scale == 1), scratch / "out"
    ours = ["-m", "dist_tiedsave", "consolidate", source, out, "--dtype", "float32"]
    commands = {
        OURS: ours,
        f"{OURS}, --config": [*ours, "--config", scratch / "config" / "0"],
        "zero_to_fp32.py": [source / "zero_to_fp32.py", source, out, "--safe_serialization"],
    }
    found = compare_commands(commands, source, out, rounds)
    shutil.rmtree(source)
    return found


def measure_with_optimizer(scratch: Path, scale: int, rounds: int) -> dict[str, dict]:
    source, out = _stock_checkpoint(scratch, scale, train=True), scratch / "out"
    universal = ["-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder", source / "pytorch_model"]
    commands = {
        OURS: ["-m", "dist_tiedsave", "consolidate", source, out, "--with-optimizer"],
        "ds_to_universal.py": [*universal, "--output_folder", out],
    }
    found = compare_commands(commands, source, out, rounds)
    shutil.rmtree(source)
    return found
