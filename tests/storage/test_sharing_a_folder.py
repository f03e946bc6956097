"""A checkpoint beside an export, a link or another job, in one folder."""

import os
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from dist_tiedsave.storage.stores import file_system
from tests.support import faults
from tests.support.cli import cli
from tests.support.histories import Job, mark_of
from tests.support.marks import matrix
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job


@pytest.mark.parametrize(
    ("engine", "native"),
    matrix(["zero2", "zero3", "fsdp1", "fsdp2"], [False, True], quick=[("zero3", False)]),
)
def test_a_checkpoint_and_an_export_of_other_weights_both_stay_in_either_order(tmp_path, engine, native):
    def work(rank):
        live = job(engine, register={"native": native, "max_shard_size": "9KB"})
        live.train([0])
        live.accelerator.save_state(tmp_path)
        unbroken = live.train([1, 2])
        live.accelerator.save_model(live.model, tmp_path)
        exported = live.weights()
        live.accelerator.wait_for_everyone()
        for _ in range(2):
            assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), exported)
            live.accelerator.load_state(tmp_path)
            assert live.train([1, 2]) == unbroken
            live.train([3])
            live.accelerator.save_state(tmp_path)
            unbroken = live.train([1, 2])

    run(work)
    assert not cli("verify", tmp_path)["findings"]


def test_a_checkpoint_into_a_stock_models_folder_leaves_that_model(tmp_path):
    llama(5).save_pretrained(tmp_path)

    def work(rank):
        live = job("zero2")
        for step in range(2):
            live.train([step])
            live.accelerator.save_state(tmp_path)
        unbroken = live.train([2])
        live.accelerator.load_state(tmp_path)
        assert live.train([2]) == unbroken

    run(work)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(5)))


def test_a_link_inside_a_checkpoint_is_replaced_and_its_target_stays(tmp_path):
    live, checkpoint = Job(tmp_path / "run").save(2), tmp_path / "run/checkpoint-2"
    shutil.move(checkpoint / "optimizer", tmp_path / "elsewhere")
    (checkpoint / "optimizer").symlink_to(tmp_path / "elsewhere")
    before = digests(tmp_path / "elsewhere", "*")
    live.optimizer.step()
    live.save(2, mark=7)
    assert not (checkpoint / "optimizer").is_symlink() and digests(tmp_path / "elsewhere", "*") == before
    assert Job(tmp_path / "run").resume().mark == 7


def test_a_folder_that_another_has_made_during_the_save_is_committed_over(tmp_path, monkeypatch):
    live, checkpoint, stock = Job(tmp_path), tmp_path / "checkpoint-1", file_system.FileOutput.finish

    def finish(*args, **kwargs):
        if not checkpoint.exists():
            checkpoint.mkdir()
            (checkpoint / "notes.txt").write_text("the user's")
        stock(*args, **kwargs)

    monkeypatch.setattr(file_system.FileOutput, "finish", finish)
    live.save(1)
    assert os.listdir(tmp_path) == ["checkpoint-1"] and (checkpoint / "notes.txt").exists() and mark_of(checkpoint) == 1


def test_a_new_folder_killed_at_each_step_is_absent_or_whole_and_the_next_save_clears_the_rest(tmp_path):
    def work(rank):
        outcomes = []
        for fatal in range(100):
            folder = tmp_path / str(fatal)
            if os.fork() == 0:
                calls = iter(range(1000))
                for name in ("fsync", "replace", "unlink", "rmdir"):
                    faults.inject(os, name, "kill", lambda calls=calls, fatal=fatal: next(calls) == fatal)
                Job(folder).save(1)
                os._exit(0)
            finished = os.wait()[1] == 0
            outcomes.append((folder / "checkpoint-1").exists())
            assert Job(folder).resume().position.step == outcomes[-1]
            assert os.listdir(folder) == ["checkpoint-1"] * outcomes[-1]
            if finished:
                return outcomes
        return None

    outcomes = run(work, 1)[0]
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 3 and outcomes.count(True) > 1


def test_a_save_hook_reads_and_writes_beside_the_checkpoint(tmp_path):
    (tmp_path / "args.json").write_text("{}")

    def hook(models, weights, folder):
        beside = os.path.dirname(folder)
        shutil.copy(os.path.join(beside, "args.json"), folder)
        if os.path.lexists(os.path.join(beside, "latest")):
            os.remove(os.path.join(beside, "latest"))
        os.symlink(folder, os.path.join(beside, "latest"))
        os.makedirs(f"{folder}-ema", exist_ok=True)
        torch.save(torch.ones(1), f"{folder}-ema/ema.pt")

    def work(rank):
        accelerator = job("single").accelerator
        accelerator.register_save_state_pre_hook(hook)
        for name in ("step_1", "step_2"):
            accelerator.save_state(tmp_path / name)

    run(work, 1)
    assert sorted(os.listdir(tmp_path)) == ["args.json", "latest", "step_1", "step_1-ema", "step_2", "step_2-ema"]
    assert (tmp_path / "latest").resolve() == tmp_path / "step_2" and (tmp_path / "latest/args.json").is_file()
    assert (tmp_path / "step_2-ema/ema.pt").exists()


def test_a_pickled_export_into_a_checkpoint_leaves_it_resumable(tmp_path):
    def work(rank):
        live = job("zero2")
        live.train([0])
        live.accelerator.save_state(tmp_path)
        unbroken = live.train([1, 2])
        live.accelerator.save_model(live.model, tmp_path, safe_serialization=False)
        live.accelerator.wait_for_everyone()
        assert not (tmp_path / "model.safetensors").exists()
        assert_same(torch.load(tmp_path / "pytorch_model.bin"), live.weights())
        live.accelerator.load_state(tmp_path)
        assert live.train([1, 2]) == unbroken

    run(work)
