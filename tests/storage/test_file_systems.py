"""What shared file systems get wrong, played by patches of the system's calls. Real mounts are in tests/buckets."""

import builtins
import errno
import fcntl
import io
import os
import stat
import time

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.pipeline.open import reader
from dist_tiedsave.storage.commit import claim
from dist_tiedsave.storage.stores import file_system, mounts
from tests.support import faults
from tests.support.cli import cli
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.training import job


def refuse(number):
    def call(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return call


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize("cache", ["attributes", "listing"])
def test_what_another_node_wrote_is_whole_whatever_rank_0_has_cached(tmp_path, cache):
    def stale_stat(path, real=os.stat, **options):
        found = real(path, **options)
        return os.stat_result((*found[:6], 10, *found[7:])) if str(path).endswith("rank1.bin") else found

    def stale_walk(*args, real=os.walk, **options):
        for parent, folders, names in real(*args, **options):
            yield parent, folders, [name for name in names if name != "rank1.bin"]

    def work(rank):
        def hook(models, state_dicts, folder):
            with open(os.path.join(folder, f"rank{rank}.bin"), "wb") as file:
                file.write(b"x" * 1000)

        accelerator = job("zero3").accelerator
        accelerator.register_save_state_pre_hook(hook)
        if rank == 0:
            setattr(os, *{"attributes": ("stat", stale_stat), "listing": ("walk", stale_walk)}[cache])
        accelerator.save_state(tmp_path)

    run(work)
    assert (tmp_path / "rank1.bin").read_bytes() == b"x" * 1000
    assert cli("verify", tmp_path)["checksums"]
    (tmp_path / "rank1.bin").write_bytes(b"y" * 1000)
    cli("verify", tmp_path, status=1)


@pytest.mark.parametrize("second_waits", [True, False])
def test_two_jobs_on_nodes_that_do_not_see_each_others_locks(tmp_path, second_waits):
    def work(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        fcntl.flock = lambda *_: None
        mounts.node_id = lambda: f"node{rank}"
        claim.LEASE_SECONDS = 2.0
        model = llama(rank)
        if rank == 0:

            def pause(kind):
                (tmp_path / "writing").touch()
                wait_for(tmp_path / "tried")

            faults.strike = pause
            faults.inject(file_system.FileOutput, "write", "pause")
            return dts.save_model(model, tmp_path / "model", max_shard_size="9KB").files
        wait_for(tmp_path / "writing")
        if second_waits:
            faults.strike = lambda kind: (tmp_path / "tried").touch()
            faults.inject(time, "sleep", "note", lambda: bool(warnings))
            files = dts.save_model(model, tmp_path / "model").files
            assert "Another job is saving" in warnings[0]
            return files
        with pytest.raises(dts.UsageError, match="Another save is writing"):
            dts.save_model(model, tmp_path / "model", timeout=1)
        return (tmp_path / "tried").touch()

    (tmp_path / "model").mkdir()
    winner = int(second_waits)
    files = run(work)[winner]
    assert sorted(os.listdir(tmp_path / "model")) == sorted(files)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "model")), weights(llama(winner)))


def act_as_mountpoint_s3(root, rank):
    """Returns the names of the files that are then made under `root`."""
    made, real_open, real_os_open, real_stat = [], io.open, os.open, os.stat

    def check(path, is_new):
        if isinstance(path, (str, os.PathLike)) and os.fspath(path).startswith(str(root)):
            if not is_new or os.path.exists(path):
                raise OSError(errno.EPERM, "no append and no overwrite", path)
            made.append(os.path.basename(path))

    def open_file(path, mode="r", *args, **options):
        if set(mode) & set("wxa+"):
            check(path, not set(mode) & set("a+"))
        return real_open(path, mode, *args, **options)

    def open_descriptor(path, flags, *args, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            check(path, flags & os.O_CREAT)
        return real_os_open(path, flags, *args, **options)

    def own_inodes(path, **options):
        found = real_stat(path, **options)
        if not stat.S_ISREG(found.st_mode):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_") and name.endswith("_ns")}
        return os.stat_result((found[0], found[1] + rank, *found[2:]), fields)

    def unless_elsewhere(real, number):
        return lambda path, *args, **options: (refuse(number) if str(root) in str(path) else real)(
            path, *args, **options
        )

    builtins.open = io.open = open_file
    os.open, os.stat = open_descriptor, own_inodes
    os.replace, os.rename = unless_elsewhere(os.replace, errno.ENOSYS), unless_elsewhere(os.rename, errno.ENOSYS)
    os.rmdir = unless_elsewhere(os.rmdir, errno.EPERM)
    mounts._mount_under = lambda path: ("mountpoint-s3", "fuse")
    mounts.node_id = lambda: f"node{rank}"
    return made


def test_mountpoint_s3_gets_a_new_folder_once_and_its_nodes_share_the_check(tmp_path):
    def work(rank):
        live = job("zero3", register={"max_shard_size": "9KB"})
        live.train([0])
        made = act_as_mountpoint_s3(tmp_path, rank)
        live.accelerator.save_state(tmp_path / "state")
        first = [name for name in made if name.endswith(".safetensors")]
        live.train([1])
        live.accelerator.save_state(tmp_path / "state")
        unbroken = live.train([2])

        turns, share_of_sums = [], reader._share_of_sums
        reader._share_of_sums = lambda *args: turns.append(args[3]) or share_of_sums(*args)
        live.accelerator.load_state(tmp_path / "state")
        assert live.train([2]) == unbroken and turns == [rank]
        return first

    first, second = run(work)
    assert first and second
    assert sorted(first + second) == sorted(path.name for path in (tmp_path / "state").rglob("*.safetensors"))
    assert cli("verify", tmp_path / "state")["checksums"]


def test_a_file_system_on_which_glibc_imitates_fallocate(tmp_path):
    def work(rank):
        os.posix_fallocate = refuse(errno.EBADF)
        dts.save_model(job("zero3").model, tmp_path)

    run(work)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama()))
