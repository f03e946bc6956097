"""`dist-tiedsave run` around commands that do not train. tests/launch/test_run.py has those that do."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dist_tiedsave.hooks.automatic.settings import VARIABLE

RUN = [sys.executable, "-m", "dist_tiedsave", "run"]
NOTHING = "nothing was registered"


def run(*arguments, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, env=environment, cwd=cwd)


def python(code):
    return ["--", sys.executable, "-c", code]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--every", "soon"], "not a length of time"),
        (["--signals", "SIGTERM,SIGKILL"], "has SIGKILL"),
        (["--fresh", "optimiser"], "which is not known"),
        (["--keep-every", "0"], "not a number of steps"),
        (["--max-shard-size", "big"], "is not a size"),
        (["--on-commit", "absent.py:upload"], "was not found"),
        (["--folder", __file__], "is a file"),
        (["--resum"], "unrecognized arguments"),
    ],
)
def test_a_bad_flag_is_refused_before_the_command_starts(tmp_path, flags, message):
    done = run(*flags, "--", "touch", tmp_path / "started")
    assert done.returncode == 2 and message in done.stderr and not (tmp_path / "started").exists()


@pytest.mark.parametrize(("command", "message"), [([], "needs a command"), (["--", "no-such-program"], "not found")])
def test_a_missing_command_is_refused(command, message):
    done = run("--resume", *command)
    assert done.returncode == 2 and message in done.stderr and NOTHING not in done.stderr


def test_it_becomes_the_command_with_its_arguments_input_and_exit_status(tmp_path):
    arguments = ["--resume", "a b", "$(touch x); *", "--", ""]
    code = "import json, os, sys; print(json.dumps([os.getpid(), sys.argv[1:], input()])); sys.exit(7)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.Popen([*RUN, *python(code), *arguments], text=True, env=environment, **pipes)
    output, errors = process.communicate("typed\n", timeout=60)
    assert (process.returncode, json.loads(output)) == (7, [process.pid, arguments, "typed"])
    assert errors.count(NOTHING) == 1 and not list(tmp_path.iterdir())


def test_the_command_gets_the_environment_and_the_signal_handlers_that_it_would_have():
    command = ["sh", "-c", "grep ^Sig[IB] /proc/self/status; env | sort"]
    alone = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    added = set(run("--folder", "a b;$c", "--", *command).stdout.splitlines()) - set(alone)
    variables = dict(line.split("=", 1) for line in added)
    assert variables.keys() == {"PYTHONPATH", VARIABLE} and not set(" \"'$;`") & set(variables[VARIABLE])


def test_a_process_that_does_not_train_imports_nothing_heavy_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'\n")
    code = (
        "import json, subprocess, sitecustomize, sys; print(json.dumps([sitecustomize.MARK, sys.path, [*sys.modules]]))"
    )
    mark, path, modules = json.loads(run("--signals", "TERM", *python(code), PYTHONPATH=tmp_path).stdout)
    alone = subprocess.check_output(python(code)[1:], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert [mark, path] == json.loads(alone)[:2]
    assert not {"torch", "numpy", "accelerate", "transformers", "psutil"} & set(modules)


def test_another_python_without_the_package_runs_until_it_imports_a_framework(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/accelerator.py").touch()
    code = "import subprocess; print('runs', flush=True); import accelerate.accelerator"
    done = run("--signals", "TERM", "--", tmp_path / "other/bin/python", "-c", code, cwd=tmp_path, PYTHONPATH="")
    assert (done.returncode, done.stdout) == (1, "runs\n") and "does not have dist_tiedsave" in done.stderr


def test_a_run_inside_another_adds_its_flags():
    code = "from dist_tiedsave.hooks.automatic.settings import Settings as S; s = S.of_this_process(); s.sign_in()"
    done = run("--resume", "--every", "1h", "--", *RUN, "--every", "2h", *python(f"{code}; print(s.options)"))
    assert (done.stdout, done.stderr) == ("{'resume': True, 'every': '2h'}\n", "")


def test_a_process_on_another_node_signs_in_through_the_working_directory(tmp_path):
    """As under srun, it does not see the temporary folder."""
    code = (
        "from dataclasses import replace; from dist_tiedsave.hooks.automatic.settings import Settings; "
        "replace(Settings.of_this_process(), roll='/not/on/this/node').sign_in()"
    )
    done = run(*python(code), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and not list(tmp_path.iterdir())


CHILD = """
import pathlib, signal, sys, time
from dist_tiedsave.hooks.automatic.settings import Settings
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), pathlib.Path("saved").touch(), sys.exit(143)))
if sys.argv[1] == "True":
    Settings.of_this_process().sign_in()
pathlib.Path("ready").touch()
time.sleep(60)
"""


@pytest.mark.parametrize("trains", [True, False])
def test_a_launcher_ends_by_the_signal_and_waits_only_for_a_child_that_trains(tmp_path, trains):
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}, '{trains}'], check=True)"
    process = subprocess.Popen([*RUN, "--signals", "SIGTERM", *python(launcher)], cwd=tmp_path, start_new_session=True)
    while not Path(tmp_path, "ready").exists():
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.1)
    process.terminate()
    assert process.wait(30) == -signal.SIGTERM and (tmp_path / "saved").exists() == trains
    if not trains:
        os.killpg(process.pid, signal.SIGKILL)
