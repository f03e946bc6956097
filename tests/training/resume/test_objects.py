"""Stateful objects whose state differs between the ranks."""

import pytest
import torch
import torch.distributed as dist

import dist_tiedsave as dts
from tests.support.ranks import run, warnings


def test_state_of_each_rank_is_refused_on_another_number_of_ranks(tmp_path):
    def checkpointer(seen, **options):
        torch.manual_seed(0)
        return dts.Checkpointer(tmp_path, {"model": torch.nn.Linear(2, 2), "seen": seen}, **options)

    def save(rank):
        dist.init_process_group("gloo")
        checkpointer({"rows": 10 + rank}).save(1)

    def resume(rank):
        seen = {"rows": 0}
        with pytest.raises(dts.MismatchError, match=r"differed between the 2 ranks.*Name seen in fresh=.*strict=False"):
            checkpointer(seen).resume()
        assert checkpointer(seen, fresh=["seen"]).resume().step == 1 and seen == {"rows": 0}
        checkpointer(seen, strict=False).resume()
        assert seen == {"rows": 10} and "gone is dropped" in warnings[-1]

    run(save, 2)
    run(resume, 1)
