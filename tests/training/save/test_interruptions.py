"""Signals, Ctrl-C, threads and full disks in the middle of a save."""

import errno
import os
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.pipeline.save import phases
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job


def signal_in(owner, name, number):
    """The next call of `owner.name` first sends this process a signal."""
    stock, waiting = getattr(owner, name), [number]

    def signalling(*args, **kwargs):
        if waiting:
            signal.raise_signal(waiting.pop())
        return stock(*args, **kwargs)

    setattr(owner, name, signalling)


@pytest.mark.parametrize("engine", ["single", "zero3"])
def test_a_save_from_a_signal_handler_during_a_save_is_refused_at_once(tmp_path, engine):
    def work(rank):
        live, refusals = job(engine, register={"timeout": 10}), []

        def handler(call):
            with pytest.raises(dts.UsageError, match="in the middle of save_state, perhaps by a signal handler"):
                call()
            refusals.append(call)

        for (owner, name), call in (
            ((torch, "save"), lambda: live.accelerator.save_state(tmp_path / "inner")),
            ((phases, "confirm_helpers"), lambda: live.accelerator.save_state(tmp_path / "outer")),
            ((phases, "confirm_helpers"), lambda: dts.save_model(live.model, tmp_path / "inner")),
        ):
            signal.signal(signal.SIGUSR1, lambda *_, call=call: handler(call))
            signal_in(owner, name, signal.SIGUSR1)
            live.accelerator.save_state(tmp_path / "outer")
        return len(refusals)

    assert set(run(work, 1 if engine == "single" else 2)) == {3}
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "outer")), weights(llama()))
    assert not (tmp_path / "inner").exists()


def test_a_save_works_after_ctrl_c_on_all_ranks(tmp_path):
    def work(rank):
        live = job("zero3", register={"timeout": 10, "max_shard_size": "2KB"})
        live.train([0])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        began = time.monotonic()
        live.accelerator.save_state(tmp_path)
        length = torch.tensor(time.monotonic() - began)
        dist.broadcast(length, 0)
        for moment in range(12):
            dist.barrier()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + length.item() * moment / 12)
                time.sleep(0.05 * rank * (moment == 3))  # so that rank 0 is waiting for this one
                try:
                    live.accelerator.save_state(tmp_path)
                finally:
                    signal.pause() if signal.getitimer(signal.ITIMER_REAL)[0] else None
            live.train([moment])
            live.accelerator.save_state(tmp_path)
        return live.weights()

    assert_same(run(work)[0], weights(stock_model(LlamaForCausalLM, tmp_path)))


def test_background_saves_from_two_threads_are_both_exact(tmp_path):
    def work(rank):
        both_copied, stock = threading.Barrier(2), phases.write_files
        both_began, routes = threading.Barrier(2), phases.make_routes
        phases.make_routes = lambda *args, **options: (both_began.wait(20), routes(*args, **options))[1]
        phases.write_files = lambda *args: (both_copied.wait(20), stock(*args))[1]
        accelerators = [Accelerator(cpu=True) for _ in range(2)]
        handles = [dts.register(accelerator, background=True) for accelerator in accelerators]
        threads = []
        for seed, accelerator in enumerate(accelerators):
            accelerator.prepare(llama(seed))
            threads.append(threading.Thread(target=accelerator.save_state, args=(tmp_path / str(seed),)))
        for call in [thread.start for thread in threads] + [thread.join for thread in threads]:
            call()
        for handle in handles:
            handle.wait()

    run(lambda rank: (os.environ.pop("WORLD_SIZE"), os.environ.pop("LOCAL_RANK"), work(rank))[-1], 1)
    for seed in range(2):
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / str(seed))), weights(llama(seed)))


def test_a_write_that_fails_inside_torch_save_names_its_cause(tmp_path):
    def work(rank):
        live = job("single", register={"native": True})
        live.train([0])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))
        with pytest.raises(OSError, match="File too large") as caught:
            live.accelerator.save_state(tmp_path / "out")
        assert isinstance(caught.value, dts.TiedSaveError) and caught.value.errno == errno.EFBIG

    run(work, 1)


def test_ctrl_c_that_breaks_a_lock_of_pythons_own_is_still_ctrl_c(tmp_path, monkeypatch):
    def interrupted(*args):
        lock = threading.Lock()
        with lock:
            lock.release()
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dts.save_model(torch.nn.Linear(2, 2), tmp_path / "model")
