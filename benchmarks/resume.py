"""What it costs to get back to the place in the data, early in a run and far into it."""

import ctypes
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from benchmarks.measure import reset_peak_memory, status
from tests.support import ranks

BATCH_SIZE = 1000
STREAM_PLACES = (10_000, 1_000_000)
INDEX_PLACES = (100_000, 10_000_000)
# Both places in the stream lie 10,000 rows into a file.
FILES, ROWS_PER_FILE = 36, 30_000


def write_files(folder: Path) -> list[str]:
    folder.mkdir()
    paths = [folder / f"{number:02}.jsonl" for number in range(FILES)]
    for number, path in enumerate(paths):
        ids = range(number * ROWS_PER_FILE, (number + 1) * ROWS_PER_FILE)
        path.write_text("".join(f'{{"id": {one}}}\n' for one in ids))
    return list(map(str, paths))


def stream_loader(files: list[str], cache: Path) -> DataLoader:
    from datasets import IterableDataset

    stream = IterableDataset.from_json(files, cache_dir=str(cache))
    return DataLoader(stream, BATCH_SIZE, collate_fn=lambda rows: torch.tensor([row["id"] for row in rows]))


def index_loader() -> DataLoader:
    return DataLoader(range(2 * max(INDEX_PLACES)), BATCH_SIZE)


def state_with(loader: DataLoader) -> dict:
    model = torch.nn.Linear(1, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "data": loader}


def train_to(places: tuple[int, ...], loader: DataLoader, folder: Path) -> dict[int, float]:
    """Saves at each place, and returns how long it took to read the samples before it."""
    state, seconds = state_with(loader), {}
    with dts.Checkpointer(folder, state) as checkpointer:
        checkpointer.resume()
        began = time.perf_counter()
        for step, _ in enumerate(itertools.islice(loader, max(places) // BATCH_SIZE), 1):
            state["optimizer"].step()
            if step * BATCH_SIZE in places:
                seconds[step * BATCH_SIZE] = time.perf_counter() - began
                checkpointer.save(step)
    return seconds


def first_batch(place: int, loader: DataLoader, folder: Path) -> tuple[float, int | None]:
    """The seconds and the peak extra memory from `resume()` to the first batch."""
    with dts.Checkpointer(folder, state_with(loader)) as checkpointer:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        knows_peak, before, began = reset_peak_memory(), status("VmRSS"), time.perf_counter()
        checkpointer.resume(folder / f"checkpoint-{place // BATCH_SIZE}")
        batch = next(iter(loader))
        seconds, memory = time.perf_counter() - began, status("VmHWM") - before
    assert batch[0] == place
    return seconds, memory if knows_peak else None


def compare(places: tuple[int, ...], loader: Callable[[], DataLoader], folder: Path, rounds: int) -> dict[int, dict]:
    """The places take turns, after one round that does not count."""
    reading = ranks.run(lambda _: train_to(places, loader(), folder), 1, limit=600)[0]

    def work(rank: int) -> list[dict]:
        return [{place: first_batch(place, loader(), folder) for place in places} for _ in range(rounds + 1)]

    measured, rows = ranks.run(work, 1, limit=600)[0][1:], {}
    for place in places:
        seconds, memory = zip(*(one_round[place] for one_round in measured), strict=True)
        rows[place] = {"median": statistics.median(seconds), "fastest": min(seconds), "slowest": max(seconds)}
        rows[place] |= {"reading": reading[place], "extra_memory": None if None in memory else max(memory)}
    return rows


def measure(scratch: Path, rounds: int) -> dict[str, dict]:
    stream = functools.partial(stream_loader, write_files(scratch / "files"), scratch / "cache")
    return {
        "a datasets stream": compare(STREAM_PLACES, stream, scratch / "stream", rounds),
        "sequential indices": compare(INDEX_PLACES, index_loader, scratch / "indices", rounds),
    }
