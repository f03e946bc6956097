"""Runs the benchmarks, prints their tables, and writes results.json and chart.png."""

import argparse
import json
import os
import platform
import tempfile
from pathlib import Path

from tests.support.environment import ON_GPU

# isort: split
import torch

from benchmarks import due, models, parts, planner, report, resume, scale

PARTS = [*parts.TIMED, "planner", "scale", "due", "resume"]
RANKS = 1 if ON_GPU and torch.cuda.device_count() == 1 else 2
QUICK = {"parts": ["export", "stall", "job"], "rounds": 2, "scale": 0.4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--engines", nargs="+", choices=report.ENGINES, default=list(report.ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="a folder on the disk to measure")
    parser.add_argument("--scale", type=float, choices=models.SIZES, default=1, help="1 is 230M parameters")
    parser.add_argument(
        "--quick", action="store_true", help="export, stall and job alone, in 2 rounds and with no chart"
    )
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    results: dict = {"device": "GPU" if ON_GPU else "CPU", "cores": os.cpu_count(), "machine": platform.machine()}
    results |= {"ranks": RANKS, "torch": torch.__version__, "gpu": torch.cuda.get_device_name() if ON_GPU else None}
    results |= {"parameters": models.count_parameters(args.scale), "timings": {}}
    with tempfile.TemporaryDirectory(dir=args.output.absolute()) as folder:
        scratch = Path(folder)
        settings = parts.Settings(args.engines, args.scale, scratch, args.rounds, RANKS)
        for name in (name for name in parts.TIMED if name in args.parts):
            results["timings"].update(parts.TIMED[name](settings))
        if "scale" in args.parts:
            results["scale"] = scale.measure(scratch)
        if "due" in args.parts:
            results["due"] = due.measure(scratch)
        if "resume" in args.parts:
            results["resume"] = resume.measure(scratch, args.rounds)
    if "planner" in args.parts:
        results["planner"] = planner.measure()
    print(f"{results['gpu'] or 'CPU'}, ranks: {RANKS}, torch {torch.__version__}")
    print(*report.tables(results), sep="\n")
    (args.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    if {"export", "state", "stall"} <= set(args.parts) and len(args.engines) == 2:
        report.chart(results, args.output / "chart.png")


if __name__ == "__main__":
    main()
