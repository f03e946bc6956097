"""Parses the command line and sets the exit status. Each command imports what it needs, so --help is quick."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import dist_tiedsave
from dist_tiedsave.cli import output
from dist_tiedsave.cli import run as run_command
from dist_tiedsave.core.errors import UsageError, as_ours
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, Options, parse_size
from dist_tiedsave.core.text import printable
from dist_tiedsave.storage.disk import as_path, is_file

FINE, FINDINGS, UNUSABLE = 0, 1, 2
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    # The dataclasses that --json prints, as one object. If there is none, nothing is printed in either form.
    results: list[Any]
    # What is printed for people.
    lines: Iterable[str]
    has_findings: bool = False

    def followed_by(self, other: Outcome) -> Outcome:
        lines = [*self.lines, "", *other.lines] if self.results else other.lines
        return Outcome(self.results + other.results, lines, self.has_findings or other.has_findings)

    def as_json(self) -> str:
        fields = {key: value for result in self.results for key, value in dataclasses.asdict(result).items()}
        return json.dumps(fields, indent=2, default=str)


def _inspect(args: argparse.Namespace) -> Outcome:
    from dist_tiedsave.offline import runs
    from dist_tiedsave.offline.summary import summarize

    path = as_path(args.path)
    series, outcome = runs.series_at(path), Outcome([], [])
    if series is None or runs.has_weights(path):
        found = summarize(path)
        outcome = Outcome([found], output.summary(found))
    if series is not None:
        run = runs.RunSummary(str(path), runs.list_checkpoints(series))
        outcome = outcome.followed_by(Outcome([run], output.run_summary(run)))
    return outcome


def _verify(args: argparse.Namespace) -> Outcome:
    from dist_tiedsave.offline import runs
    from dist_tiedsave.offline.verify import verify

    path = as_path(args.path)
    series, outcome = runs.series_at(path), Outcome([], [])
    if series is None or runs.has_weights(path):
        found = verify(path)
        outcome = Outcome([found], output.verdict(found), bool(found.findings))
    if series is not None:
        run = runs.verify_run(path, series)
        has_findings = any(checkpoint.findings for checkpoint in run.checkpoints)
        outcome = outcome.followed_by(Outcome([run], output.run_verdict(run), has_findings))
    return outcome


def _diff(args: argparse.Namespace) -> Outcome:
    from dist_tiedsave.offline.diff import diff

    found = diff(as_path(args.a), as_path(args.b))
    return Outcome([found], output.comparison(found), not found.is_equal)


def _options(args: argparse.Namespace) -> Options:
    from dist_tiedsave.core.tensors import torch_dtype

    dtype = torch_dtype(_DTYPES.get(args.dtype, args.dtype)) if args.dtype else None
    return Options(args.max_shard_size, args.ties, writers=1, dtype=dtype)  # one stream reads its source fastest


def _consolidate(args: argparse.Namespace) -> Outcome:
    source, out, options = as_path(args.source), as_path(args.out), _options(args)
    config = as_path(args.config) if args.config else None
    if args.with_optimizer:
        from dist_tiedsave.offline.portable import make_portable

        found = make_portable(source, out, options, config)
    elif args.merge is not None:
        from dist_tiedsave.offline.merge import merge

        found = merge(source, out, args.merge, options, config)
    else:
        from dist_tiedsave.offline.convert import convert

        found = convert(source, out, options, config, repair=False, submodule=args.submodule)
    return Outcome([found], output.converted(found), bool(found.lost))


def _repair(args: argparse.Namespace) -> Outcome:
    from dist_tiedsave.offline.convert import convert

    config = as_path(args.config) if args.config else None
    found = convert(as_path(args.source), as_path(args.out), _options(args), config, repair=True)
    return Outcome([found], output.converted(found), bool(found.lost))


def _doctor(args: argparse.Namespace) -> Outcome:
    folder = as_path(args.folder)
    if is_file(folder):
        raise UsageError(f"{folder} is a file. Give the folder that your checkpoints will go to.")
    from dist_tiedsave.cli.doctor.checkup import diagnose

    found = args.until_printed.enter_context(diagnose(folder, args.size, args.timeout))
    if found.failure:
        # Each node has a log of its own, so every rank says it. One write keeps their lines apart.
        sys.stderr.write(printable(f"dist-tiedsave: {output.failure(found.failure)}") + "\n")
    return Outcome([found] if found.rank == 0 else [], output.diagnosis(found), found.failure is not None)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 256MB") from None


def _seconds(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dist-tiedsave",
        description="Registers for a training command, checks and converts checkpoints, and tests a cluster.",
        epilog="Exit status: 0 healthy or equal, 1 findings or differences, 2 bad usage or unreadable input.",
    )
    parser.add_argument("--version", action="version", version=dist_tiedsave.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Any, about: str, **paths: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about)
        for destination, shown in paths.items():
            sub.add_argument(destination, metavar=shown)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.set_defaults(run=run)
        return sub

    about = "run a training command with its Trainer, Accelerator or DeepSpeed engine registered"
    run_command.add_flags(commands.add_parser("run", help=about, description=about, allow_abbrev=False))
    command("inspect", _inspect, "say what a checkpoint is and what it holds, or list a run's", path="PATH")
    command("verify", _verify, "find what is wrong with a checkpoint, or with each of a run's", path="PATH")
    command("diff", _diff, "compare two checkpoints of any formats, by name", a="A", b="B")
    about = "turn ZeRO, FSDP, pickle or safetensors files into a from_pretrained folder"
    consolidate = command("consolidate", _consolidate, about, source="SRC", out="OUT")
    instead = consolidate.add_mutually_exclusive_group()
    instead.add_argument("--with-optimizer", action="store_true", help="write a checkpoint that resumes anywhere")
    instead.add_argument("--merge", metavar="BASE", help="merge the adapter in SRC into this base model")
    instead.add_argument("--submodule", metavar="NAME", help="take one submodule, under its own names")
    about = "write a repaired copy of a folder, and list what is lost"
    for sub in (consolidate, command("repair", _repair, about, source="SRC", out="OUT")):
        sub.add_argument("--config", metavar="DIR", help="a folder with config.json and the tokenizer")
        sub.add_argument("--dtype", choices=[*_DTYPES.values(), *_DTYPES], help="float32 takes the master weights")
        sub.add_argument("--max-shard-size", default=DEFAULT_SHARD_SIZE, metavar="SIZE", help="default: %(default)s")
        sub.add_argument("--ties", choices=["once", "copy"], default="once", help="copy writes every name")
    sub = command("doctor", _doctor, "save and resume a tiny model here, alone or under your launcher")
    sub.add_argument("folder", metavar="FOLDER", nargs="?", default=".", help="where checkpoints will go; default: .")
    sub.add_argument("--size", type=_size, default="256MB", help="written to measure the speed; default: %(default)s")
    sub.add_argument("--timeout", type=_seconds, default=120, help="seconds to wait for a rank; default: %(default)s")
    return parser


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(f"warning: {record.getMessage()}"), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    handler, level = _Warnings(logging.WARNING), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)  # the doctor's own checkpoints are no news
    try:
        if args.command == "run":
            run_command.run(args)
        with ExitStack() as args.until_printed:
            outcome: Outcome = args.run(args)
            if outcome.results:
                print(outcome.as_json() if args.json else "\n".join(map(printable, outcome.lines)), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python reports it again at exit
        return UNUSABLE
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        ours = as_ours(error)
        if getattr(args, "json", False):
            print(json.dumps({"error": str(ours), "kind": type(ours).__name__}, indent=2))
        print(printable(f"dist-tiedsave: {ours}"), file=sys.stderr)
        return UNUSABLE
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return FINDINGS if outcome.has_findings else FINE


def run() -> None:
    """The console script."""
    if sys.argv[1:2] != ["run"]:
        os.environ["HF_HUB_OFFLINE"] = "1"  # an untrusted config must not make a library fetch anything
    # Collecting among the objects that torch's import makes costs a second, on the way in and on the way out.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)
