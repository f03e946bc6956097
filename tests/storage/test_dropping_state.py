"""`keep_state`, and the commands on a run's folder."""

import os
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage import pruning
from dist_tiedsave.storage.stores import registry
from tests.support import faults, models, trainers
from tests.support.cli import cli, text
from tests.support.loops import shuffled, with_checkpointer
from tests.support.models import assert_same, stock_model, stock_read
from tests.support.ranks import KILLED, run
from tests.support.training import job


def has_state(folder):
    return {path.name: any(path.glob("optimizer*")) for path in folder.glob("checkpoint*")}


def three_checkpoints(folder, **options):
    for stop in (1, 2, 3):
        with_checkpointer(folder, shuffled(20, 2), **options).run(1, stop=stop)


def test_older_checkpoints_keep_their_weights_and_the_users_files(tmp_path, caplog):
    first = with_checkpointer(tmp_path, shuffled(20, 2)).run(1, stop=1).weights()
    (tmp_path / "checkpoint-1/optimizer/notes.txt").write_text("mine")
    for stop in (2, 3, 4):
        with_checkpointer(tmp_path, shuffled(20, 2), keep_state=2).run(1, stop=stop)
    left = sorted(str(path.relative_to(tmp_path / "checkpoint-1")) for path in (tmp_path / "checkpoint-1").rglob("*"))
    assert left == ["model.safetensors", "optimizer", "optimizer/notes.txt", "tiedsave.json"]
    assert [has_state(tmp_path)[f"checkpoint-{step}"] for step in (2, 3, 4)] == [False, True, True]
    assert cli("verify", tmp_path)["would_resume"] == str(tmp_path / "checkpoint-4")

    loop = with_checkpointer(tmp_path, shuffled(20, 2), seed=1)
    with pytest.raises(dts.MismatchError, match=r'taken out by keep_state.*fresh=\["optimizer"\]'):
        loop.handle.resume(tmp_path / "checkpoint-1")
    loop = with_checkpointer(tmp_path, shuffled(20, 2), seed=1, strict=False)
    assert loop.handle.resume(tmp_path / "checkpoint-1").step == 1 and not loop.optimizer.state
    assert_same(loop.weights(), first)
    assert "taken out by keep_state" in caplog.text


def test_a_damaged_checkpoint_does_not_count_and_one_without_state_is_never_chosen(tmp_path):
    three_checkpoints(tmp_path)
    (tmp_path / "checkpoint-3/optimizer/state.safetensors").write_bytes(b"")
    loop = with_checkpointer(tmp_path, shuffled(20, 2), keep_state=2).run(1, stop=4)
    assert has_state(tmp_path) == {f"checkpoint-{step}": step > 1 for step in (1, 2, 3, 4)}
    for step in (2, 3, 4):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    with pytest.raises(dts.DamagedError, match="keep_state took it out"):
        loop.handle.resume()


@pytest.mark.parametrize("call", ["write_marker", "delete", "move"])
def test_a_kill_while_dropping_state_leaves_intact_checkpoints_and_the_next_save_finishes(tmp_path, call):
    def dies(rank):
        loop, stock = with_checkpointer(tmp_path, shuffled(20, 2), keep_state=1, every=1e-9), pruning._drop_state

        def drop(*args):
            faults.inject(registry.FILE_SYSTEM, call, "kill")
            stock(*args)

        pruning._drop_state = drop
        loop.run(1)

    assert run(dies, 1, may_die=True) == [KILLED]
    found = cli("verify", tmp_path, status=(0, 1))
    assert found["would_resume"] == str(tmp_path / "checkpoint-2")
    assert {finding["kind"] for finding in found["checkpoints"][0]["findings"]} <= {"unsettled"}
    with_checkpointer(tmp_path, shuffled(20, 2), keep_state=1).run(1, stop=3)
    assert sorted(os.listdir(tmp_path / "checkpoint-1")) == ["model.safetensors", "tiedsave.json"]


def test_deepspeeds_own_files_are_dropped_too(tmp_path):
    def work(rank):
        live = job("zero3", register={"folder": tmp_path, "keep_state": 1, "native": True, "background": True})
        for step in range(2):
            live.train([step])
            live.accelerator.save_state()
        live.handle.wait()

    run(work)
    assert not list((tmp_path / "checkpoint_0").rglob("*.pt")) and list((tmp_path / "checkpoint_1").rglob("*.pt"))
    assert stock_model(LlamaForCausalLM, tmp_path / "checkpoint_0")
    assert not cli("verify", tmp_path / "checkpoint_0")["findings"]


def test_trainer_loads_its_best_model_from_a_checkpoint_without_state_in_its_own_folder(tmp_path):
    options = {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 5, "save_total_limit": 3}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    trainers.train("zero2", 2, tmp_path / "out", register={"keep_state": 1, "folder": tmp_path / "run"}, **options)
    assert has_state(tmp_path / "run") == {"checkpoint-1": False, "checkpoint-4": False, "checkpoint-5": True}
    assert_same(stock_read(tmp_path / "out/final"), stock_read(tmp_path / "run/checkpoint-1"))
    assert not has_state(tmp_path / "out")


def test_inspect_shows_the_step_the_samples_and_the_optimizer(tmp_path):
    three_checkpoints(tmp_path, keep_state=2)
    resumes = cli("inspect", tmp_path / "checkpoint-3")["resumes"]
    assert (resumes["step"], resumes["samples"], resumes["optimizer_classes"]) == (3, 6, ["SGD"])
    assert resumes["optimizer_bytes"] == sum(f.stat().st_size for f in (tmp_path / "checkpoint-3/optimizer").iterdir())
    assert "samples      6, in epoch 0" in text("inspect", tmp_path / "checkpoint-3")

    (tmp_path / "checkpoint-4/.tiedsave").mkdir(parents=True)
    lines = text("inspect", tmp_path).splitlines()[1:]
    assert [line.split()[:3] for line in lines[:3]] == [[f"checkpoint-{n}", str(n), str(2 * n)] for n in (1, 2, 3)]
    assert "weights only" in lines[0] and "SGD" in lines[2] and "never finished" in lines[3]


def test_verify_names_the_checkpoint_that_a_resume_takes(tmp_path):
    three_checkpoints(tmp_path)
    file = tmp_path / "checkpoint-3/optimizer/state.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    found = cli("verify", tmp_path, status=1)
    assert [bool(checkpoint["findings"]) for checkpoint in found["checkpoints"]] == [False, False, True]
    assert found["would_resume"] == str(with_checkpointer(tmp_path, shuffled(20, 2)).handle.resume().path)

    # Trainer saves the final model into the run's folder.
    dts.save_model(models.llama(), tmp_path, dtype=torch.bfloat16)
    found = cli("verify", tmp_path, status=1)
    assert found["architecture"] == "LlamaForCausalLM" and not found["findings"] and len(found["checkpoints"]) == 3
    assert f"A resume would take {tmp_path / 'checkpoint-2'}" in text("verify", tmp_path, status=1)
