"""State that only the caller has: its errors, and DeepSpeed's client_state."""

import os

import pytest
import torch

import dist_tiedsave as dts
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job


class Fails:
    is_armed = False

    def state_dict(self):
        if self.is_armed:
            raise KeyError("no shadow yet")
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("engine", "ranks"), [("checkpointer", 2), ("zero2", 2), ("ddp", 3)])
def test_a_state_dict_that_raises_on_one_rank_raises_on_all_and_the_next_save_works(tmp_path, engine, ranks):
    def work(rank):
        fails = Fails()
        if engine == "checkpointer":
            checkpointer = dts.Checkpointer(tmp_path, script("ddp").state() | {"ema": fails}, timeout=20)
            save = lambda: checkpointer.save(1)  # noqa: E731
        else:
            accelerator = job(engine, register={"timeout": 20, "folder": tmp_path}).accelerator
            accelerator.register_for_checkpointing(fails)
            save = accelerator.save_state
        for culprit in range(2):
            fails.is_armed = rank == culprit
            with pytest.raises(dts.TiedSaveError, match="no shadow yet"):
                save()
            torch.distributed.barrier()
        fails.is_armed = False
        save()

    run(work, ranks)
    assert len(os.listdir(tmp_path)) == 1


def test_client_state_given_to_save_state_comes_back_from_the_engine(tmp_path):
    def work(rank):
        live = job("zero2")
        live.train([0])
        live.accelerator.save_state(tmp_path, client_state={"epoch": 3, "seen": torch.arange(2)})
        live.accelerator.load_state(tmp_path)
        dts.register(live.model)
        _, client_state = live.model.load_checkpoint(tmp_path, "pytorch_model")
        assert (client_state["epoch"], client_state["seen"].tolist()) == (3, [0, 1])

    run(work)
