"""Runs real launchers, and makes sure that nothing of them outlives the test."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(*command, cwd=ROOT, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, "PATH": path, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks
            process.wait(60)


def finished(process, limit=400):
    output, _ = process.communicate(timeout=limit)
    assert process.returncode == 0, output[-6000:]
    return output


def launch(*command, **options):
    with started(*command, **options) as process:
        return finished(process)
