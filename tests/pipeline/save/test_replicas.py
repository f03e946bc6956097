"""The ranks share the work on replicated tensors, and the checkpoint is still rank 0's."""

import fcntl
import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

import dist_tiedsave as dts
from dist_tiedsave.compat.distributed import default_store
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.pipeline.save import replicas
from dist_tiedsave.storage import writer
from dist_tiedsave.transfer import cpu_memory
from tests.support import scripts
from tests.support.cli import cli
from tests.support.models import assert_same, digests, llama, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.training import job


def wide(seed):
    return llama(seed, hidden_size=192, intermediate_size=1001)


def count_written():
    """The bytes of tensors that this rank writes from now on."""
    sizes, stock = [], writer.crc32
    writer.crc32 = lambda data: sizes.append(len(data)) or stock(data)
    return sizes


@pytest.mark.parametrize("background", [False, True])
def test_under_ddp_every_rank_writes_a_share_and_the_files_are_those_of_rank_0_alone(tmp_path, background):
    def work(rank):
        live, written = job("ddp", model=wide, register={"background": background}), count_written()
        live.train([0])
        live.accelerator.save_state(tmp_path / "together")
        live.handle.wait()
        share = sum(written)
        if rank == 0:
            live.accelerator.register_save_state_pre_hook(lambda *_: None)
        live.accelerator.save_state(tmp_path / "alone")
        unbroken = live.train([1, 2])
        live.accelerator.load_state(tmp_path / "together")
        assert live.train([1, 2]) == unbroken and not warnings
        return share, sum(written) - share

    shares, alone = zip(*run(work, 3), strict=True)
    assert alone == (sum(shares), 0, 0) and max(shares) < 0.4 * sum(shares)
    for folder in ("", "optimizer"):
        assert digests(tmp_path / "together" / folder) == digests(tmp_path / "alone" / folder) != {}


@pytest.mark.parametrize("difference", ["one bit", "two rows swapped", "each row in another order"])
def test_replicas_that_differ_are_not_mixed(tmp_path, difference):
    def work(rank):
        dist.init_process_group("gloo")
        model = wide(0)
        for param in (param.data for param in model.parameters() if rank and param.ndim == 2):
            if difference == "one bit":
                param.view(torch.int32)[-1, -1] ^= 1
            elif difference == "two rows swapped":
                param[[0, -1]] = param[[-1, 0]]
            else:
                param.copy_(param.roll(2, dims=1))
        with dts.Checkpointer(tmp_path, {"model": model}, background=True) as checkpointer:
            checkpointer.save(1)

    run(work)
    stored, expected = stock_read(tmp_path / "checkpoint-1"), weights(wide(0))
    assert_same(stored, {name: expected[name] for name in stored})


def test_the_hash_for_a_device_sees_what_a_sum_would_miss():
    values = torch.randn(CHUNK // 8 + 5000, dtype=torch.float64)
    mask, last = torch.zeros(8192, dtype=torch.int64), values.clone()
    mask[3], last[-1] = 1, 0
    swapped = values[[1, 0, *range(2, len(values))]]
    cases = [values, values.clone(), -values, swapped, last, mask, mask.roll(1)]
    hashes = [replicas.summary(case.view(torch.uint8)).numpy().tobytes() for case in cases]
    assert hashes[0] == hashes[1] and len(set(hashes)) == len(cases) - 1


def test_only_rank_0_writes_a_stateful_loaders_file(tmp_path):
    def work(rank):
        accelerator = job("ddp", dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)).accelerator
        accelerator.prepare_data_loader(torch.utils.data.DataLoader(range(20)))
        written, stock = [], torch.save
        torch.save = lambda value, file, **options: written.append(str(file)) or stock(value, file, **options)
        accelerator.save_state(tmp_path)
        return sum(name.startswith(str(tmp_path)) and name.endswith("dl_state_dict.bin") for name in written)

    assert run(work) == [1, 0]


def test_ranks_with_other_models_than_rank_0_add_only_their_own_small_files(tmp_path):
    def work(rank):
        live = job("ddp")
        if rank == 0:
            live.accelerator.prepare_model(torch.nn.Linear(2, 2), evaluation_mode=True)
        live.accelerator.save_state(tmp_path)

    run(work)
    assert (tmp_path / "model_1/model.safetensors").exists() and (tmp_path / "random_states_1.pkl").exists()


@pytest.mark.parametrize("has_hook", [False, True])
def test_saves_leave_no_keys_in_the_jobs_store(tmp_path, has_hook):
    def work(rank):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator, counts = job("ddp", project_config=project).accelerator, []
        if has_hook:
            accelerator.register_save_state_pre_hook(lambda *_: None)
        for _ in range(4):
            accelerator.save_state()
            dist.barrier()
            counts.append(default_store().num_keys())
            dist.barrier()
        return counts

    counts = run(work)[0]
    assert counts[1] == counts[2] == counts[3]


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2"])
def test_the_dry_run_reserves_all_the_memory_of_the_first_background_save(tmp_path, engine):
    def work(rank):
        live, asked, stock = scripts.script(engine, model=wide), [], cpu_memory.CpuMemory.reserve
        cpu_memory.CpuMemory.reserve = lambda self, nbytes, device: asked.append(nbytes) or stock(self, nbytes, device)
        with dts.Checkpointer(tmp_path, live.state(), background=True) as checkpointer:
            checkpointer.resume()
            live.train([0])
            checkpointer.save(1)
        return asked

    for reserved, needed in run(work):
        assert needed <= reserved < 1.2 * needed


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs tmpfs")
@pytest.mark.parametrize("can_populate", [True, False])
def test_on_tmpfs_the_files_are_those_on_a_disk(tmp_path, can_populate):
    def busy(descriptor, operation):
        if operation != fcntl.LOCK_UN:
            raise BlockingIOError

    def work(rank):
        from dist_tiedsave.storage.stores import mapped_output

        stock, calls = mapped_output._madvise, []
        mapped_output._madvise = lambda *args: calls.append(True) or (stock(*args) if can_populate else -1)
        model = scripts.script("fsdp2", model=wide).model
        mapped_output.fcntl = types.SimpleNamespace(**vars(fcntl) | {"flock": busy if rank else fcntl.flock})
        dts.save_model(model, folder)
        assert calls or rank == 0
        dts.save_model(model, tmp_path)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        run(work)
        assert digests(Path(folder)) == digests(tmp_path) and cli("verify", folder)["checksums"]
