"""Resumes generated training scripts, and compares each with its unbroken run. With no seeds, it writes the report."""

import argparse
import os
import sys
import time

from tests.loops import report
from tests.loops.check import LIMIT_SECONDS, check_all
from tests.loops.scripts import draw
from tests.support import ranks, reports

SCRIPTS = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.loops", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", help="replay these, and show each rank's batches and log")
    parser.add_argument("--range", type=int, nargs=2, metavar=("FIRST", "END"), help="run these seeds, without END")
    parser.add_argument("--jobs", type=int, default=2, help="how many scripts run at a time")
    parser.add_argument("--limit", type=float, default=LIMIT_SECONDS, help="seconds after which a start has hung")
    args = parser.parse_args()
    ranks.preload("tests.loops.preload")
    if hasattr(os, "SCHED_BATCH"):  # as in conftest.py
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    scripts = map(draw, args.seed or range(*args.range or [SCRIPTS]))
    results, began = [], time.monotonic()
    for result in check_all(scripts, at_once=1 if args.seed else args.jobs, limit=args.limit, verbose=bool(args.seed)):
        results.append(result)
        if args.seed or result.outcome != "exact":
            print(result, flush=True)
        if len(results) % 50 == 0:
            print(f"{len(results)} scripts in {time.monotonic() - began:.0f} s", flush=True)
    print(report.summary(results))
    is_whole = not args.seed and not args.range
    if is_whole:
        reports.write("loops", report.page(results))
    refuses_too_many = is_whole and report.share_refused(results) >= report.MOST_REFUSED
    sys.exit(refuses_too_many or any(result.is_fault for result in results))


if __name__ == "__main__":
    main()
