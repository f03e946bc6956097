"""Each rank has a place of its own, and what one of them refuses is raised on all."""

import itertools

import pytest
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from dist_tiedsave.training.data import verdict
from tests.support import engines
from tests.support.loops import Rows, Stream, network, with_accelerate, with_checkpointer
from tests.support.ranks import run, warnings
from tests.training.data.scripts import check


def own_shares(live, make):
    loader = make(dist.get_rank())
    checkpointer = dts.Checkpointer(live.folder, {**live.state, "data": loader})
    batches = (batch for _ in itertools.count() for batch in loader)
    for step in range(checkpointer.resume().step + 1, 12):
        live.train(next(batches))
        if live.stops(checkpointer, step):
            return


def test_ranks_with_shares_of_unequal_length_each_get_their_own_place(tmp_path):
    shares = {
        "rows": lambda rank: DataLoader(list(range(47))[rank::2], 4, shuffle=True),
        "streams": lambda rank: DataLoader(Stream(9 + 13 * rank, first=9 * rank), 2),
    }

    def work(rank):
        dist.init_process_group("gloo")
        for name, make in shares.items():
            # The ranks' models go their own ways here, and a checkpoint has rank 0's.
            check(lambda live, make=make: own_shares(live, make), tmp_path / name, [3], [6, 8], same_weights=False)

    run(work)
    for name, make in shares.items():
        with pytest.raises(dts.MismatchError, match="each rank has an order of its own"):
            dts.Checkpointer(tmp_path / name / "0", {"model": network(), "data": make(0)}).resume()


def test_ranks_that_read_alike_count_once(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        with_checkpointer(tmp_path, lambda: DataLoader(Rows(24), 4)).run(1, stop=2)

    run(work)
    rest = with_checkpointer(tmp_path, lambda: DataLoader(Rows(24), 4)).run(1)
    assert (rest.start.samples, rest.seen[0]) == (8, list(range(8, 24)))


def ordered(kind, first):
    """Another `first` gives other rows."""
    if kind == "stream":
        return lambda: DataLoader(Stream(24 + first, first), 2)
    return lambda: DataLoader(Rows(25), 2, sampler=list(range(first, 24 + first)))


CAUSES = {"stream": "has not come to the sample", "sampler": "has not drawn the order"}


def test_what_rank_0_refuses_of_a_dispatching_loader_is_raised_on_all(tmp_path):
    def work(rank):
        engines.start_process_group("ddp")
        engines.start_process_group = lambda _: None

        def loop(kind, first):
            config = DataLoaderConfiguration(dispatch_batches=True)
            return with_accelerate("ddp", tmp_path / kind, ordered(kind, first), dataloader_config=config)

        for kind, cause in CAUSES.items():
            loop(kind, 0).run(1, stop=2)
            with pytest.raises(dts.MismatchError, match=f"{cause}.*strict=False.*Rank 0 has found"):
                loop(kind, 1).run(1)
            assert loop(kind, 0).run(1).seen[0][:2] == [8 + 2 * rank, 9 + 2 * rank]

    run(work, limit=40)


def test_what_one_rank_of_ddp_refuses_is_raised_on_all_or_with_strict_false_said(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        for kind, cause in CAUSES.items():
            with_checkpointer(tmp_path / kind, ordered(kind, 0)).run(1, stop=2)
            refused = with_checkpointer(tmp_path / kind, ordered(kind, rank))
            with pytest.raises(dts.MismatchError, match=f"{cause}.*Rank 1 has found"):
                refused.run(1)
            assert not refused.seen
            with_checkpointer(tmp_path / kind, ordered(kind, rank), strict=False).run(1)
            assert any(cause in message for message in warnings) == (rank == 1)

    run(work, limit=40)


def test_one_rank_may_look_at_a_batch_while_the_others_wait_for_it(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        verdict._SECONDS_FOR_ABSENT_RANKS = 0.1
        with_checkpointer(tmp_path, ordered("sampler", 0)).run(1, stop=2)
        rest = with_checkpointer(tmp_path, ordered("sampler", 0))
        rest.handle.resume()
        if rank == 0:
            next(iter(rest.loader))
        dist.barrier()
        assert next(iter(rest.loader)).tolist() == [4, 5]

    run(work, limit=40)
