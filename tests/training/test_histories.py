"""Random histories of one folder, against a model of what must be in it."""

import contextlib
import itertools
import os
import random
import re
from dataclasses import dataclass, field

import pytest
import torch
from transformers.trainer_utils import get_last_checkpoint

import dist_tiedsave as dts
from tests.support import faults
from tests.support.histories import Job
from tests.support.marks import matrix
from tests.support.models import digests
from tests.support.ranks import run

LIMITS = [{}, {"keep": 1}, {"keep": 2}, {"keep_state": 1}, {"keep": 3, "keep_state": 1, "background": True}]
MOVES = ["save"] * 4 + ["kill"] * 2 + ["restart", "go back", "start anew", "diverge", "export"]


@dataclass(eq=False)
class Commit:
    step: int
    mark: float
    is_finite: bool
    # All that its run wrote or descends from.
    ancestors: list = field(default_factory=list)


class History:
    def __init__(self, folder, options, seed):
        self.folder, self.options, self.random = folder, options, random.Random(seed)
        self.marks, self.commits, self.exports = itertools.count(1), [], set()
        self.marks_by_content = {}
        self.start(None)

    def path(self, step):
        return self.folder / f"checkpoint-{step}"

    def start(self, commit):
        # It may go back to a checkpoint whose optimizer state keep_state has dropped.
        self.job, self.is_finite = Job(self.folder, strict=False, **self.options), True
        self.step, self.ancestors = (commit.step, [*commit.ancestors, commit]) if commit else (0, [])
        if commit:
            self.job.resume(self.path(commit.step))

    def on_disk(self):
        """Each checkpoint's own weights say which commit it is. A kill may have left some half deleted."""
        marks = {step: self.mark_at(step) for step in {commit.step for commit in self.commits} - self.exports}
        return {commit.step: commit for commit in self.commits if marks.get(commit.step) == commit.mark}

    def mark_at(self, step):
        key = str(digests(self.path(step), "*"))
        if key not in self.marks_by_content:
            self.marks_by_content[key] = None
            with contextlib.suppress(dts.DamagedError):
                reader = Job(self.folder.with_name("unused"), strict=False)
                self.marks_by_content[key] = reader.resume(self.path(step)).mark
        return self.marks_by_content[key]

    def newest_finite(self):
        return next((commit for commit in reversed(self.commits) if commit.is_finite), None)

    def save(self, *, killed):
        self.step += self.random.randint(1, 3)
        commit = Commit(self.step, next(self.marks), self.is_finite, list(self.ancestors))
        if not killed:
            self.job.save(commit.step, mark=commit.mark)
        elif os.fork() == 0:
            calls, fatal = itertools.count(), self.random.randrange(45)
            for name in ("fsync", "replace", "unlink", "rmdir"):
                faults.inject(os, name, "kill", lambda: next(calls) == fatal)
            try:
                self.job.save(commit.step, mark=commit.mark)
            finally:
                os._exit(0)
        else:
            os.wait(), self.random.random()
        was_export = commit.step in self.exports
        self.commits.append(commit), self.exports.discard(commit.step)
        if self.on_disk().get(commit.step) is commit:
            self.ancestors.append(commit)
        else:
            assert killed or not commit.is_finite
            self.commits.pop(), self.exports.update([commit.step] * was_export)
        if killed:
            self.start(self.newest_finite())
        return commit.step

    def export(self):
        step = self.random.randint(1, self.step + 3)
        if self.is_finite and not self.path(step).exists():
            self.exports.add(step)
        if self.is_finite and (step in self.exports or step in self.on_disk()):
            dts.save_model(torch.nn.Linear(2, 1), self.path(step))
        return step

    def move(self, move):
        """Returns the step whose folder it has written to."""
        if move in ("save", "kill"):
            return self.save(killed=move == "kill")
        if move == "export":
            return self.export()
        if move == "diverge":
            self.job.diverge()
            self.is_finite = False
        elif move == "go back":
            self.start(self.random.choice([c for _, c in sorted(self.on_disk().items()) if c.is_finite] or [None]))
        else:
            self.start(self.newest_finite() if move == "restart" else None)
        return None

    def play(self, moves):
        for move in self.random.choices(MOVES, k=moves):
            own = list(self.ancestors)
            others = [step for step, commit in self.on_disk().items() if commit not in own] + list(self.exports)
            before = {step: digests(self.path(step), "*") for step in others}
            written = self.move(move)
            for step in set(before) - {written}:
                assert digests(self.path(step), "*") == before[step], (move, step)
            self.check(move)

    def check(self, move):
        expected, found = self.newest_finite(), Job(self.folder)
        try:
            found.resume()
        except dts.DamagedError as error:
            assert expected is None and re.search("no finite checkpoint", str(error))
            return
        assert (found.mark == expected.mark) if expected else found.position.path is None, move
        if move == "save" and self.is_finite and "keep" in self.options:
            own = [commit for commit in self.on_disk().values() if commit in self.ancestors and commit.is_finite]
            assert len(own) <= self.options["keep"]
        if self.folder.exists() and (highest := get_last_checkpoint(self.folder)):
            assert os.listdir(highest) != [".tiedsave"]


@pytest.mark.parametrize(
    ("options", "seed"), matrix(LIMITS, range(12), quick=[(LIMITS[1], 0), (LIMITS[-1], 0)]), ids=str
)
def test_a_search_finds_the_last_finite_commit_and_no_other_runs_checkpoint_goes(tmp_path, options, seed):
    run(lambda rank: History(tmp_path / "run", options, f"{options}{seed}").play(40), 1, limit=300)
