"""The parts of `make bench`. Each yields its tables of timings, with their titles."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import background, buckets, consolidate, contenders, merge, models, parallel, real_job, released, verl
from benchmarks.contenders import Training
from benchmarks.measure import compare
from tests.support import ranks
from tests.support.environment import ON_GPU

Tables = Iterator[tuple[str, dict]]


@dataclass(frozen=True)
class Settings:
    engines: list[str]
    scale: float
    scratch: Path
    rounds: int
    ranks: int

    @property
    def llama(self) -> Callable:
        return partial(models.llama, self.scale)

    def on_ranks(self, engine: str, build: Callable, measure: Callable[[Training], dict], **options: bool) -> dict:
        return ranks.run(lambda rank: measure(Training(engine, build, **options)), self.ranks, limit=3600)[0]

    def exports(self, live: Training, *, peers: bool = True) -> dict:
        return compare(contenders.export(live, peers=peers), self.scratch, self.rounds)


def export(run: Settings) -> Tables:
    for engine in run.engines:
        yield f"{engine} export", run.on_ranks(engine, run.llama, run.exports, train=False)


def state(run: Settings) -> Tables:
    for engine in run.engines:
        found = run.on_ranks(
            engine, run.llama, partial(contenders.measure_state, scratch=run.scratch, rounds=run.rounds)
        )
        yield from ((f"{engine} {task}", rows) for task, rows in found.items())


def stall(run: Settings) -> Tables:
    for engine in run.engines:
        measure = partial(background.measure_stall, scratch=run.scratch, rounds=run.rounds)
        yield f"{engine} stall", run.on_ranks(engine, run.llama, measure)


def lost(run: Settings) -> Tables:
    """On a smaller model, because a step on a CPU can take ten seconds."""

    def measure(live: Training) -> dict:
        return background.measure_lost_time(live, run.scratch, run.rounds, live.step)

    build = partial(models.llama, min(run.scale, 0.4))
    for engine in run.engines:
        yield f"{engine} {background.STEPS} steps", run.on_ranks(engine, build, measure)


def lock(run: Settings) -> Tables:
    """One process, so that the writer has a core to itself and competes only for the interpreter lock."""

    def work(rank: int) -> dict:
        live = Training("fsdp2", run.llama)
        return background.measure_lost_time(live, run.scratch, run.rounds, background.launch_kernels)

    yield f"{background.STEPS} steps that only launch operations", ranks.run(work, 1, limit=3600)[0]


def ddp(run: Settings) -> Tables:
    if run.ranks > 1:
        own = replace(run, engines=["ddp"])
        yield from (*stall(own), *lost(own))


def tmpfs(run: Settings) -> Tables:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        own = replace(run, scratch=Path(folder))
        yield from ((f"{title}, on tmpfs", rows) for title, rows in (*export(own), *state(own)))


def many(run: Settings) -> Tables:
    measure = partial(contenders.measure_saves, scratch=run.scratch, rounds=run.rounds)
    for engine in run.engines:
        for count in (1_000, 10_000):
            build = partial(models.many_small, count)
            yield f"{engine} save_state, {count:,} small parameters", run.on_ranks(engine, build, measure)


def many_alone(run: Settings) -> Tables:
    measure = partial(contenders.measure_saves, scratch=run.scratch, rounds=run.rounds)
    rows = replace(run, ranks=1).on_ranks("single", partial(models.many_small, 10_000), measure)
    yield "save_state in one process, 10,000 small parameters", rows


def job(run: Settings) -> Tables:
    """On a GPU the model has 1.2B parameters."""
    build = partial(models.llama, 5 if ON_GPU else min(run.scale, 0.4))
    measure = partial(real_job.measure, scratch=run.scratch, rounds=run.rounds)
    found = replace(run, ranks=1).on_ranks("fsdp2", build, measure)
    yield from ((f"one rank's share of a job: {title}", rows) for title, rows in found.items())


def slow_link(run: Settings) -> Tables:
    speed = released.disk_speed(run.scratch) / 4
    for engine in run.engines:
        rows = released.save_over_a_link(engine, run.llama, run.scratch, run.rounds, speed)
        yield f"{engine} save_state over a link of {speed / 1e6:.0f} MB/s", rows


def hosts(run: Settings) -> Tables:
    for engine in run.engines:
        rows = released.bytes_between_hosts(engine, run.llama, run.scratch)
        yield f"{engine} bytes between {released.HOSTS} hosts", rows


def loads(run: Settings) -> Tables:
    for engine in run.engines:
        found = released.loads(engine, run.llama, run.scratch, run.rounds)
        yield from ((f"{engine} load_state on {count} ranks, saved on 2", rows) for count, rows in found.items())


def experts(run: Settings) -> Tables:
    def measure(live: Training) -> dict:
        return {"export": run.exports(live), "save_state": contenders.measure_saves(live, run.scratch, run.rounds)}

    for engine in run.engines:
        found = run.on_ranks(engine, partial(models.mixtral, 128, 256, 256, 8), measure)
        yield from ((f"{engine} {task}, 128 experts", rows) for task, rows in found.items())


def large(run: Settings) -> Tables:
    build, measure = partial(models.llama, 10), partial(run.exports, peers=False)
    for engine in run.engines:
        yield f"{engine} export, 10 times the size", run.on_ranks(engine, build, measure, train=False, optimize=False)


def bucket(run: Settings) -> Tables:
    for engine in run.engines:
        found = buckets.measure(engine, run.scale, run.scratch, run.rounds, peers=True, count=run.ranks)
        yield from ((f"{engine} {task}", rows) for task, rows in found.items())


def bucket_large(run: Settings) -> Tables:
    for engine in run.engines:
        found = buckets.measure(engine, 10, run.scratch, 1, peers=False, count=run.ranks)
        yield from ((f"{engine} {task}, 10 times the size", rows) for task, rows in found.items())


def model_parallel(run: Settings) -> Tables:
    for kind in ("autotp", "autoep"):
        yield f"{kind} export", parallel.measure(kind, run.scale, run.scratch, run.rounds)


def consolidating(run: Settings) -> Tables:
    yield "consolidate", consolidate.measure(run.scratch, 1, 3)
    yield "consolidate, 4 times the size", consolidate.measure(run.scratch, 4, 3)


def with_optimizer(run: Settings) -> Tables:
    yield "--with-optimizer", consolidate.measure_with_optimizer(run.scratch, 1, 3)
    yield "--with-optimizer, twice the layers", consolidate.measure_with_optimizer(run.scratch, 2, 3)


def from_verl(run: Settings) -> Tables:
    yield "consolidate of verl's files", verl.measure(run.scratch, 1, 3)
    yield "consolidate of verl's files, 4 times the size", verl.measure(run.scratch, 4, 3)


def merging(run: Settings) -> Tables:
    yield "merge", merge.measure(run.scratch, run.scale, 1, 3)
    yield "merge, 4 times the layers", merge.measure(run.scratch, run.scale, 4, 3)


TIMED: dict[str, Callable[[Settings], Tables]] = {
    "export": export,
    "state": state,
    "stall": stall,
    "lost": lost,
    "lock": lock,
    "ddp": ddp,
    "tmpfs": tmpfs,
    "many": many,
    "many-alone": many_alone,
    "job": job,
    "link": slow_link,
    "hosts": hosts,
    "loads": loads,
    "experts": experts,
    "large": large,
    "bucket": bucket,
    "bucket-large": bucket_large,
    "parallel": model_parallel,
    "consolidate": consolidating,
    "optimizer": with_optimizer,
    "verl": from_verl,
    "merge": merging,
}
