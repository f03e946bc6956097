"""A resume goes on from the first sample that was not trained on. The oracle is the unbroken run."""

import copy
import pickle
import re
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines
from tests.support.loops import Rows, Stream, network, noisy_collate, shuffled, with_accelerate, with_checkpointer
from tests.support.marks import sweep
from tests.support.models import assert_same
from tests.support.ranks import run, warnings


def uneven_batches():
    return [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10]]


LOADERS = {
    "shuffled": shuffled(11, 3),
    "drop_last": shuffled(11, 3, drop_last=True),
    "random collate": shuffled(11, 3, collate_fn=noisy_collate),
    "workers": shuffled(11, 3, num_workers=1),
    "persistent workers": shuffled(11, 3, num_workers=1, persistent_workers=True),
    "own generator": lambda: DataLoader(Rows(11), 3, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: DataLoader(Rows(11), 3, sampler=WeightedRandomSampler(range(1, 12), 11)),
    "by length": lambda: DataLoader(Rows(11), 3, sampler=LengthGroupedSampler(3, lengths=[1, 2] * 5 + [1])),
    "batch sampler": lambda: DataLoader(Rows(11), batch_sampler=uneven_batches()),
    "global generator": lambda: DataLoader(Rows(11), 3, shuffle=True, generator=torch.default_generator),
    "stateful, torch's sampler": lambda: StatefulDataLoader(Rows(11), 3, sampler=RandomSampler(Rows(11))),
    "stateful, own generator": lambda: StatefulDataLoader(
        Rows(11), 3, True, generator=torch.Generator().manual_seed(5)
    ),
    "stream": lambda: DataLoader(Stream(11), 3),
    "stateful": lambda: StatefulDataLoader(Rows(11), 3, shuffle=True),
}


def joined(*parts):
    return {epoch: [row for part in parts for row in part.get(epoch, [])] for part in parts for epoch in part}


def check_every_stop(build, folder, stops, epochs=3):
    """The end of each epoch draws a random number, as an evaluation does."""

    def evaluate():
        torch.rand(1)

    unbroken = build(folder / "unbroken", 0).run(epochs, after_epoch=evaluate)
    for stop in stops:
        first = build(folder / str(stop), 0).run(epochs, stop=stop, after_epoch=evaluate)
        rest = build(folder / str(stop), 1).run(epochs, after_epoch=evaluate)
        assert rest.start.step == stop
        assert joined(first.seen, rest.seen) == unbroken.seen, stop
        assert_same(rest.weights(), unbroken.weights())


@pytest.mark.parametrize("kind", LOADERS)
def test_a_checkpointer_ends_as_the_unbroken_run_wherever_it_was_stopped(tmp_path, kind):
    def build(folder, seed):
        return with_checkpointer(folder, LOADERS[kind], seed=seed)

    run(lambda _: check_every_stop(build, tmp_path, [1, 3, 4, 5]), 1)


@pytest.mark.parametrize(
    ("engine", "kind", "config"),
    [
        ("single", "random collate", {}),
        ("single", "persistent workers", {}),
        ("ddp", "random collate", {}),
        sweep("ddp", "drop_last", {}),
        ("ddp", "workers", {"use_seedable_sampler": True, "data_seed": 3}),
        ("ddp", "shuffled", {"dispatch_batches": True}),
        sweep("ddp", "shuffled", {"use_stateful_dataloader": True}),
        ("ddp", "random collate", {"dispatch_batches": True}),
        ("ddp", "stream", {"use_stateful_dataloader": True}),
        ("ddp", "batch sampler", {}),
        sweep("ddp", "stream", {}),
        ("ddp", "stream", {"dispatch_batches": False, "use_stateful_dataloader": True}),
    ],
)
def test_accelerate_ends_as_the_unbroken_run_wherever_it_was_stopped(tmp_path, engine, kind, config):
    if kind == "batch sampler" and not at_least("accelerate", "1.15"):
        pytest.skip("this Accelerate cannot even out batches of several sizes")

    def work(rank):
        engines.start_process_group(engine)
        engines.start_process_group = lambda _: None

        def build(folder, seed):
            options = DataLoaderConfiguration(**config)
            return with_accelerate(engine, folder, LOADERS[kind], seed=seed, dataloader_config=options)

        check_every_stop(build, tmp_path, [1, 2, 3] if engine == "ddp" else [1, 4, 5])

    run(work, 2 if engine == "ddp" else 1)


def test_following_a_loader_changes_neither_its_batches_nor_the_random_numbers(tmp_path):
    def passes(loader):
        torch.manual_seed(3)
        return [batch.tolist() for _ in range(2) for batch in loader], torch.rand(1)

    for kind, make in LOADERS.items():
        torch.manual_seed(0)
        stock = passes(make())
        torch.manual_seed(0)
        loader = make()
        stock_class = type(loader)
        with dts.Checkpointer(tmp_path, {"model": network(), "data": loader}):
            assert passes(loader) == stock, kind
            assert isinstance(loader, stock_class)
            if kind == "shuffled":
                assert type(pickle.loads(pickle.dumps(loader))) is type(copy.deepcopy(loader)) is DataLoader
        assert type(loader) is stock_class


def test_skipped_samples_are_not_loaded_and_the_position_counts_all_epochs(tmp_path):
    with_checkpointer(tmp_path, shuffled(11, 3)).run(2, stop=6)
    rest = with_checkpointer(tmp_path, shuffled(11, 2)).run(2)
    assert rest.start == dts.Position(step=6, epoch=1, samples=17, path=tmp_path / "checkpoint-6")
    assert rest.loader.dataset.loaded == rest.seen[1] and len(rest.seen[1]) == 5


def each_once(seen_by_start, epochs, count, most_padding):
    for epoch in range(epochs):
        rows = Counter(row for seen in seen_by_start for row in seen.get(epoch, []))
        assert set(rows) == set(range(count)) and rows.total() - count < most_padding, (epoch, rows)


CHANGES = [(2, 3, 2), (1, 5, 4), (3, 2, 7), (2, 1, 10), (1, 4, None)]


def test_accelerate_gives_each_sample_once_while_ranks_and_batch_size_change(tmp_path):
    seen = []
    for seed, (ranks, size, stop) in enumerate(CHANGES):

        def work(rank, seed=seed, ranks=ranks, size=size, stop=stop):
            loop = with_accelerate("single" if ranks == 1 else "ddp", tmp_path, shuffled(37, size), seed=seed)
            return loop.run(2, stop=stop).seen, warnings

        results = run(work, ranks)
        seen += [result[0] for result in results]
        assert not results[0][1]
    each_once(seen, 2, 37, most_padding=6)


def test_a_distributed_sampler_gives_each_sample_once_while_ranks_and_batch_size_change(tmp_path):
    seen = []
    for ranks, size, stop in CHANGES:

        def work(rank, size=size, stop=stop):
            dist.init_process_group("gloo")
            loop = with_checkpointer(tmp_path, lambda: DataLoader(Rows(37), size, sampler=DistributedSampler(Rows(37))))
            return loop.run(2, stop=stop).seen, warnings

        results = run(work, ranks)
        seen += [result[0] for result in results]
        assert not results[0][1]
    each_once(seen, 2, 37, most_padding=3)


def test_a_sampler_that_groups_by_length_keeps_its_order_at_another_batch_size(tmp_path):
    def grouped(size):
        return lambda: DataLoader(Rows(40), size, sampler=LengthGroupedSampler(size, lengths=list(range(40))))

    first = with_checkpointer(tmp_path, grouped(4)).run(1, stop=3)
    each_once([first.seen, with_checkpointer(tmp_path, grouped(3), seed=1).run(1).seen], 1, 40, most_padding=1)


def test_a_look_at_one_batch_and_an_evaluation_on_the_same_loader_move_nothing(tmp_path):
    loop = with_checkpointer(tmp_path, shuffled(12, 3))
    first = loop.run(3, stop=6, after_epoch=lambda: list(loop.loader)).seen
    loop = with_checkpointer(tmp_path, shuffled(12, 3), seed=1)
    assert loop.handle.resume().epoch == 1
    next(iter(loop.loader))
    assert sorted(first[1] + [row for batch in loop.loader for row in batch.tolist()]) == list(range(12))


def after_a_look(loop, other):
    start, kept = loop.handle.resume(), iter(loop.loader)
    next(kept)
    for _ in range(start.epoch, 3):
        yield from loop.loader


def after_a_baseline(loop, other):
    start = loop.handle.resume()
    list(loop.loader)
    for _ in range(start.epoch, 3):
        yield from loop.loader


def zipped(loop, other):
    for _ in range(loop.handle.resume().epoch, 3):
        for pair in zip(loop.loader, other, strict=False):
            yield torch.cat(pair)
        yield None


@pytest.mark.parametrize(
    ("script", "other_rows", "stops"),
    [(after_a_look, 0, [1, 5]), (after_a_baseline, 0, [1, 5]), *((zipped, rows, [2, 3, 4, 5]) for rows in (9, 12, 15))],
)
@pytest.mark.parametrize("front_end", ["accelerate", "checkpointer"])
def test_other_ways_to_go_through_the_data_resume_too(tmp_path, front_end, script, other_rows, stops):
    """A script yields each batch, and None between its epochs. `stop` counts both."""

    def rows_seen(folder, stop=None):
        other = DataLoader(Rows(other_rows), 3)
        if front_end == "accelerate":
            loop = with_accelerate("single", folder, lambda: DataLoader(Rows(12), 3))
            other = loop.accelerator.prepare(other)
        else:
            loop = with_checkpointer(folder, lambda: DataLoader(Rows(12), 3))
            loop.handle = dts.Checkpointer(folder, {**loop.handle._state, "other": other})
        seen = []
        for count, batch in enumerate(script(loop, other), start=1):
            if batch is not None:
                loop.step(batch)
                seen.append(batch.tolist())
            if count == stop:
                loop.save(len(seen))
                break
        return seen

    def work(_):
        unbroken = rows_seen(tmp_path / "unbroken")
        for stop in stops:
            assert rows_seen(tmp_path / str(stop), stop) + rows_seen(tmp_path / str(stop)) == unbroken, stop
        assert not warnings

    run(work, 1)


def test_a_resume_names_loaders_in_different_epochs(tmp_path, caplog):
    model, state = network(), {"aside": DataLoader(Rows(40), 3), "data": DataLoader(Rows(6), 3)}
    run_state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    checkpointer, aside = dts.Checkpointer(tmp_path, run_state | state), iter(state["aside"])
    for _ in state["data"]:
        next(aside)
        run_state["optimizer"].step()
    checkpointer.save(2)
    checkpointer.resume()
    assert "'aside' in 0, 'data' in 1" in caplog.text


def test_batches_whose_gradients_were_not_applied_are_given_again(tmp_path):
    loop = with_checkpointer(tmp_path, shuffled(12, 3))
    batches = iter(loop.loader)
    loop.step(next(batches))
    untrained = next(batches).tolist()
    loop.save(1)
    assert with_checkpointer(tmp_path, shuffled(12, 3), seed=1).run(1).seen[0][:3] == untrained


class Unrepeatable:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order)

    def __len__(self):
        return len(self.order)


@pytest.mark.parametrize(
    ("before", "after", "cause", "nearest"),
    [
        (shuffled(11, 3), lambda: DataLoader(Rows(9), 3), "9 rows, not 11.*the epoch begins again", list(range(9))),
        (
            lambda: DataLoader(Rows(9), 3, sampler=Unrepeatable(list(range(9)))),
            lambda: DataLoader(Rows(9), 3, sampler=Unrepeatable(list(range(9))[::-1])),
            "has not drawn the order.*repeated",
            [2, 1, 0],
        ),
        (
            lambda: DataLoader(Rows(40), 20, sampler=Unrepeatable([*range(40), *range(20)])),
            lambda: DataLoader(Rows(40), 20, sampler=Unrepeatable([*range(20), *range(39, 19, -1), *range(20)])),
            "has not drawn the order",
            list(range(20)),
        ),
        (LOADERS["stream"], lambda: DataLoader(Stream(11, first=1), 3), "not come to the sample", [7, 8, 9, 10]),
        (
            lambda: DataLoader(Stream(11), 3, num_workers=1),
            lambda: DataLoader(Stream(11), 4, num_workers=1),
            "global batch was 3, not 4",
            list(range(4, 11)),
        ),
    ],
)
def test_a_loader_that_cannot_take_its_place_is_refused_unless_the_script_accepts_the_nearest(
    tmp_path, caplog, before, after, cause, nearest
):
    with_checkpointer(tmp_path, before).run(1, stop=2)
    refused = with_checkpointer(tmp_path, after)
    with pytest.raises(dts.MismatchError, match=cause) as raised:
        refused.run(1)
    assert not refused.seen and 'fresh=["data"]' in str(raised.value) and "strict=False" in str(raised.value)
    assert with_checkpointer(tmp_path, after, strict=False).run(1).seen[0] == nearest
    assert re.search(cause, caplog.text)


@pytest.mark.parametrize("kind", ["stream", "stateful"])
def test_a_stream_and_a_stateful_loader_give_each_sample_once_at_another_batch_size(tmp_path, kind):
    first = with_checkpointer(tmp_path, LOADERS[kind]).run(1, stop=2)
    other = {"stream": lambda: DataLoader(Stream(11), 4), "stateful": lambda: StatefulDataLoader(Rows(11), 4, True)}
    each_once([first.seen, with_checkpointer(tmp_path, other[kind], seed=1).run(1).seen], 1, 11, most_padding=1)


def test_load_state_moves_no_loader_and_the_place_of_a_later_checkpoint_follows_from_its_step(tmp_path):
    def work(rank):
        loop = with_accelerate("single", tmp_path, lambda: DataLoader(Rows(9), 3))
        with pytest.raises(ValueError, match="no complete checkpoint"):
            loop.accelerator.load_state()
        assert loop.run(2, stop=5).start == dts.Position()
        loop.accelerator.load_state()
        assert next(iter(loop.loader)).tolist() == [0, 1, 2]
        assert loop.save(5) == tmp_path / "checkpoint_1"
        rest = with_accelerate("single", tmp_path, lambda: DataLoader(Rows(9), 3)).run(2)
        assert (rest.start.step, rest.start.epoch, rest.start.samples, rest.seen) == (5, 1, 15, {1: [6, 7, 8]})

    run(work, 1)


def test_a_run_that_begins_again_is_told_of_the_earlier_runs_checkpoints(tmp_path):
    def work(rank):
        loop = with_accelerate("single", tmp_path, shuffled(9, 3))
        loop.accelerator.project_configuration.iteration = 4
        loop.save(0)
        with_accelerate("single", tmp_path, shuffled(9, 3)).save(0)
        assert len(warnings) == 1 and "does not descend from: checkpoint_4" in warnings[0]

    run(work, 1)


def test_resume_needs_a_model_a_folder_and_a_valid_checkpoint(tmp_path):
    def work(rank):
        accelerator = engines.start("single")
        handle = dts.register(accelerator)
        with pytest.raises(dts.UsageError, match=r"after accelerator\.prepare"):
            handle.resume()
        accelerator.prepare(network())
        with pytest.raises(dts.UsageError, match="give register one as folder="):
            handle.resume()
        handle = dts.register(accelerator, folder=tmp_path)
        (accelerator.save_state() / "model.safetensors").write_bytes(b"")
        with pytest.raises(dts.DamagedError, match="truncated"):
            handle.resume()

    run(work, 1)
