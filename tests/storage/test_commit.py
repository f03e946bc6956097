"""The commit, killed at every one of its steps, and on mounts that lack things."""

import copy
import errno
import functools
import itertools
import json
import os
import shutil
import stat

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage.commit import staging
from tests.support import faults
from tests.support.marks import matrix
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run


def refuse(*args, **kwargs):
    raise OSError(errno.ENOSYS, "not implemented")


@functools.cache
def other_llama():
    return llama(9)


def loaded(folder):
    model = copy.deepcopy(other_llama())
    dts.load_model(model, folder)
    return weights(model)


@pytest.mark.parametrize(
    ("is_new", "rename", "strategy"),
    [
        (True, True, staging.CommitByRename),
        (False, True, staging.CommitByMarker),
        (True, False, staging.CommitInPlace),
        (False, False, staging.CommitByCopy),
    ],
)
def test_the_way_to_commit_follows_the_target_and_the_file_system(tmp_path, monkeypatch, is_new, rename, strategy):
    if not is_new:
        (tmp_path / "model").mkdir()
        (tmp_path / "model/notes.txt").touch()
    if not rename:
        monkeypatch.setattr(os, "replace", refuse)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(RuntimeError, match="abandoned"), staging.staging(tmp_path / "model", 1) as opened:
        assert type(opened) is strategy
        assert (tmp_path / "model").exists() == (strategy is not staging.CommitByRename)
        raise RuntimeError("abandoned")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("old_size", "new_size", "rename"),
    matrix(["9KB", "1GB"], ["9KB", "1GB"], [True, False], quick=[("9KB", "9KB", True), ("9KB", "1GB", False)]),
)
def test_an_overwrite_killed_at_each_step(tmp_path, old_size, new_size, rename):
    def work(rank):
        old, new = llama(1, rms_norm_eps=0.1), llama(2, rms_norm_eps=0.2)
        dts.save_model(old, tmp_path / "old", max_shard_size=old_size)
        outcomes = []
        for step in itertools.count():
            folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
            if os.fork() == 0:
                calls = itertools.count()
                if not rename:
                    os.replace = refuse
                for name in ("fsync", "replace", "unlink", "rmdir"):
                    faults.inject(os, name, "kill", lambda calls=calls, step=step: next(calls) == step)
                dts.save_model(new, folder, max_shard_size=new_size)
                os._exit(0)
            finished = os.wait()[1] == 0
            before = digests(folder, "*")
            found = loaded(folder)
            outcomes.append(torch.equal(found["model.norm.weight"], new.model.norm.weight))
            assert_same(found, weights(new if outcomes[-1] else old))
            assert digests(folder, "*") == before
            try:
                stock = stock_model(LlamaForCausalLM, folder)
            except OSError:
                assert outcomes[-1]
            else:
                assert_same(weights(stock), weights(new if stock.config.rms_norm_eps == 0.2 else old))
            report = dts.save_model(other_llama(), folder)
            assert sorted(path.name for path in folder.iterdir()) == sorted(report.files)
            if finished:
                break
        return outcomes

    outcomes = run(work, 1)[0]
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 3 and outcomes.count(True) > 3


def test_a_mount_without_rename_chmod_locks_or_directory_fsync(tmp_path, monkeypatch):
    model = llama()  # built first, since its cache needs a rename
    fsync, pwritev, ends = os.fsync, os.pwritev, {}

    def appending_only(descriptor, buffers, offset):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        assert offset == ends.get(name, 0)
        ends[name] = offset + pwritev(descriptor, [buffers[0][:1000]], offset)
        return ends[name] - offset

    for name in ("os.replace", "os.rename", "os.chmod", "os.fchmod", "os.posix_fallocate", "fcntl.flock"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr(os, "fsync", lambda fd: refuse() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd))
    monkeypatch.setattr(os, "pwritev", appending_only)
    dts.save_model(model, tmp_path, max_shard_size="9KB")
    dts.save_file({"a": torch.ones(1)}, tmp_path / "one.file")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama()))
    assert not (tmp_path / ".tiedsave").exists() and dts.load_file(tmp_path / "one.file")["a"] == 1


def test_every_file_is_flushed_before_the_manifest(tmp_path, monkeypatch):
    flushed, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd))
    report = dts.save_model(llama(), tmp_path, max_shard_size="9KB")
    names = [os.path.basename(path) for path in flushed]
    assert set(report.files) - {"tiedsave.json"} <= set(names[: names.index("tiedsave.json")])
    assert flushed[-1] == str(tmp_path)


def test_a_read_only_folder_of_symlinks_loads(tmp_path):
    dts.save_model(llama(), tmp_path / "blobs", max_shard_size="9KB")
    (tmp_path / "snapshot").mkdir()
    for path in (tmp_path / "blobs").iterdir():
        path.chmod(0o444)
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    (tmp_path / "snapshot").chmod(0o555)
    before = (tmp_path / "snapshot").stat().st_mtime_ns
    assert_same(loaded(tmp_path / "snapshot"), weights(llama()))
    assert (tmp_path / "snapshot").stat().st_mtime_ns == before

    (tmp_path / "snapshot").chmod(0o755)
    dts.save_model(llama(1), tmp_path / "snapshot", max_shard_size="9KB")
    assert_same(loaded(tmp_path / "blobs"), weights(llama()))


def test_a_planted_manifest_cannot_delete_outside_the_folder(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/precious").write_text("keep")
    dts.save_model(llama(), tmp_path / "ckpt")
    (tmp_path / "ckpt/link").symlink_to(tmp_path / "outside")
    for name in ("../outside/precious", "link/precious"):
        manifest = json.loads((tmp_path / "ckpt/tiedsave.json").read_text()) | {"replaces": [name]}
        (tmp_path / "ckpt/.tiedsave/ckpt").mkdir(parents=True)
        (tmp_path / "ckpt/.tiedsave/tiedsave.json").write_text(json.dumps(manifest))
        dts.save_model(llama(), tmp_path / "ckpt")
        assert (tmp_path / "outside/precious").exists()


def test_a_path_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("keep")
    with pytest.raises(dts.UsageError, match="is a file"):
        dts.save_model(llama(), tmp_path / "file")


def test_the_next_save_clears_what_a_slower_rank_added_to_a_failed_one(tmp_path):
    with pytest.raises(RuntimeError, match="failed"), staging.staging(tmp_path / "first", 1) as failed:
        raise RuntimeError("failed")
    failed.folder.mkdir(parents=True)
    (failed.folder / "late.safetensors").write_bytes(b"late")
    with staging.staging(tmp_path / "second", 1) as second, staging.staging(tmp_path / "third", 1) as third:
        assert sorted(tmp_path.iterdir()) == sorted([second.base, third.base])
        third.close()
        second.close()
