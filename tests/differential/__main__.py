"""Runs each script with and without `register`, and exits with 1 if it is ever worse with it."""

import argparse
import fnmatch
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.support import environment  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"

from tests.differential import report
from tests.differential.cases import CASES
from tests.differential.compare import compare
from tests.support import ranks, reports
from tests.support.launchers import ROOT

ORDINARY = ("optim/adamw_torch/", "scheduler/linear/", "trainer/sft/")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'peft/*/zero3'; the default is every case")
    parser.add_argument("--again", action="store_true", help="run only the cases that failed or have no record")
    parser.add_argument("--records", type=Path, default=ROOT / "runs/differential.jsonl", help="one line for each case")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the cases' files and logs")
    parser.add_argument("--jobs", type=int, default=2, help="how many cases run at a time")
    parser.add_argument("--limit", type=int, default=90, help="the most seconds that one launch may take")
    options = parser.parse_args()
    for pattern in options.patterns:
        if not fnmatch.filter([case.name for case in CASES], pattern):
            parser.error(f"no case matches {pattern!r}; a name is axis/value/engine, such as {CASES[0].name}")
    return options


def read(path):
    """The newest record of each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["case"]: record for record in map(json.loads, lines)}


def run_one(case, options):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / case.name
        record = compare(case, folder, options.limit)
    # Errors name files, and the report is the same wherever it was made.
    record = json.loads(json.dumps(record).replace(f"{folder}/", "").replace(f"{sys.prefix}/", ""))
    return record | {"seconds": round(time.monotonic() - start, 1)}


def summary(record):
    if not record["ours"]:
        return f"stock cannot train: {record['stock']['errors']['train'][:120]}"
    if record["faults"]:
        return "WORSE: " + "; ".join(record["faults"])
    stock, ours = (report.shortfalls(record[side]) or "exact" for side in ("stock", "ours"))
    return f"stock: {stock}; ours: {ours}; format: {record['ours']['save_format']}"


def main():
    options = parse()
    chosen = [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in options.patterns)]
    options.records.parent.mkdir(parents=True, exist_ok=True)
    if chosen == CASES and not options.again:
        options.records.unlink(missing_ok=True)  # or `--again` would take an older run's records for this one's
    passed = {name for name, record in read(options.records).items() if options.again and not record["faults"]}
    ranks.preload("tests.differential.preload")
    pool = ThreadPoolExecutor(options.jobs)
    try:
        futures = [pool.submit(run_one, case, options) for case in chosen if case.name not in passed]
        for done, future in enumerate(as_completed(futures), 1):
            record = future.result()
            with options.records.open("a") as file:
                file.write(json.dumps(record) + "\n")
            print(f"[{done}/{len(futures)}] {record['case']} ({record['seconds']} s) {summary(record)}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)

    found = read(options.records)
    records = [found[case.name] for case in chosen]
    print(f"\n{report.counts(records)}\n\nStepping down:\n{report.fallbacks(records)}")
    print(f"\nWorse than stock:\n{report.worse(records)}")
    if chosen == CASES:
        reports.write("differential", report.page(records))
    # A fault in the harness would fail both sides alike, and so would count as no worse.
    broken = [r["case"] for r in records if r["case"].startswith(ORDINARY) and not report.is_exact(r["stock"])]
    if broken:
        print(f"\nThe harness is broken, since stock should be exact in {', '.join(broken)}.")
    return bool(broken) or any(record["faults"] for record in records)


if __name__ == "__main__":
    sys.exit(main())
