"""`dist-tiedsave run`: checks its flags, and becomes the command with an environment that registers for it."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import psutil

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.options import Options
from dist_tiedsave.hooks.automatic.settings import STARTUP_FOLDER, VARIABLE, Settings
from dist_tiedsave.storage.disk import as_path, is_file
from dist_tiedsave.training.policy import FRESH_KINDS, checked_policy

_OF_A_SAVE = ("max_shard_size", "ties", "writers", "trainable_only", "timeout", "progress")
_POLL_SECONDS = 0.05


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Each is the option of `register` that has its name. One that is not given does not appear in the result."""

    def flag(name: str, about: str, **more: Any) -> None:
        parser.add_argument(name, help=about, default=argparse.SUPPRESS, **more)

    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")]

    def writers(text: str) -> int | str:
        return text if text == "auto" else int(text)

    many: dict[str, Any] = {"type": names, "action": "extend"}
    flag("--resume", "a Trainer that is given no checkpoint goes on from the newest", action="store_true")
    flag("--signals", "save and exit on these, such as SIGTERM,SIGUSR1", metavar="NAMES", **many)
    flag("--every", "the time between checkpoints, such as 15min", metavar="TIME")
    flag("--background", "train on while a checkpoint is written", action="store_true")
    flag("--folder", "where the numbered checkpoints go, which may be a bucket", metavar="PATH")
    flag("--keep-state", "only this many checkpoints keep their optimizer state", type=int, metavar="N")
    flag("--keep-every", "never prune a checkpoint whose step is a multiple of this", type=int, metavar="STEPS")
    flag("--on-commit", "call this with each checkpoint's report", metavar="FILE.py:FUNCTION")
    flag("--fresh", f"what a resume leaves as built: {','.join(FRESH_KINDS)}", metavar="PARTS", **many)
    flag("--no-strict", "a resume takes what fits", action="store_false", dest="strict")
    flag("--native", "also save the engine's own files, for use without this package", action="store_true")
    flag("--trainable-only", "leave out frozen parameters", action="store_true")
    flag("--timeout", "seconds to wait while no rank makes progress", type=float, metavar="SECONDS")
    flag("--max-shard-size", "the largest file, such as 5GB", metavar="SIZE")
    flag("--writers", "the most ranks that write", type=writers, metavar="N")
    flag("--ties", "copy writes every name of a tied tensor", choices=["once", "copy"])
    flag("--progress", "show or hide the bar of a long save", action=argparse.BooleanOptionalAction)
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(args: argparse.Namespace) -> NoReturn:
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    options = _checked({name: value for name, value in vars(args).items() if name not in ("command", "program")})
    if not command:
        raise UsageError("run needs a command, as in `dist-tiedsave run --resume -- python train.py`.")
    if shutil.which(command[0]) is None:
        raise UsageError(f"The command {command[0]!r} was not found, or may not be executed.")
    if outer := Settings.of_this_process():  # as under a cluster's own wrapper
        settings = replace(outer, options=outer.options | options)
    else:
        roll = tempfile.mkdtemp(prefix="tiedsave-run-")
        settings = Settings(options, roll, os.path.abspath(f".{Path(roll).name}"))
        _leave_a_watcher(settings)
    python_path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": python_path, VARIABLE: settings.encode()})


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """With paths that hold wherever the command goes."""
    Options(**{name: given[name] for name in _OF_A_SAVE if name in given})
    policy = checked_policy(
        every=given.get("every"),
        signals=[int(name) if name.isdecimal() else name for name in given.get("signals", ())],
        keep_state=given.get("keep_state"),
        keep_every=given.get("keep_every"),
        fresh=given.get("fresh"),
        strict=given.get("strict", True),
    )
    options = dict(given)
    if "signals" in given:
        options["signals"] = [number.name for number in policy.signals]
    if "folder" in given:
        options["folder"] = str(as_path(given["folder"]))
        if is_file(as_path(given["folder"])):
            raise UsageError(f"--folder {given['folder']} is a file. Give a folder.")
    if "on_commit" in given:
        options["on_commit"] = _checked_function(given["on_commit"])
    return options


def _checked_function(name: str) -> str:
    """It runs none of the user's code, so it cannot tell whether the function is there."""
    where, _, function = name.rpartition(":")
    if function.isidentifier() and where.endswith(".py") and Path(where).is_file():
        return f"{os.path.abspath(where)}:{function}"
    package = where.partition(".")[0]
    if function.isidentifier() and package.isidentifier() and importlib.util.find_spec(package):
        return name
    raise UsageError(f"--on-commit {name} was not found. Give it as file.py:function, or as an installed module's.")


def _leave_a_watcher(settings: Settings) -> None:
    """This process is about to be the command, so another has to see its end. That one is no child of the command."""
    command = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()  # out of reach of Ctrl-C
        if not os.fork():
            _watch(command, settings)
    finally:
        os._exit(0)


def _watch(command: psutil.Process, settings: Settings) -> None:
    os.closerange(0, 2)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):  # Slurm signals every process
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    has_registered = settings.has_anyone_signed_in()
    shutil.rmtree(settings.roll, ignore_errors=True)
    with suppress(OSError):
        os.unlink(settings.sign_from_afar)
    if not has_registered:
        notice = (
            "dist-tiedsave run: nothing was registered. The command built no Trainer, Accelerator or DeepSpeed engine, "
            "or did so in a Python that lost PYTHONPATH, as in a container or under `python -I`."
        )
        print(notice, file=sys.stderr, flush=True)
