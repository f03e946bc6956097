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

from benchmarks import buckets, consolidate, contenders, due, merge, parallel, planner, report
from benchmarks.measure import compare
from tests.support import ranks

PARTS = [
    "export",
    "state",
    "stall",
    "large",
    "bucket",
    "bucket-large",
    "parallel",
    "consolidate",
    "optimizer",
    "merge",
    "planner",
    "due",
]
RANKS = 1 if ON_GPU and torch.cuda.device_count() == 1 else 2
QUICK = {"parts": ["export", "stall"], "rounds": 2, "scale": 0.4}


def on_ranks(engine: str, parts: list[str], scale: float, scratch: Path, rounds: int) -> tuple[dict, int]:
    def work(rank: int) -> tuple[dict, int]:
        live = contenders.Training(engine, scale)
        found = {}
        if "export" in parts:
            found["export"] = compare(contenders.export(live), scratch, rounds)
        if "state" in parts:
            found |= contenders.measure_state(live, scratch, rounds)
        if "stall" in parts:
            found["stall"] = contenders.measure_stall(live, scratch, rounds)
        return found, live.parameters

    return ranks.run(work, RANKS, limit=3600)[0]


def ten_times(engine: str, scratch: Path, rounds: int) -> dict:
    def work(rank: int) -> dict:
        live = contenders.Training(engine, 10, train=False, optimize=False)
        return compare(contenders.export(live, peers=False), scratch, rounds)

    return ranks.run(work, RANKS, limit=3600)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--engines", nargs="+", choices=report.ENGINES, default=list(report.ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="a folder on the disk to measure")
    parser.add_argument("--scale", type=float, choices=contenders.SIZES, default=1, help="1 is 230M parameters")
    parser.add_argument(
        "--quick", action="store_true", help="export and stall alone, on a smaller model, with no chart"
    )
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    args = parser.parse_args()
    # The stall is one of the figures of saving the state, and can also be measured alone.
    if "state" in args.parts:
        args.parts = [*args.parts, "stall"]
    args.output.mkdir(parents=True, exist_ok=True)
    results: dict = {"device": "GPU" if ON_GPU else "CPU", "cores": os.cpu_count(), "machine": platform.machine()}
    results |= {"ranks": RANKS, "torch": torch.__version__, "gpu": torch.cuda.get_device_name() if ON_GPU else None}
    timings = results["timings"] = {}
    with tempfile.TemporaryDirectory(dir=args.output.absolute()) as folder:
        scratch = Path(folder)
        for engine in args.engines:
            if {"export", "stall"} & set(args.parts):
                found, results["parameters"] = on_ranks(engine, args.parts, args.scale, scratch, args.rounds)
                timings |= {f"{engine} {task}": rows for task, rows in found.items()}
            if "large" in args.parts:
                timings[f"{engine} export, 10 times the size"] = ten_times(engine, scratch, args.rounds)
            if "bucket" in args.parts:
                found = buckets.measure(engine, args.scale, scratch, args.rounds, peers=True, count=RANKS)
                timings |= {f"{engine} {task}": rows for task, rows in found.items()}
            if "bucket-large" in args.parts:
                found = buckets.measure(engine, 10, scratch, 1, peers=False, count=RANKS)
                timings |= {f"{engine} {task}, 10 times the size": rows for task, rows in found.items()}
        if "parallel" in args.parts:
            for kind in ("autotp", "autoep"):
                timings[f"{kind} export"] = parallel.measure(kind, args.scale, scratch, args.rounds)
        if "consolidate" in args.parts:
            timings["consolidate"] = consolidate.measure(scratch, 1, 3)
            timings["consolidate, 4 times the size"] = consolidate.measure(scratch, 4, 3)
        if "optimizer" in args.parts:
            timings["--with-optimizer"] = consolidate.measure_with_optimizer(scratch, 1, 3)
            timings["--with-optimizer, twice the layers"] = consolidate.measure_with_optimizer(scratch, 2, 3)
        if "merge" in args.parts:
            timings["merge"] = merge.measure(scratch, args.scale, 1, 3)
            timings["merge, 4 times the layers"] = merge.measure(scratch, args.scale, 4, 3)
        if "due" in args.parts:
            results["due"] = due.measure(scratch)
    if "planner" in args.parts:
        results["planner"] = planner.measure()
    print(f"{results['gpu'] or 'CPU'}, ranks: {RANKS}, torch {torch.__version__}")
    print(*report.tables(results), sep="\n")
    (args.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    if {"export", "state"} <= set(args.parts) and len(args.engines) == 2:
        report.chart(results, args.output / "chart.png")


if __name__ == "__main__":
    main()
