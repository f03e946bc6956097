"""A stream goes on by its state where it can. The oracle is the same script, run without a stop."""

import functools
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_tiedsave as dts
from dist_tiedsave.training.data import fetches
from tests.support import engines
from tests.support.loops import noisy_collate, with_accelerate, with_checkpointer
from tests.support.models import assert_same
from tests.support.ranks import run, warnings


class Unseeded(IterableDataset):
    def __iter__(self):
        return (time.perf_counter_ns() % 10**6 / 10**6 for _ in range(12))


def test_a_stream_that_is_random_by_design_goes_on(tmp_path, caplog):
    with_checkpointer(tmp_path, lambda: DataLoader(Unseeded(), 3)).run(1, stop=3)
    assert len(with_checkpointer(tmp_path, lambda: DataLoader(Unseeded(), 3)).run(1).seen[0]) == 3
    assert "random by design" in caplog.text


@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("shuffle_buffer", [None, 2])
def test_a_datasets_stream_takes_its_own_state_where_the_witness_agrees(
    tmp_path, monkeypatch, loader_class, shuffle_buffer
):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("dist_tiedsave.training.data.fetches._SHARE_OF_TIME", 1e9)
    read = []

    def rows(shards):
        for row in (row for shard in shards for row in range(shard * 10, shard * 10 + 10)):
            read.append(row)
            yield {"row": row}

    def make():
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(12))})
        stream = stream.shuffle(seed=1, buffer_size=shuffle_buffer) if shuffle_buffer else stream
        return loader_class(stream, 4, collate_fn=lambda rows: noisy_collate([row["row"] for row in rows]))

    def train(folder, seed=0, stop=None):
        loop = with_checkpointer(folder, make, seed=seed)
        loop.optimizer.param_groups[0]["lr"] = 1e-4
        return loop.run(2, stop=stop)

    unbroken, first = train(tmp_path / "unbroken"), train(tmp_path, stop=15)
    read.clear()
    rest = train(tmp_path, seed=1)
    assert {0: first.seen[0] + rest.seen[0], 1: rest.seen[1]} == unbroken.seen
    assert_same(rest.weights(), unbroken.weights())
    if not shuffle_buffer:
        assert read[0] == 40  # the start of the shard in which the witness begins


def sharded(lengths, log):
    """Each row that is read, in whichever process, adds a line to `log`."""
    datasets = pytest.importorskip("datasets")

    def rows(shards):
        for row in (row for shard in shards for row in range(shard * 10, shard * 10 + lengths[shard])):
            with log.open("a") as file:
                print(row, file=file)
            yield {"row": row}

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(len(lengths)))})


def noisy_rows(rows):
    return noisy_collate([row["row"] for row in rows])


@pytest.mark.parametrize(
    ("front_end", "lengths", "stops"),
    [("checkpointer", [10] * 12, [21, 22]), ("checkpointer", [10, 2] * 6, [16]), ("ddp", [10] * 12, [11])],
    ids=["in a round", "after one worker's end", "dispatched"],
)
def test_workers_go_on_from_their_own_states(tmp_path, front_end, lengths, stops):
    log = tmp_path / "read"

    def train(folder, seed=0, stop=None, epochs=1):
        def make():
            return DataLoader(sharded(lengths, log), 4, num_workers=2, collate_fn=noisy_rows)

        build = with_checkpointer if front_end == "checkpointer" else functools.partial(with_accelerate, front_end)
        loop = build(folder, make, seed=seed)
        loop.optimizer.param_groups[0]["lr"] = 1e-4
        return loop.run(epochs, stop=stop)

    def work(rank):
        fetches._SHARE_OF_TIME = 1e9
        if front_end == "ddp":
            engines.start_process_group("ddp")
            engines.start_process_group = lambda _: None
        unbroken = train(tmp_path / "unbroken")
        for stop in stops:
            first = train(tmp_path / str(stop), stop=stop)
            log.write_text("")
            rest = train(tmp_path / str(stop), seed=1)
            assert first.seen[0] + rest.seen[0] == unbroken.seen[0]
            assert_same(rest.weights(), unbroken.weights())
            assert not warnings and "29" not in log.read_text().split()

    run(work, 2 if front_end == "ddp" else 1)


def test_another_number_of_workers_is_another_order(tmp_path):
    def work(rank):
        fetches._SHARE_OF_TIME = 1e9

        def loop(workers):
            stream = sharded([10] * 6, tmp_path / "read")
            return with_checkpointer(tmp_path, lambda: DataLoader(stream, 4, num_workers=workers, collate_fn=rows_of))

        loop(2).run(1, stop=10)
        with pytest.raises(dts.MismatchError, match="has not come to the sample"):
            loop(1).run(1)

    def rows_of(rows):
        return torch.tensor([row["row"] for row in rows]) / 100

    run(work, 1)
