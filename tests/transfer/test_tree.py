"""More ranks than the root of the tree is connected to."""

import psutil
import pytest
import torch
import torch.distributed as dist

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from dist_tiedsave.transfer.team import meet
from dist_tiedsave.transfer.vote import Vote
from tests.support.ranks import run

RANKS = 6


def test_values_go_through_the_tree_and_two_ranks_connect_only_when_asked():
    def work(rank):
        dist.init_process_group("gloo")
        assert Vote("due", 20).highest([rank, -rank]) == [RANKS - 1, 0]
        with meet("test", "", 20, alone=False) as team:
            assert team.decide("x" * 3000 * rank, lambda values: list(map(len, values))) == [
                3000 * other for other in range(RANKS)
            ]
            sockets, data = len(psutil.Process().net_connections()), torch.full((1,), rank)
            team.connect([5] if rank == 3 else [])
            if rank in (3, 5):
                (team.send(data, 5) if rank == 3 else team.receive(data, 3))()
            return int(data), len(psutil.Process().net_connections()) - sockets

    values, new_sockets = zip(*run(work, RANKS), strict=True)
    assert values == (0, 1, 2, 3, 4, 3)
    assert new_sockets[1:] == (0, 0, 1, 0, 1) or not at_least("torch", "2.13")


def test_a_failure_on_a_leaf_reaches_the_ranks_that_it_is_not_connected_to():
    def work(rank):
        dist.init_process_group("gloo")
        with (
            pytest.raises(dts.TiedSaveError, match="^ZeroDivision" if rank == 5 else "On rank 5: ZeroDivision"),
            meet("test", "", 60, alone=False) as team,
        ):
            if rank == 5:
                raise ZeroDivisionError
            team.connect([0])
        with meet("test", "", 60, alone=False) as team:
            return team.decide(rank, sum)

    assert run(work, RANKS, limit=40) == [15] * RANKS
