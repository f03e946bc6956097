"""A run deletes only what it wrote or descends from, and a search takes what was written last."""

import json
import shutil
import time

import pytest
import torch
from accelerate.utils import ProjectConfiguration

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.cli import cli, text
from tests.support.histories import Job, steps_in
from tests.support.models import assert_same, digests, llama, weights
from tests.support.ranks import run, warnings
from tests.support.training import job


def alone(work):
    return run(lambda rank: work(), 1)[0]


def as_earlier_release(checkpoint):
    manifest = json.loads((checkpoint / "tiedsave.json").read_text())
    manifest.pop("checksums", None), manifest["state"].pop("lineage", None)
    (checkpoint / "tiedsave.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("earlier_release", [False, True])
def test_after_going_back_the_abandoned_checkpoints_stay_and_the_new_ones_are_resumed(
    tmp_path, earlier_release, background
):
    Job(tmp_path, keep=3).save(10, 20, 30)
    if earlier_release:
        for checkpoint in tmp_path.iterdir():
            as_earlier_release(checkpoint)
    abandoned = [digests(tmp_path / f"checkpoint-{step}", "*") for step in (20, 30)]
    Job(tmp_path, keep=3, keep_state=1, background=background).resume(tmp_path / "checkpoint-10").save(11, 12, 13)
    assert steps_in(tmp_path) == [11, 12, 13, 20, 30]
    assert cli("verify", tmp_path)["would_resume"] == str(tmp_path / "checkpoint-13")

    restarted = Job(tmp_path, keep=3).resume()
    assert (restarted.position.step, restarted.mark) == (13, 13)
    restarted.save(14, 15)
    assert steps_in(tmp_path) == [13, 14, 15, 20, 30]
    assert [digests(tmp_path / f"checkpoint-{step}", "*") for step in (20, 30)] == abandoned
    assert "resumed from checkpoint-13" in text("inspect", tmp_path)


def test_the_order_survives_a_copy_and_a_clock_that_is_behind(tmp_path, monkeypatch):
    Job(tmp_path / "run").save(30)
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    Job(tmp_path / "run").save(2)
    for name in ("checkpoint-2", "checkpoint-30"):
        shutil.copytree(tmp_path / "run" / name, tmp_path / "copy" / name, copy_function=shutil.copy)
    assert Job(tmp_path / "copy").resume().position.step == 2


def test_a_run_goes_on_through_a_second_checkpointer_of_the_same_model(tmp_path):
    def start():
        last = Job(tmp_path / "last", keep=1).resume()
        return last, lambda step: dts.Checkpointer(tmp_path / "best", {"model": last.model}, keep=1).save(step)

    last, save_best = start()
    save_best(1), save_best(2), last.save(3)
    assert steps_in(tmp_path / "best") == [2]
    start()[1](4)
    assert steps_in(tmp_path / "best") == [4]


def train(out, *, resume=None, register=(), **options):
    def work():
        trainer = trainers.make(
            "single", out, llama(), register=register, **{"save_steps": 2, "logging_steps": 1} | options
        )
        trainer.train(resume_from_checkpoint=resume)
        return list(warnings), trainer.state.log_history

    return alone(work)


@pytest.mark.parametrize("best", [{}, {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}])
def test_a_trainer_that_starts_again_leaves_the_earlier_runs_checkpoints(tmp_path, best):
    train(tmp_path, save_total_limit=1)
    before = digests(tmp_path / "checkpoint-6", "*")
    said, _ = train(tmp_path, save_total_limit=1, max_steps=4, **best)
    assert steps_in(tmp_path) == [4, 6] and digests(tmp_path / "checkpoint-6", "*") == before
    assert len(said) == 1 and "does not descend from: checkpoint-6" in said[0]
    _, history = train(tmp_path, resume=True, max_steps=5, save_total_limit=1)
    assert [entry["step"] for entry in history if "loss" in entry] == [1, 2, 3, 4, 5]
    assert steps_in(tmp_path) == [4 if best else 5, 6]


def test_stock_checkpoints_are_ancestors_once_resumed_and_later_ones_come_first(tmp_path):
    train(tmp_path, register=None)
    (tmp_path / "last").symlink_to("checkpoint-4")
    train(tmp_path, resume=str(tmp_path / "last"), max_steps=5, save_total_limit=1)
    (tmp_path / "last").unlink()
    assert steps_in(tmp_path) == [5, 6]
    assert cli("verify", tmp_path)["would_resume"] == str(tmp_path / "checkpoint-5")
    train(tmp_path, register=None, max_steps=1)
    assert cli("verify", tmp_path)["would_resume"] == str(tmp_path / "checkpoint-1")


def test_an_accelerate_run_that_starts_again_leaves_the_earlier_runs_checkpoint_until_it_needs_its_name(tmp_path):
    def start(saves):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        accelerator, seen = job("single", project_config=project).accelerator, []
        for _ in range(saves):
            accelerator.save_state()
            seen.append(sorted(path.name[-1] for path in (tmp_path / "checkpoints").iterdir()))
        return seen

    alone(lambda: start(3))
    assert alone(lambda: start(4)) == [["0", "2"], ["1", "2"], ["2"], ["3"]]


def plant_export(folder):
    dts.save_model(llama(), folder)


def plant_notes(folder):
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("the user's")


@pytest.mark.parametrize("plant", [plant_export, plant_notes])
def test_a_folder_that_is_only_named_like_a_checkpoint_is_passed_over_and_kept(tmp_path, plant):
    plant(tmp_path / "checkpoint-3")
    before = digests(tmp_path / "checkpoint-3", "*")
    first = Job(tmp_path, keep=1).resume()
    assert first.position.path is None
    first.save(2)
    Job(tmp_path, keep=1).resume().save(4)
    assert steps_in(tmp_path) == [3, 4] and digests(tmp_path / "checkpoint-3", "*") == before


@pytest.mark.parametrize("register", [None, {}])
def test_another_front_ends_checkpoints_are_resumed(tmp_path, register):
    def save():
        live = job("single", register=register)
        live.train(range(2))
        live.accelerator.save_state(tmp_path / "checkpoint_0")
        return live.weights()

    saved, model = alone(save), llama(1)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    assert dts.Checkpointer(tmp_path, state).resume().step == 2
    assert_same(weights(model), saved)

    if register is not None:
        (tmp_path / "checkpoint_0").rename(tmp_path / "last")
        with pytest.raises(dts.UsageError, match=r"last was saved through accelerate.*give resume\(\) its path"):
            dts.Checkpointer(tmp_path, state).resume()
