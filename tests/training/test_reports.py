"""What a save and a resume show of themselves, and the checkpoints that `keep_every` spares."""

import logging
import re
import signal
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers.integrations import TensorBoardCallback

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job

FIGURES = {"checkpoint_seconds", "checkpoint_stall_seconds", "checkpoint_bytes"}


def checkpointer(folder, **options):
    return dts.Checkpointer(folder, {"model": torch.nn.Linear(500, 500)}, **options)


def steps_in(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


def tensor_bytes(folder):
    return sum(value.nbytes for path in folder.rglob("*.safetensors") for value in load_file(path).values())


@pytest.mark.parametrize("background", [False, True])
def test_each_checkpoint_and_each_resume_prints_one_line(tmp_path, capsys, background):
    with checkpointer(tmp_path, background=background) as first:
        first.resume()
        assert first.wait() is None
        first.save(7)
        report = first.wait()
    checkpointer(tmp_path).resume()
    path = tmp_path / "checkpoint-7"
    assert (report.path, report.step, report.bytes) == (path, 7, tensor_bytes(path))
    assert 0 < report.stall_seconds <= report.seconds and (report.stall_seconds < report.seconds) == background
    saved, resumed = capsys.readouterr().err.splitlines()
    times = f"{report.seconds:.2f} s, training stalled for {report.stall_seconds:.2f} s."
    assert saved == f"dist-tiedsave: Saved {path}: step 7, 1.0 MB in {times}"
    assert re.fullmatch(rf"dist-tiedsave: Resumed {path}: step 7, 1.0 MB in \d+\.\d\d s.", resumed)


def test_the_line_follows_the_scripts_logging_and_escapes_its_path(tmp_path, capsys, caplog):
    with caplog.at_level(logging.WARNING, "dist_tiedsave"):
        checkpointer(tmp_path).save(1)
    with caplog.at_level(logging.ERROR):
        checkpointer(tmp_path).save(2)
    with caplog.at_level(logging.INFO):
        checkpointer(tmp_path / "\x1b[2J").save(3)
    assert capsys.readouterr().err == ""
    [logged] = [message for message in caplog.messages if message.startswith("Saved")]
    assert "\\x1b[2J/checkpoint-3: step 3" in logged


@pytest.mark.parametrize(("level", "lines"), [("warning", 2), ("error", 0)])
def test_only_rank_0_prints_and_at_trainers_own_log_level(tmp_path, level, lines):
    def work(rank):
        with open(tmp_path / f"{rank}.txt", "w") as file, pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.stderr", file)
            trainers.make("ddp", tmp_path, llama(), log_level=level).train()
        return (tmp_path / f"{rank}.txt").read_text().count("dist-tiedsave: Saved")

    assert run(work, 2) == [lines, 0]


@pytest.mark.parametrize("background", [False, True])
def test_on_commit_gets_each_checkpoint_in_the_training_thread_before_it_is_pruned(tmp_path, background):
    seen = []

    def on_commit(report):
        model = torch.nn.Linear(500, 500)
        dts.load_model(model, report.path)
        seen.append((report.step, threading.current_thread()))

    with checkpointer(tmp_path, keep=1, background=background, on_commit=on_commit) as live:
        for step in (1, 2, 3):
            live.save(step)
            assert len(seen) == step - background
    assert seen == [(step, threading.main_thread()) for step in (1, 2, 3)] and steps_in(tmp_path) == [3]


def test_on_commit_is_not_called_for_a_save_that_is_dropped_or_fails(tmp_path):
    seen, model = [], torch.nn.Linear(2, 2)
    live = dts.Checkpointer(tmp_path, {"model": model}, on_commit=seen.append)
    live.save(1)
    (tmp_path / "checkpoint-2").touch()
    with pytest.raises(dts.TiedSaveError):
        live.save(2)
    model.weight.data.fill_(torch.nan)
    live.save(1)
    assert seen == [live.wait()] and seen[0].step == 1


@pytest.mark.parametrize("front_end", ["accelerate", "deepspeed", "trainer"])
def test_on_commit_runs_on_rank_0_of_each_front_end(tmp_path, front_end):
    def work(rank):
        seen = []
        options = {"on_commit": lambda report: seen.append((report.step, report.path.is_dir())), "background": True}
        if front_end == "accelerate":
            live = job("fsdp2", register=options)
            live.train(range(3))
            live.accelerator.save_state(tmp_path / "state")
            assert live.handle.wait().step == 3
        elif front_end == "deepspeed":
            live = script("zero3")
            with dts.register(live.model, **options):
                live.train(range(3))
                live.model.save_checkpoint(tmp_path)
        else:
            trainers.make("zero2", tmp_path, llama(), register=options, max_steps=3).train()
        return seen

    assert run(work, 2) == [[(3, True)], []]


def test_on_commit_runs_before_the_exit_for_a_signal(tmp_path):
    seen = []
    with checkpointer(tmp_path, background=True, signals=[signal.SIGUSR1], on_commit=seen.append) as live:
        signal.raise_signal(signal.SIGUSR1)
        assert live.due()
        with pytest.raises(SystemExit):
            live.save(4)
        assert [report.step for report in seen] == [4]


@pytest.mark.parametrize("background", [False, True])
def test_the_figures_reach_tensorboard(tmp_path, background):
    def work(rank):
        reports = []
        board = TensorBoardCallback(SummaryWriter(tmp_path / "board"))
        options = {"background": background, "on_commit": reports.append}
        trainer = trainers.make("single", tmp_path, llama(), register=options, callbacks=[board], logging_steps=1)
        assert not FIGURES & trainer.train().metrics.keys()
        return reports

    [reports] = run(work, 1)
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    expected = {
        "seconds": [report.seconds for report in reports],
        "stall_seconds": [report.stall_seconds for report in reports],
        "bytes": [tensor_bytes(tmp_path / f"checkpoint-{step}") for step in (3, 6)],
    }
    for name, values in expected.items():
        scalars = events.Scalars(f"train/checkpoint_{name}")
        if background:  # the first may have been overtaken by the second before any log
            values = values[-len(scalars) :]
        else:
            assert [scalar.step for scalar in scalars] == [4, 6]
        assert [scalar.value for scalar in scalars] == pytest.approx(values, abs=1e-4)


def test_keep_every_spares_its_multiples_and_they_do_not_count(tmp_path):
    live = checkpointer(tmp_path, keep=2, keep_every=10)
    for step in (3, 10, 13, 17, 20):
        live.save(step)
    assert steps_in(tmp_path) == [10, 13, 17, 20]
    live = checkpointer(tmp_path, keep=2, keep_every=10)
    live.resume()
    live.save(21)
    assert steps_in(tmp_path) == [10, 17, 20, 21]


def test_keep_every_goes_by_accelerates_optimizer_steps_and_not_by_its_numbers(tmp_path):
    def work(rank):
        live = job("single", register={"folder": tmp_path, "keep_every": 4})
        live.accelerator.project_configuration.total_limit = 1
        for step in range(0, 10, 2):
            live.train([step, step + 1])
            live.accelerator.save_state()

    run(work, 1)
    assert sorted(path.name for path in tmp_path.glob("checkpoint*")) == [f"checkpoint_{n}" for n in (1, 3, 4)]


def test_keep_every_holds_for_stocks_checkpoints_and_at_the_end_of_trainers_run(tmp_path):
    def work(rank):
        trainers.make("single", tmp_path, llama(), register=None, save_steps=1, max_steps=3).train()
        best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "save_total_limit": 1}
        trainer = trainers.make("single", tmp_path, llama(), register={"keep_every": 2}, save_steps=1, **best)
        trainer.train(resume_from_checkpoint=True)
        return int(trainer.state.best_model_checkpoint.rpartition("-")[2])

    [best] = run(work, 1)
    assert steps_in(tmp_path) == sorted({2, 4, 6, best})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep_every": 0}, "not a number of steps"), ({"keep_every": 2.5}, "steps"), ({"on_commit": "up"}, "be called")],
)
def test_a_wrong_value_is_refused(tmp_path, options, message):
    with pytest.raises(dts.UsageError, match=message):
        checkpointer(tmp_path, **options)


def test_a_model_has_no_checkpoints_to_tell_of():
    with pytest.raises(dts.UsageError, match="a model makes none"):
        dts.register(transformers.LlamaForCausalLM(llama().config), on_commit=print)
