"""This code beside an earlier release of it: a save over a slow link, the bytes between hosts, and loads.

Each of the two runs in jobs of its own, one after the other.
"""

import importlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch.distributed as dist

from benchmarks.contenders import OURS, Training
from benchmarks.measure import Contender, compare, files_in, summary
from tests.support import nodes, ranks
from tests.support.launchers import ROOT
from tests.support.traffic import bytes_sent

RELEASE = "dd40e91"
HOSTS = 4
_PACKAGE = "dist_tiedsave"


def contenders(scratch: Path) -> dict[str, Callable[[], ModuleType]]:
    """For each, a function that a rank calls to import it."""
    folder = scratch / RELEASE
    folder.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE, _PACKAGE], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)

    def released() -> ModuleType:
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        package = importlib.import_module(_PACKAGE)
        assert Path(package.__file__).is_relative_to(folder)
        return package

    return {OURS: lambda: importlib.import_module(_PACKAGE), RELEASE: released}


def disk_speed(scratch: Path) -> float:
    """In bytes a second, with the flush."""
    data, path, began = os.urandom(8 << 20), scratch / "speed", time.perf_counter()
    with open(path, "wb", buffering=0) as file:
        nbytes = sum(file.write(data) for _ in range(128))
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return nbytes / seconds


def save_over_a_link(engine: str, build: Callable, scratch: Path, rounds: int, speed: float) -> dict[str, dict]:
    """Two hosts of one rank share a folder, and `tc` holds their link to `speed` bytes a second each way."""

    def job(name: str, package: Callable[[], ModuleType]) -> dict[str, dict]:
        def work(rank: int) -> dict[str, dict]:
            nodes.join(namespaces, scratch, rank, f"10.1.0.{rank + 1}", shared=True)
            os.environ.update(MASTER_ADDR="node0", GLOO_SOCKET_IFNAME="eth0")
            live = Training(engine, build)
            limit = f"qdisc add dev eth0 root tbf rate {8 * speed:.0f} burst 1mb latency 100ms"
            subprocess.run(["tc", *limit.split()], check=True)
            with package().register(live.accelerator):
                return compare([Contender(name, live.accelerator.save_state)], Path.cwd(), rounds)

        with nodes.network() as namespaces:
            return ranks.run(work, 2, per_node=1, limit=3600)[0]

    return {name: job(name, package)[name] for name, package in contenders(scratch).items()}


def bytes_between_hosts(engine: str, build: Callable, scratch: Path) -> dict[str, dict]:
    """One save on hosts of one rank with a shared folder. A row's bytes are those that the ranks send."""

    def job(package: Callable[[], ModuleType]) -> tuple[dict, int]:
        def work(rank: int) -> tuple[int, float]:
            os.chdir(nodes.enter(scratch, rank, shared=True, count=HOSTS))
            live = Training(engine, build)
            with package().register(live.accelerator):
                began = time.perf_counter()
                return bytes_sent(lambda: live.accelerator.save_state("hosts")), time.perf_counter() - began

        sent, seconds = zip(*ranks.run(work, HOSTS, per_node=1, limit=3600), strict=True)
        saved = scratch / "node0/hosts"
        weights = sum(path.stat().st_size for path in saved.glob("model*.safetensors"))
        shutil.rmtree(saved)
        return summary([max(seconds)], sum(sent), []), weights

    found = {name: job(package) for name, package in contenders(scratch).items()}
    return {name: row for name, (row, _) in found.items()} | {"the weights": summary([0], found[OURS][1], [])}


def loads(engine: str, build: Callable, scratch: Path, rounds: int) -> dict[int, dict[str, dict]]:
    """By the number of ranks that load what 2 have saved."""
    saved, tables = scratch / "saved", {}

    def save(package: Callable[[], ModuleType]) -> None:
        live = Training(engine, build)
        with package().register(live.accelerator):
            live.accelerator.save_state(saved)

    def link(folder: Path) -> None:
        for path in files_in(saved) if dist.get_rank() == 0 else ():
            (folder / path.relative_to(saved)).parent.mkdir(parents=True, exist_ok=True)
            os.link(path, folder / path.relative_to(saved))

    def load(name: str, package: Callable[[], ModuleType]) -> dict[str, dict]:
        live = Training(engine, build, train=False)
        with package().register(live.accelerator):
            return compare([Contender(name, live.accelerator.load_state, link)], scratch, rounds)

    for name, package in contenders(scratch).items():
        ranks.run(lambda _, package=package: save(package), 2, limit=3600)
        for count in (2, 3):
            rows = ranks.run(lambda _, both=(name, package): load(*both), count, limit=3600)[0]
            tables.setdefault(count, {}).update(rows)
        shutil.rmtree(saved)
    return tables
