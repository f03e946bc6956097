"""A job under torchrun gets SIGTERM at random moments, and is started again each time with the same command."""

import os
import random
import signal
import time

import psutil
import pytest
import torch
from torch.distributed import run as torchrun

from tests.launch.preempted_job import STEPS_PER_EPOCH
from tests.support import ranks
from tests.support.launchers import ROOT
from tests.support.models import assert_same


def start(arguments, log):
    """torchrun, in a process group of its own. It is a fork, and forks its ranks, so that nothing is imported again."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        options = ["--start-method", "fork", "--run-path", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
        script = ROOT / "tests/launch/preempted_job.py"
        torchrun.main([str(part) for part in (*options, "--master-port", ranks.free_port(), script, *arguments)])
        status = 0
    finally:
        os._exit(status)


def wait_for(condition, pid, log):
    """Returns torchrun's exit status, or None if the condition came first."""
    deadline = time.monotonic() + 200
    while not condition():
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return status
        if time.monotonic() > deadline:
            os.killpg(pid, signal.SIGKILL)
            raise AssertionError(f"The job hangs.\n{log.read_text()[-4000:]}")
        time.sleep(0.005)
    return None


def wait_for_end(pid, log):
    """torchrun kills what is left after 30 seconds. Before that, the ranks and their workers say where they are."""
    deadline = time.monotonic() + 25
    if wait_for(lambda: time.monotonic() > deadline, pid, log) is None:
        for process in psutil.Process(pid).children(recursive=True):
            process.send_signal(signal.SIGUSR2)
            time.sleep(0.1)
        wait_for(lambda: False, pid, log)


def train(front_end, engine, folder, epochs, kills):
    folder.mkdir()
    arguments, log, progress = [front_end, engine, folder, epochs], folder / "log", folder / "progress"
    moments = random.Random(f"{front_end} {engine}")
    for _ in range(kills):
        progress.write_text("")
        pid, marks = start(arguments, log), moments.randint(1, 6)
        assert wait_for(lambda marks=marks: progress.stat().st_size >= marks, pid, log) is None, log.read_text()
        time.sleep(moments.uniform(0, 0.08))
        # To torchrun, which passes it on. Or as Slurm does it, to the ranks and their workers too.
        moments.choice([os.kill, os.killpg])(pid, signal.SIGTERM)
        wait_for_end(pid, log)
        assert "The checkpoint is saved. Exiting for SIGTERM" in log.read_text(), log.read_text()[-12000:]
        assert not (folder / "final.pt").exists()
    assert wait_for(lambda: False, start(arguments, log), log) == 0, log.read_text()[-4000:]
    return torch.load(folder / "final.pt")


def check(front_end, engine, folder, kills):
    epochs = 1 + kills * 4 // STEPS_PER_EPOCH

    def work(_):
        ranks.stop_collecting_warnings()
        unbroken = train(front_end, engine, folder / "unbroken", epochs, kills=0)
        assert_same(train(front_end, engine, folder / "killed", epochs, kills), unbroken)

    ranks.run(work, 1, limit=100 + 30 * kills)


@pytest.mark.launch
@pytest.mark.parametrize(("front_end", "engine"), [("accelerate", "fsdp2"), ("trainer", "zero3")])
def test_a_few_signals_leave_the_weights_of_the_unbroken_run(tmp_path, front_end, engine):
    check(front_end, engine, tmp_path, kills=3)


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
@pytest.mark.parametrize("front_end", ["accelerate", "trainer"])
def test_twenty_signals_leave_the_weights_of_the_unbroken_run(tmp_path, front_end, engine):
    check(front_end, engine, tmp_path, kills=20)
