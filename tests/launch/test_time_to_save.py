"""The launch scripts give a job its time to save. Slurm's three commands are stand-ins, and all else is real."""

import os
import signal

import pytest

from tests.launch.test_launchers import CONFIGS, saved_by
from tests.support.launchers import ROOT, started
from tests.support.marks import sweep
from tests.support.ranks import free_port

pytestmark = pytest.mark.launch
ENDLESS = ["--steps", 2000, "--save-every", 5000]
# In the place of examples/train.py. Its save takes as many seconds as its last argument says.
SLOW_SAVER = """
import pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("step 3 on", flush=True)
signal.sigwait([signal.SIGTERM])
print("saving", flush=True)
time.sleep(float(sys.argv[-1]))
pathlib.Path("saved").touch()
sys.exit(143)
"""


def slurm_job(folder, script, *arguments, cwd=ROOT):
    commands = {
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > {folder}/asked; fi',
        "srun": f'echo $$ > {folder}/task; SLURM_NODEID=0 exec "$@"',
        "scancel": f'kill -s "${{1#--signal=}}" "$(cat {folder}/task)"',
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": 7, "SLURM_NNODES": 1, "SLURM_JOB_NODELIST": "node0", "GPUS_PER_NODE": 1, "ENGINE": "ddp"}
    job |= {"MASTER_PORT": free_port(), "PRECISION": "no"}
    return started("bash", "-c", f'PATH={folder}:$PATH exec bash "$@"', "-", script, *arguments, cwd=cwd, **job)


def slow_slurm_job(folder, *, asks_for, takes):
    (folder / "launch_configs").symlink_to(CONFIGS)
    (folder / "examples").mkdir()
    (folder / "examples/train.py").write_text(SLOW_SAVER)
    (folder / "job").write_text((CONFIGS / "slurm.sbatch").read_text().replace("USR1@120", f"USR1@{asks_for}"))
    return slurm_job(folder, folder / "job", takes, cwd=folder)


def wait_for_line(process, text):
    assert any(text in line for line in process.stdout)


def test_the_slurm_script_saves_on_its_warning_signal_and_requeues(tmp_path):
    with slurm_job(tmp_path, CONFIGS / "slurm.sbatch", "--output", tmp_path / "run", *ENDLESS) as process:
        wait_for_line(process, "step 3 on")
        os.kill(process.pid, signal.SIGUSR1)
        wait_for_line(process, "Exiting for SIGTERM")
        assert process.wait(100) == 0
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert saved_by(tmp_path / "run/checkpoints/checkpoint_0") == ("plain", 1)
    assert not (tmp_path / "run/final").exists()


@pytest.mark.parametrize(
    ("number", "seconds"),
    [
        (signal.SIGTERM, 2),
        sweep(signal.SIGTERM, 35),
        sweep(signal.SIGUSR1, 35),
    ],
)
def test_the_slurm_script_ends_only_after_a_slow_save(tmp_path, number, seconds):
    with slow_slurm_job(tmp_path, asks_for=120, takes=seconds) as process:
        wait_for_line(process, "step 3 on")
        if number == signal.SIGTERM:  # a preemption reaches the task too, and may be repeated
            os.killpg(process.pid, number)
            wait_for_line(process, "saving")
            os.killpg(process.pid, number)
        else:
            os.kill(process.pid, number)
        process.wait(100)
        assert (tmp_path / "saved").exists()
    assert (tmp_path / "asked").exists() == (number == signal.SIGUSR1)


def test_the_time_to_save_is_the_one_that_the_slurm_script_asks_for(tmp_path):
    with slow_slurm_job(tmp_path, asks_for=1, takes=20) as process:
        wait_for_line(process, "step 3 on")
        os.kill(process.pid, signal.SIGUSR1)
        process.wait(100)
    assert not (tmp_path / "saved").exists()


def test_the_script_for_one_spot_gpu_leaves_no_launcher_that_could_kill_the_save(tmp_path):
    (tmp_path / "train.py").write_text("import os; print(os.getpid(), os.environ['ACCELERATE_MIXED_PRECISION'])")
    with started(CONFIGS / "spot_gpu.sh", tmp_path / "train.py") as process:
        assert process.communicate()[0] == f"{process.pid} bf16\n"


@pytest.mark.sweep
def test_the_example_on_one_spot_gpu_saves_and_resumes(tmp_path):
    command = [CONFIGS / "spot_gpu.sh", ROOT / "examples/train.py", "--output", tmp_path, *ENDLESS]
    for number in range(2):
        with started(*command, PRECISION="no") as process:
            first = next(line for line in process.stdout if line.startswith("step "))
            process.terminate()
            assert process.wait(100) == 128 + signal.SIGTERM
        assert first.startswith("step 1 ") == (number == 0)
        assert saved_by(tmp_path / f"checkpoints/checkpoint_{number}") == ("plain", 1)


@pytest.mark.sweep
def test_accelerate_launch_with_one_process_kills_a_slow_save(tmp_path):
    """This is why the docs advise against it."""
    (tmp_path / "train.py").write_text(SLOW_SAVER)
    with started("accelerate", "launch", "--num_processes", 1, "train.py", 20, cwd=tmp_path) as process:
        wait_for_line(process, "step 3 on")
        process.terminate()
        process.wait(100)
    assert not (tmp_path / "saved").exists()
