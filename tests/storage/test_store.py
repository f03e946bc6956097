"""Saves, loads and commands reach files only through the store, so another store can take its place."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.core.errors import StorageError
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.stores import file_system, registry
from tests.support.cli import cli
from tests.support.models import assert_same, digests, llama, stock_model, weights


class Elsewhere:
    """A store whose paths, those under `seen`, are on no file system. It keeps their files under `kept`."""

    def __init__(self, seen, kept):
        self._seen, self._kept, self._local = seen, kept, file_system.FileSystemStore()
        self.traits = self._local.traits

    def __getattr__(self, name):
        method = getattr(self._local, name)
        return lambda *args, **options: method(*map(self.real_path, args), **options)

    def real_path(self, path):
        if isinstance(path, Path) and path.is_relative_to(self._seen):
            return self._kept / path.relative_to(self._seen)
        return path

    def walk(self, folder):
        real = self.real_path(folder)
        return ((folder / parent.relative_to(real), names) for parent, names in self._local.walk(real))


class Failing:
    """A store in which one call fails: the call with this number, among those to the method with this name."""

    CHANGES = ("create", "write", "make_folder", "delete", "delete_tree", "lock", "sync", "write_marker", "move")

    def __init__(self, name, number):
        self._name, self._number, self._calls, self._local = (
            name,
            number,
            itertools.count(),
            file_system.FileSystemStore(),
        )
        self.traits = self._local.traits
        self.failed = False
        self.committed = False

    def __getattr__(self, name):
        def call(*args, **options):
            if name == self._name and next(self._calls) == self._number:
                self.failed = True
                raise OSError(errno.EIO, "the store failed")
            result = getattr(self._local, name)(*args, **options)
            if name == "write_marker":
                self.committed = True
            return result

        return call


def loaded(folder):
    model = llama(9)
    dts.load_model(model, folder)
    return weights(model)


def test_a_store_with_no_file_system_under_its_paths_serves_every_call(tmp_path, monkeypatch):
    seen, kept = tmp_path / "seen", tmp_path / "kept"
    kept.mkdir()
    torch.save(llama(3).state_dict(), kept / "pickled.pt")
    monkeypatch.setattr(registry, "FILE_SYSTEM", Elsewhere(seen, kept))

    dts.save_model(llama(1), seen / "a")
    dts.save_model(llama(2), seen / "a", max_shard_size="9KB")
    assert_same(loaded(seen / "a"), weights(llama(2)))
    assert_same(weights(stock_model(LlamaForCausalLM, kept / "a")), weights(llama(2)))
    assert not (kept / "a/model.safetensors").exists()

    assert cli("verify", seen / "a")["checksums"]
    assert cli("inspect", seen / "a")["architecture"] == "LlamaForCausalLM"
    cli("consolidate", seen / "pickled.pt", seen / "b", "--config", seen / "a")
    cli("diff", seen / "a", seen / "b", status=1)
    assert_same(weights(stock_model(LlamaForCausalLM, kept / "b")), weights(llama(3)))

    dts.save_file({"ones": torch.ones(2)}, seen / "one.safetensors")
    assert dts.load_file(seen / "one.safetensors")["ones"].tolist() == [1, 1]
    assert not seen.exists()


@pytest.mark.parametrize("method", Failing.CHANGES)
def test_a_store_that_fails_at_any_call_keeps_the_old_checkpoint_until_the_commit(tmp_path, monkeypatch, method):
    old, new = llama(1), llama(2)
    dts.save_model(old, tmp_path / "old", max_shard_size="9KB")
    for number in itertools.count():
        folder, failing = shutil.copytree(tmp_path / "old", tmp_path / str(number)), Failing(method, number)
        with monkeypatch.context() as patch:
            patch.setattr(registry, "FILE_SYSTEM", failing)
            try:
                dts.save_model(new, folder)
            except StorageError as error:
                assert "the store failed" in str(error)
        if not failing.failed:
            break
        if failing.committed:
            assert_same(loaded(folder), weights(new))
        else:
            assert digests(folder, "*") == digests(tmp_path / "old", "*")
    assert failing.committed
    assert number > 0, "a save makes no such call"


def test_a_rank_that_is_late_for_a_failed_save_does_not_make_its_staging_folder_again(tmp_path):
    disk.make_subfolders(tmp_path, "resume/weights/model.safetensors")
    assert os.listdir(tmp_path / "resume/weights") == []
    with pytest.raises(FileNotFoundError, match="deleted"):
        disk.make_subfolders(tmp_path / "deleted", "optimizer/state.safetensors")
    assert os.listdir(tmp_path) == ["resume"]


@pytest.mark.parametrize("name", ["file", "folder", "link", "folder link", "broken", "loop", "absent", "file/below"])
def test_questions_about_a_path_have_the_answers_of_pathlib(tmp_path, name):
    (tmp_path / "file").write_text("text")
    (tmp_path / "folder/inner").mkdir(parents=True)
    for file in ("folder/a.pt", "folder/.b.pt", "folder/inner/c.pt"):
        (tmp_path / file).touch()
    for link, target in {"link": "file", "folder link": "folder", "broken": "absent", "loop": "loop"}.items():
        (tmp_path / link).symlink_to(target)

    path = tmp_path / name
    assert disk.exists(path) == path.exists()
    assert disk.is_file(path) == path.is_file()
    assert disk.is_folder(path) == path.is_dir()
    assert disk.is_link(path) == path.is_symlink()
    assert disk.lexists(path) == (path.exists() or path.is_symlink())
    for pattern in ("*.pt", "[!.]*/*.pt"):
        assert disk.glob(path, pattern) == sorted(path.glob(pattern))
