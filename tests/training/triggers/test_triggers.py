"""`every`, `signals` and `due()`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from dist_tiedsave.pipeline.load import load_plan
from dist_tiedsave.pipeline.save import phases
from dist_tiedsave.training.policy import checked_policy
from dist_tiedsave.training.triggers import due
from tests.support import engines, models
from tests.support.loops import Rows, network, shuffled, with_accelerate, with_checkpointer
from tests.support.models import assert_same
from tests.support.ranks import run, warnings

TERM = {"signals": [signal.SIGTERM]}


@pytest.mark.parametrize(
    ("every", "seconds"),
    [(90, 90), (0.5, 0.5), ("15min", 900), ("2h", 7200), ("1h 30m", 5400), (" 45 Seconds", 45), (timedelta(1), 86400)],
)
def test_the_forms_of_every(every, seconds):
    assert checked_policy(every=every, signals=None, keep_state=None, fresh=None, strict=True).every == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"every": bad}, '"15min"') for bad in ("soon", "", "5 steps", 0, -1, True, float("nan"), [3])),
        ({"signals": [signal.SIGKILL]}, r"SIGKILL.*such as \[signal.SIGTERM\]"),
        ({"signals": ["SIGNOPE"]}, "not a signal"),
        ({"signals": [999]}, "not a signal"),
        ({"fresh": ["optimiser"]}, "optimizer, scheduler, lr, data, rng"),
        ({"keep_state": 0}, "1 or more"),
        ({"strict": "no"}, "True or False"),
    ],
)
def test_bad_values_are_refused_at_once_with_the_accepted_forms(tmp_path, options, message):
    with pytest.raises(dts.UsageError, match=message):
        dts.Checkpointer(tmp_path, {"model": network()}, **options)
    with pytest.raises(dts.UsageError, match=message):
        dts.register(network(), **options)


def test_a_models_handle_points_to_the_checkpointer():
    with pytest.raises(dts.UsageError, match="give it to a Checkpointer"):
        dts.register(models.llama(), every="1h")
    with pytest.raises(dts.UsageError, match="use a Checkpointer"):
        dts.register(models.llama()).resume()


def test_every_counts_from_the_last_save_and_only_rank_0s_clock_decides(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        clock = [0]
        due.time = type("Clock", (), {"monotonic": lambda: clock[0]})
        loop = with_checkpointer(tmp_path, shuffled(40, 2), every="1min")

        def pass_time(step):
            clock[0] += 500 if rank else 25

        loop.run(1, stop=7, after_step=pass_time)

    run(work)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-6", "checkpoint-7"]


def test_due_is_never_true_inside_an_accumulation_by_hand(tmp_path):
    loop, answers = with_checkpointer(tmp_path, shuffled(12, 2), every=1e-9), []
    for count, batch in enumerate(loop.loader, start=1):
        loop.model(batch.float()[:, None]).sum().backward()
        if count % 3 == 0:
            loop.optimizer.step()
            loop.optimizer.zero_grad(set_to_none=False)
        answers.append(loop.handle.due())
    assert answers == [False, False, True] * 2


def test_a_rank_that_never_asks_is_named(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        checkpointer = dts.Checkpointer(tmp_path, {"model": network()}, every="1h", timeout=1)
        for message in (r"Rank 1 did not reach due\(\)", r"did not reach due\(\) within 1 s"):
            if rank == 0:
                with pytest.raises(dts.RankError, match=message):
                    checkpointer.due()
            dist.barrier()
            if "Rank 1" in message:
                assert not checkpointer.due()

    run(work)


@pytest.mark.parametrize(
    ("engine", "whom", "background"), [("ddp", "one", True), ("zero2", "all, twice", False), ("ddp", "group", False)]
)
def test_sigterm_inside_an_accumulation_gives_one_checkpoint_and_the_unbroken_runs_weights(
    tmp_path, engine, whom, background
):
    def build(folder, seed):
        config = {"deepspeed_config": {"gradient_accumulation_steps": 2}} if engine in engines.ZERO else {}
        loader, register = shuffled(43, 2, num_workers=1), TERM | {"background": background}
        return with_accelerate(
            engine, tmp_path / folder, loader, seed=seed, register=register, gradient_accumulation_steps=2, **config
        )

    def interrupted(rank):
        os.setpgrp()  # a group of this rank and its workers alone
        loop, calls = build("run", 0), []

        def strike(*_):
            calls.append(None)
            if len(calls) == 7 and whom == "group":
                os.killpg(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)  # torch raises as soon as it hears that a worker has died
            elif len(calls) in (7, 8) and (whom == "all, twice" or (rank, len(calls)) == (1, 7)):
                signal.raise_signal(signal.SIGTERM)

        loop.model.register_forward_hook(strike)
        with pytest.raises(SystemExit) as stopped:
            loop.run(2)
        return stopped.value.code, os.listdir(tmp_path / "run/checkpoint_0")

    def to_the_end(rank):
        rest = build("run", 1).run(2)
        assert (rest.start.step, rest.start.epoch, rest.start.samples) == (4, 0, 32)
        return rest.weights()

    for code, files in run(interrupted):
        assert code == 143 and "tiedsave.json" in files
    assert os.listdir(tmp_path / "run") == ["checkpoint_0"]
    assert_same(run(to_the_end)[0], run(lambda _: build("unbroken", 0).run(2).weights())[0])


@pytest.mark.parametrize("during", ["step", "save", "load"])
def test_the_scripts_own_handler_is_called_and_cannot_cut_a_save_or_a_load_short(tmp_path, during):
    def work(rank):
        with_checkpointer(tmp_path, shuffled(20, 2)).run(1, stop=1)
        events = []

        def handler(*_):
            events.append("handler")
            sys.exit(1)

        def signalling(stock):
            def call(*args, **kwargs):
                if not events:
                    signal.raise_signal(signal.SIGTERM)
                    events.append("went on")
                return stock(*args, **kwargs)

            return call

        signal.signal(signal.SIGTERM, handler)
        loop = with_checkpointer(tmp_path, shuffled(20, 2), every=1e-9, **TERM)
        owner, name = {"step": (loop, "step"), "save": (phases, "write_files"), "load": (load_plan, "fill")}[during]
        setattr(owner, name, signalling(getattr(owner, name)))
        with pytest.raises(SystemExit, match="143"), loop.handle:
            loop.run(1)
        assert events == (["handler", "went on"] if during == "step" else ["went on", "handler"])
        assert signal.getsignal(signal.SIGTERM) is handler
        return with_checkpointer(tmp_path, shuffled(20, 2)).handle.resume().step

    assert run(work, 1) == [3 if during == "save" else 2]


def test_a_handler_that_is_set_later_does_not_displace_ours_and_other_children_still_end(tmp_path):
    def work(rank):
        checkpointer, calls = dts.Checkpointer(tmp_path, {"model": network()}, **TERM), []
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM

        ours = signal.signal(signal.SIGTERM, lambda *args: (calls.append(args[0]), ours(*args)))
        assert not checkpointer.due()
        signal.raise_signal(signal.SIGTERM)
        assert checkpointer.due() and calls == [signal.SIGTERM]

    run(work, 1)


def test_due_starts_no_collective_on_the_jobs_own_group(tmp_path):
    """That group's would wait for the device."""

    def work(rank):
        dist.init_process_group("gloo")
        checkpointer = dts.Checkpointer(tmp_path, {"model": torch.nn.Linear(1, 1)}, every="1h", **TERM)
        before = dist.group.WORLD._get_sequence_number_for_group()
        assert not any(checkpointer.due() for _ in range(5))
        return dist.group.WORLD._get_sequence_number_for_group() - before

    assert run(work) == [0, 0]


def test_a_spawned_worker_outlives_the_signal_and_ends_with_its_parent(tmp_path):
    def work(rank):
        os.setpgrp()
        loader = DataLoader(range(40), 2, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
        checkpointer, rows = dts.Checkpointer(tmp_path, {"model": network(), "data": loader}, **TERM), []
        for batch in loader:
            rows += batch.tolist()
            if len(rows) == 2:
                os.killpg(os.getpid(), signal.SIGTERM)
        assert rows == list(range(40)) and checkpointer.due()
        multiprocessing.util._exit_function()
        assert not multiprocessing.active_children()

    run(work, 1)


class Subprocesses(Rows):
    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "30"])
        program.terminate()
        if (fork := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return torch.tensor([program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])])


def test_a_workers_own_children_can_still_be_terminated(tmp_path):
    def work(rank):
        with dts.Checkpointer(tmp_path, {"model": network()}, **TERM):
            return next(iter(DataLoader(Subprocesses(1), None, num_workers=1))).tolist()

    assert run(work, 1) == [[-signal.SIGTERM] * 2]


def test_a_signal_that_no_due_follows_is_logged(tmp_path):
    def work(rank):
        with dts.Checkpointer(tmp_path, {"model": network()}, **TERM) as checkpointer:
            signal.raise_signal(signal.SIGTERM)
            checkpointer.save(0)
            assert "acts only through due()" in warnings.pop()
        assert warnings == ["SIGTERM was received, and no checkpoint was saved for it."]

    run(work, 1)


def test_a_script_that_saves_on_the_main_process_alone_still_exits_for_a_signal(tmp_path):
    def work(rank):
        loop = with_accelerate("ddp", tmp_path, shuffled(8, 2), register=TERM | {"timeout": 2})
        loop.step(next(iter(loop.loader)))
        signal.raise_signal(signal.SIGTERM)
        if loop.handle.due() and rank == 0:
            with pytest.raises(SystemExit, match="143"):
                loop.save(1)
        dist.barrier()

    run(work)
    assert "tiedsave.json" in os.listdir(tmp_path / "checkpoint_0")
