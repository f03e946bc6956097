"""Under DDP the other ranks may or may not call save_state. With a hook, rank 0 saves alone even if they do."""

import json
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

import dist_tiedsave as dts
from dist_tiedsave.pipeline.save import phases
from dist_tiedsave.transfer.arrival import replicated
from tests.support import faults
from tests.support.models import digests
from tests.support.ranks import run, warnings
from tests.support.trainers import noisy
from tests.support.training import job


def note_hook(rank, live):
    def hook(models, weights, folder):
        Path(folder, f"note{rank}.bin").write_text(str(len(live.optimizer.state)))

    live.accelerator.register_save_state_pre_hook(hook)


@pytest.mark.parametrize("late", [False, True])
def test_a_failed_overwrite_leaves_every_file_of_the_old_checkpoint(tmp_path, late):
    def work(rank):
        live = job("ddp", model=noisy)
        note_hook(rank, live)
        live.accelerator.save_state(tmp_path)
        dist.barrier()
        before, unbroken = digests(tmp_path, "*"), live.train(range(2))
        if late:
            replicated._WAIT_SECONDS = 0.01
            time.sleep(0.5 * rank)
        if rank == 0:
            faults.inject(phases, "write_files", "full disk")
            with pytest.raises(dts.TiedSaveError, match="No space left"):
                live.accelerator.save_state(tmp_path)
        else:
            live.accelerator.save_state(tmp_path)
        dist.barrier()
        assert digests(tmp_path, "*") == before
        live.accelerator.load_state(tmp_path)
        assert live.train(range(2)) == unbroken and not warnings

    run(work)


def test_the_other_ranks_files_are_committed_with_the_rest(tmp_path):
    def work(rank):
        live = job("ddp")
        note_hook(rank, live)
        time.sleep(0.3 * rank)
        live.accelerator.save_state(tmp_path)

    run(work, 3)
    files = json.loads((tmp_path / "tiedsave.json").read_text())["files"]
    assert all(files[f"note{rank}.bin"] and files[f"random_states_{rank}.pkl"] for rank in range(3))


@pytest.mark.parametrize("slow", [0, 1])
def test_a_rank_that_is_very_late_still_gets_its_random_state_back(tmp_path, slow):
    def work(rank):
        replicated._WAIT_SECONDS = 0.05
        live = job("ddp", model=noisy)
        for step in range(2):
            live.train([step])
            time.sleep(0.5 * (rank == slow))
            live.accelerator.save_state(tmp_path)
        unbroken = live.train([2, 3])
        live.accelerator.load_state(tmp_path)
        assert live.train([2, 3]) == unbroken and not warnings

    run(work)


@pytest.mark.parametrize("is_alone", [True, False])
def test_ranks_number_alike_after_a_background_failure_that_was_caught(tmp_path, is_alone):
    def work(rank):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        live = job("ddp", model=noisy, register={"background": True}, project_config=project)
        if is_alone:
            note_hook(rank, live)
        if rank == 0:
            faults.inject(phases, "write_files", "full disk")
        failures = 0
        for step in range(3):
            live.train([step])
            try:
                path = live.accelerator.save_state()
            except dts.TiedSaveError:
                failures += 1
        unbroken = live.train([3, 4])
        live.accelerator.load_state()
        assert live.train([3, 4]) == unbroken and not warnings
        return path.name, failures

    assert run(work) == [("checkpoint_2", 1), ("checkpoint_2", 0)]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_2"]


def test_a_hook_that_fails_on_another_rank_stops_the_commit(tmp_path):
    def work(rank):
        accelerator = job("ddp").accelerator
        accelerator.register_save_state_pre_hook(lambda *_: 1 / (1 - rank))
        with pytest.raises(dts.TiedSaveError, match="division by zero"):
            accelerator.save_state(tmp_path / "out")

    run(work)
    assert not list(tmp_path.iterdir())
