"""`dist-tiedsave consolidate` beside zero_to_fp32.py, each as a whole command from a cold cache."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders import OURS, Training
from benchmarks.measure import files_in, flush, status, summary
from tests.support import ranks


def _command(command: list, source: Path, out: Path) -> tuple[float, int]:
    """Seconds, and the peak of private memory: mapped files are the kernel's to drop."""
    flush(source, evict=True)
    began, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        peak = max(peak, status("RssAnon", process.pid))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    flush(out)
    return time.perf_counter() - began, peak


def measure(scratch: Path, scale: int, rounds: int) -> dict[str, dict]:
    source, config, out = scratch / "zero", scratch / "config", scratch / "out"

    def save(rank: int) -> None:
        live = Training("zero3", scale, train=scale == 1)
        live.accelerator.save_state(str(source))
        live.model.module.config.save_pretrained(config / str(rank))

    ranks.run(save, 2, limit=900)
    ours = ["-m", "dist_tiedsave", "consolidate", source, out, "--dtype", "float32"]
    commands = {
        OURS: ours,
        f"{OURS}, --config": [*ours, "--config", config / "0"],
        "zero_to_fp32.py": [source / "zero_to_fp32.py", source, out, "--safe_serialization"],
    }
    runs: dict[str, list] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append((*_command(command, source, out), sum(path.stat().st_size for path in files_in(out))))
            shutil.rmtree(out)
    shutil.rmtree(source)
    return {n: summary([r[0] for r in found], found[0][2], [max(r[1] for r in found)]) for n, found in runs.items()}
