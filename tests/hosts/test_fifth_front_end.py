"""A toy framework gets a front end from one record and one adapter. The package knows nothing of it."""

import json
import random

import numpy
import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave import hosts
from dist_tiedsave.core.options import Options
from dist_tiedsave.hosts import FrontEnd, RngFiles, Role
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.storage.series import Series
from dist_tiedsave.training import roles
from dist_tiedsave.training.resume.phases import OwnSteps, Resume
from dist_tiedsave.training.save.saver import FrameworkFiles, Saver
from tests.support import models
from tests.support.cli import cli
from tests.support.scripts import script

TOY = FrontEnd(
    "toy",
    prefix="snapshot.",
    files={Role.SCHEDULER: r"scheduler\.toy", Role.RNG: r"dice\d+\.toy"},
    rng=RngFiles(lambda rank, ranks: f"dice{rank}.toy", ("py", "np", "pt"), "gpu"),
    scheduler_suffix=".toy",
    progress_file="clock.json",
)


class Adapter:
    def __init__(self, folder, state, keep=None, keep_state=None):
        self.run, self.series = roles.run_of(state, TOY), Series(folder, TOY)
        self.saver = Saver(Options(), native=False, in_background=False)
        self.after_commit = AfterCommit(series=self.series, limit=keep, keep_state=keep_state)

    def save(self, step):
        with self.saver.begin("save", self.series.path(step), self.saver.describe(self.run)) as (staged, save_format):
            dice = {"py": random.getstate(), "np": numpy.random.get_state(), "pt": torch.get_rng_state()}
            torch.save(dice, staged.folder / "dice0.toy")
            staged.write("clock.json", json.dumps({"global_step": step}).encode())
            self.saver.finish(staged, save_format, FrameworkFiles(global_step=step), self.after_commit)

    def resume(self):
        def set_generators():
            if (path := resume.files / "dice0.toy").exists():
                torch.set_rng_state(torch.load(path, weights_only=False)["pt"])

        with self.saver.loading("resume", self.series.parent) as team, Resume.open(team, self.series, None) as resume:
            resume.check(team, self.run)
            resume.fill(team, self.run)
            return resume.finish(team, self.run, self.saver, OwnSteps(set_generators=set_generators))


@pytest.fixture(autouse=True)
def listed():
    hosts.FRONT_ENDS.append(TOY)
    yield
    hosts.FRONT_ENDS.remove(TOY)


def with_dropout(seed):
    return models.llama(seed, attention_dropout=0.3).train()


def train_and_save(folder, steps, **options):
    live = script("single", model=with_dropout)
    adapter = Adapter(folder, live.state(), **options)
    for step in range(steps):
        live.train([step])
        adapter.save(step + 1)
    return live


def test_it_resumes_exactly_and_its_checkpoints_open_with_from_pretrained(tmp_path):
    first = train_and_save(tmp_path, 2)
    saved = {name: tensor.clone() for name, tensor in first.model.state_dict().items()}
    unbroken = first.train([2, 3])

    second = script("single", model=with_dropout, seed=1)
    assert Adapter(tmp_path, second.state()).resume() == dts.Position(2, path=tmp_path / "snapshot.2")
    assert second.train([2, 3]) == unbroken
    torch.testing.assert_close(LlamaForCausalLM.from_pretrained(tmp_path / "snapshot.2").state_dict(), saved)


def test_its_checkpoints_are_pruned_and_lose_the_files_that_its_record_calls_training_state(tmp_path):
    train_and_save(tmp_path, 3, keep=2, keep_state=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["snapshot.2", "snapshot.3"]
    older, newest = ({path.name for path in (tmp_path / f"snapshot.{step}").iterdir()} for step in (2, 3))
    assert newest - older == {"optimizer", "scheduler.toy", "dice0.toy"}


def test_verify_and_a_resume_both_pass_over_a_checkpoint_whose_own_count_of_steps_is_wrong(tmp_path):
    train_and_save(tmp_path, 2)
    assert cli("verify", tmp_path)["would_resume"] == str(tmp_path / "snapshot.2")
    (tmp_path / "snapshot.2" / "clock.json").write_text('{"global_step": 7}')
    assert cli("verify", tmp_path, status=(0, 1))["would_resume"] == str(tmp_path / "snapshot.1")
    assert Adapter(tmp_path, script("single").state()).resume().path == tmp_path / "snapshot.1"


def test_it_and_a_checkpointer_find_and_resume_each_others_checkpoints(tmp_path):
    unbroken = script("single").train(range(4))
    first = script("single")
    first.train([0])
    Adapter(tmp_path, first.state()).save(1)

    second = script("single", seed=1)
    with dts.Checkpointer(tmp_path, second.state()) as checkpointer:
        assert checkpointer.resume().path == tmp_path / "snapshot.1"
        assert second.train([1]) == unbroken[1:2]
        checkpointer.save(2)

    third = script("single", seed=2)
    assert Adapter(tmp_path, third.state()).resume().path == tmp_path / "checkpoint-2"
    assert third.train([2, 3]) == unbroken[2:]
