"""Whatever goes wrong, on whichever rank, the old checkpoint or the new one is there whole, and nobody hangs."""

import contextlib
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.core.errors import StorageError
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage.stores import file_system
from tests.support import faults
from tests.support.marks import matrix, sweep
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job

MODES = {
    "one writer": {"writers": 1},
    "all writers": {},
    "background": {"background": True},
    "native": {"native": True},
}
COMMITTED = ("move", "prune")
ERRORS = {
    "exception": (dts.TiedSaveError, "RuntimeError: injected"),
    "full disk": (StorageError, "No space left.*The disk is full. Free some space"),
}


def rotating(path):
    return ProjectConfiguration(str(path), automatic_checkpoint_naming=True, total_limit=1)


def start(path, mode, seed=0):
    options = {"max_shard_size": "9KB", "timeout": 20, **MODES[mode]}
    return job("zero3", "bf16", seed=seed, register=options, project_config=rotating(path))


def save(live):
    live.accelerator.save_state()
    live.handle.wait()


def arm(path, phase, rank, kind):
    """A rank with no part in the move and the pruning is struck once they have begun."""

    def committed():
        return any((path / "checkpoints/checkpoint_1").rglob("tiedsave.json"))

    return faults.inject(*faults.PHASES[phase][rank], kind, committed if phase in COMMITTED else lambda: True)


def assert_no_mixture(path, versions):
    """Wherever the stock loader would find weights, they are all of one version. It finds some."""
    entries = ("model.safetensors", "model.safetensors.index.json")
    folders = [folder for folder in (path / "checkpoints").iterdir() if any((folder / e).exists() for e in entries)]
    assert folders
    for folder in folders:
        found = weights(stock_model(LlamaForCausalLM, folder))
        assert any(all(torch.equal(found[name], version[name]) for name in version) for version in versions)


@contextlib.contextmanager
def fails_with(kind, message, rank, culprit):
    """Every rank raises this very class, and the others are told where it happened."""
    with pytest.raises(kind, match=message) as caught:
        yield
    assert caught.type is kind
    assert rank == culprit or f"rank {culprit}" in str(caught.value).lower()


@pytest.mark.parametrize(
    ("mode", "culprit", "kind"),
    matrix(
        MODES,
        [0, 1],
        ERRORS,
        quick=[
            ("one writer", 0, "exception"),
            ("all writers", 1, "full disk"),
            ("background", 1, "exception"),
            ("native", 0, "full disk"),
        ],
    ),
)
def test_an_error_in_any_phase_is_raised_on_all_and_training_goes_on(tmp_path, mode, culprit, kind):
    def each_phase(rank):
        live = start(tmp_path, mode)
        for step, phase in enumerate(faults.PHASES):
            path = tmp_path / phase
            live.accelerator.project_configuration.project_dir = str(path)
            live.accelerator.project_configuration.iteration = 0
            save(live)
            old = live.weights()
            live.train([step])
            new = live.weights()
            struck = arm(path, phase, rank, kind) if rank == culprit else [True]
            dist.barrier()
            with fails_with(*ERRORS[kind], rank, culprit):
                save(live)
            assert struck
            live.train([step])
            if rank == 0:
                assert_no_mixture(path, [old, new])
            assert live.accelerator.project_configuration.iteration == 2
            live.accelerator.load_state()
            assert_same(live.weights(), new if phase in COMMITTED else old)
            save(live)
            assert len(list((path / "checkpoints").iterdir())) == 1 and not list(path.rglob(".tiedsave"))

    run(each_phase)


@pytest.mark.parametrize(("mode", "culprit"), matrix(MODES, [0, 1], quick=[("all writers", 0), ("background", 1)]))
def test_a_kill_in_any_phase_leaves_a_whole_checkpoint(tmp_path, mode, culprit):
    versions = faults.kill_in_each_phase(
        culprit,
        lambda phase: start(tmp_path / phase, mode),
        save,
        lambda phase, rank: arm(tmp_path / phase, phase, rank, "kill"),
    )
    for phase in faults.PHASES:
        assert_no_mixture(tmp_path / phase, versions[phase])

    def restarted(rank):
        live = start(tmp_path, mode, seed=1)
        for phase, (old, new) in versions.items():
            live.accelerator.project_configuration.project_dir = str(tmp_path / phase)
            live.accelerator.load_state()
            assert_same(live.weights(), new if phase in COMMITTED else old)
            save(live)
            assert len(list((tmp_path / phase / "checkpoints").iterdir())) == 1

    run(restarted)
    assert not list(tmp_path.rglob(".tiedsave"))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_write_that_the_kernel_refuses(tmp_path, culprit, native):
    def work(rank):
        live = job("zero3", register={"native": native})
        live.train([0])
        live.accelerator.save_state(tmp_path)
        before = digests(tmp_path, "*")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if rank == culprit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))
        live.train([1])
        with fails_with(StorageError, "File too large", rank, culprit):
            live.accelerator.save_state(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        live.train([2])
        assert digests(tmp_path, "*") == before
        live.accelerator.save_state(tmp_path)

    run(work)


@pytest.mark.parametrize("engine", ["zero2", sweep("fsdp2")])
def test_a_save_on_the_main_process_alone_names_the_absent_ranks(tmp_path, engine):
    def work(rank):
        live = job(engine, register={"timeout": 1})
        if rank == 0:
            with pytest.raises(dts.RankError, match=r"Ranks 1, 2 did not reach save_state within 1 s.*every rank"):
                live.accelerator.save_state(tmp_path / "out")
            assert not (tmp_path / "out").exists()
        live.train([0])
        dts.register(live.accelerator)
        live.accelerator.save_state(tmp_path / "out")
        if rank < 2:
            with pytest.raises(dts.RankError, match="Rank 2 did not reach load_model"):
                dts.load_model(live.model, tmp_path / "out", timeout=1)
        dist.barrier()
        live.accelerator.load_state(tmp_path / "out")

    run(work, 3)


def test_ranks_that_disagree_are_named(tmp_path):
    def work(rank):
        live = job("zero3")
        with pytest.raises(
            dts.RankError, match="rank 2 disagree about option ties: 'once' on rank 0, 'copy' on rank 2"
        ):
            dts.save_model(live.model, tmp_path / "out", ties="copy" if rank == 2 else "once")
        with pytest.raises(dts.RankError, match="rank 1 disagree about the call"):
            (dts.load_model if rank == 1 else dts.save_model)(live.model, tmp_path / "out")
        if rank == 1:
            live.model.module.register_buffer("extra", torch.ones(2))
        with pytest.raises(
            dts.RankError, match=r"rank 1 disagree about model: extra: absent on rank 0, float32 \(2,\)"
        ):
            dts.save_model(live.model, tmp_path / "out")
        live.train([0])

    run(work, 3)
    assert not list(tmp_path.iterdir())


def test_timeout_names_a_stuck_rank_but_does_not_cap_a_slow_write(tmp_path):
    def work(rank):
        live, stock = job("zero3"), file_system.FileOutput.write
        file_system.FileOutput.write = lambda *args: time.sleep(0.15) or stock(*args)
        report = dts.save_model(live.model, tmp_path / "slow", max_shard_size=1000, writers=1, timeout=2)
        assert report.seconds > 4
        file_system.FileOutput.write = stock
        if rank == 1:
            faults.strike = lambda kind: time.sleep(7)
            faults.inject(file_system.FileOutput, "write", "stall")
        with pytest.raises(dts.RankError, match="Rank 1 died, or made no progress for 1 s"):
            dts.save_model(live.model, tmp_path / "stuck", timeout=1)
        live.train([0])
        dts.save_model(live.model, tmp_path / "after")

    run(work, 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after", "slow"]


def test_threads_of_a_sharded_job_save_to_their_own_folders(tmp_path):
    def work(rank):
        from concurrent.futures import ThreadPoolExecutor

        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        sharded = [fully_shard(llama(seed)) for seed in range(2)]
        collect = StagedSave.collect

        def in_opposite_orders(staged):
            time.sleep(0 if staged.path.name == str(rank) else 1)
            collect(staged)

        StagedSave.collect = in_opposite_orders
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda i: dts.save_model(sharded[i], tmp_path / str(i)), [rank, 1 - rank]))

    run(work)
    for seed in range(2):
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / str(seed))), weights(llama(seed)))


def test_a_slow_hook_on_rank_0_is_progress_while_it_writes(tmp_path):
    def work(rank):
        def slow(models, state_dicts, folder):
            with open(os.path.join(folder, f"large{rank}.bin"), "wb", buffering=0) as file:
                for _ in range(0 if rank else 60):
                    file.write(b"x")
                    time.sleep(0.1)

        accelerator = job("zero3", register={"timeout": 3}).accelerator
        accelerator.register_save_state_pre_hook(slow)
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "out")

    run(work)
    assert (tmp_path / "out/large0.bin").stat().st_size == 60


def test_showing_a_hook_what_lies_in_a_crowded_parent_is_progress(tmp_path):
    for number in range(25):
        (tmp_path / f"log{number}").touch()

    def work(rank):
        link = os.symlink

        def slow_link(*args, **kwargs):
            time.sleep(0.2)
            link(*args, **kwargs)

        os.symlink = slow_link
        accelerator = job("zero3", register={"timeout": 3}).accelerator
        accelerator.register_save_state_pre_hook(lambda models, state_dicts, folder: None)
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "out")

    run(work)
    assert len(list(tmp_path.iterdir())) == 26 and (tmp_path / "out/model.safetensors").is_file()
