"""Exports a tiny model of every architecture. Class names as arguments run only those."""

import logging
import os
import resource
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import environment  # noqa: F401

os.environ["HF_HUB_OFFLINE"] = "1"

from tests.support import ranks, reports
from tests.sweep import checks, report, tiny

AT_LEAST, SHARDED = 150, 24


def one(name, model_type):
    def work(rank):
        resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))  # a config may still ask for a huge buffer
        with tempfile.TemporaryDirectory() as folder:
            return checks.unsharded(name, model_type, Path(folder))

    try:
        return ranks.run(work, 1, limit=300)[0]
    except AssertionError as error:
        return {"failure": f"the process failed: {str(error)[-200:]}"}


def varied(results):
    """Spread over the kinds that differ to us: tied or not, converted or not, one stack or two."""
    kinds = {}
    for name, found in results.items():
        if "config" in found and "failure" not in found and found["size"] < 3_000_000:
            kind = found["tied"], found["converted"], bool(getattr(found["config"], "is_encoder_decoder", False))
            kinds.setdefault(kind, []).append(name)
    spread = [(names.index(name), name) for names in (n[:: len(n) // 6 or 1] for n in kinds.values()) for name in names]
    return [name for _, name in sorted(spread)[:SHARDED]]


def main(only):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    wanted = {name: kind for name, kind in tiny.architectures().items() if not only or name in only}
    if unknown := set(only) - wanted.keys():
        sys.exit(f"transformers' auto tables have no {', '.join(sorted(unknown))}.")
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(wanted, pool.map(one, wanted, wanted.values()), strict=True))
    chosen = varied(results)
    for name in chosen:
        for engine in ("zero3", "fsdp2"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    checks.sharded(name, results[name]["config"], engine, Path(folder))
                except AssertionError as error:
                    results[name]["failure"] = f"under {engine}: {str(error)[-300:]}"

    page = report.page(results, chosen)
    print(page)
    if not only:
        reports.write("architectures", page)
    return any("failure" in r for r in results.values()) or (not only and len(report.exact(results)) < AT_LEAST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
