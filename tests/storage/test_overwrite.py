"""Other code saves over one of our folders: before a load, or in the middle of one."""

import json
import os
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage import folder
from dist_tiedsave.storage.commit.overwrite import stock_overwrites
from dist_tiedsave.storage.stores import registry
from tests.support import faults
from tests.support.cli import cli, findings
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job, linear_decay


def loaded(path):
    model = llama(9)
    dts.load_model(model, path)
    return weights(model)


@pytest.mark.parametrize("size", ["1GB", "9KB"])
def test_a_pickle_over_our_export_is_what_loads(tmp_path, size):
    dts.save_model(llama(1), tmp_path, max_shard_size=size)
    with stock_overwrites(tmp_path):
        torch.save(llama(2).state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))
    assert not cli("verify", tmp_path)["checksums"]


@pytest.mark.parametrize(("ours", "theirs"), [("1GB", "9KB"), ("9KB", "1GB"), ("1GB", "1GB")])
def test_stock_safetensors_over_our_export_are_what_loads(tmp_path, ours, theirs):
    dts.save_model(llama(1), tmp_path, max_shard_size=ours)
    with stock_overwrites(tmp_path):
        llama(2).save_pretrained(tmp_path, max_shard_size=theirs)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))
    assert_same(loaded(tmp_path), weights(llama(2)))


def test_stock_code_that_fails_or_writes_no_weights_costs_nothing(tmp_path):
    dts.save_model(llama(1), tmp_path)
    before = digests(tmp_path, "*")
    with stock_overwrites(tmp_path):
        llama(1).config.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="No space left"), stock_overwrites(tmp_path):
        (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
        faults.strike("full disk")
    assert all(digests(tmp_path, "*")[name] == before[name] for name in ("model.safetensors", "tiedsave.json"))


@pytest.mark.parametrize(("engine", "ranks", "safe"), [("single", 1, False), ("single", 1, True), ("zero2", 2, True)])
def test_the_advice_works_after_a_script_without_register_saved_over_our_checkpoint(tmp_path, engine, ranks, safe):
    """With no scheduler and no dropout, stock writes the very same RNG files, so no checksum need be wrong."""

    def work(rank):
        live = job(engine, register={"max_shard_size": "9KB"})
        live.train([0])
        live.accelerator.save_state(tmp_path)
        live.handle.remove()
        live.train([1])
        live.accelerator.save_state(tmp_path, safe_serialization=safe)
        unbroken = live.train([2, 3])
        dts.register(live.accelerator)
        with pytest.raises(dts.DamagedError, match="has saved over this checkpoint") as refusal:
            live.accelerator.load_state(tmp_path)
        if rank == 0:
            assert "saved over" in findings(tmp_path)["stale files"]["remedy"]
            for pattern in str(refusal.value).rpartition(": ")[2].split():
                for path in list(tmp_path.glob(pattern)):
                    path.unlink()
        live.accelerator.wait_for_everyone()
        live.accelerator.load_state(tmp_path)
        assert live.train([2, 3]) == unbroken

    run(work, ranks)


def after_reading(monkeypatch, name, action):
    """Does `action` once, when a load has just read a tensor of the file `name`."""
    read, done = folder.Reader.__call__, []

    def reading(self, file, offset, into):
        read(self, file, offset, into)
        if file.startswith(name) and not done:
            done.append(True)
            action()

    monkeypatch.setattr(folder.Reader, "__call__", reading)


def stock_save(model, path, **options):
    model.save_pretrained(path, **options)


@pytest.mark.parametrize("second", [dts.save_model, stock_save])
def test_a_stock_folder_that_is_overwritten_during_a_load_is_an_error(tmp_path, monkeypatch, second):
    stock_save(llama(1), tmp_path / "a", max_shard_size="9KB")
    second(llama(2), tmp_path / "b", max_shard_size="9KB")
    after_reading(monkeypatch, "model-00001", lambda: replace_files(tmp_path / "b", tmp_path / "a"))
    with pytest.raises(dts.DamagedError, match=r"overwritten while it was being loaded.*load it again"):
        loaded(tmp_path / "a")
    assert_same(loaded(tmp_path / "a"), weights(llama(2)))


def replace_files(source, target):
    """What another job's save comes to. A real one cannot start in this process while it loads."""
    for path in source.iterdir():
        path.replace(target / path.name)


def test_shards_replaced_after_they_were_verified_are_an_error_and_new_times_are_not(tmp_path, monkeypatch):
    from dist_tiedsave.pipeline.load.load_plan import LoadPlan

    for name, seed in (("a", 1), ("b", 2)):
        dts.save_model(llama(seed), tmp_path / name, max_shard_size="9KB")
    shard, fill = next((tmp_path / "a").glob("model-00002*")), LoadPlan.run

    monkeypatch.setattr(LoadPlan, "run", lambda *args: os.utime(shard, (1, 1)) or fill(*args))
    assert_same(loaded(tmp_path / "a"), weights(llama(1)))
    monkeypatch.setattr(LoadPlan, "run", lambda *args: shutil.copy(tmp_path / "b" / shard.name, shard) and fill(*args))
    with pytest.raises(dts.DamagedError, match=f"overwritten while it was being loaded .{shard.name}"):
        loaded(tmp_path / "a")


def test_a_reader_of_an_unsettled_commit_never_takes_the_next_saves_staged_files(tmp_path, monkeypatch):
    from dist_tiedsave.pipeline.load.load_plan import LoadPlan
    from dist_tiedsave.storage.commit.recovery import finish_commit

    dts.save_model(llama(2), tmp_path / "next")
    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch, pytest.raises(dts.TiedSaveError, match="injected"):
        patch.setattr(registry.FILE_SYSTEM, "move", lambda *args: faults.strike("exception"))
        dts.save_model(llama(1), tmp_path / "out")
    fill = LoadPlan.run

    def while_the_next_save_begins(*args):
        finish_commit(tmp_path / "out")
        shutil.copytree(tmp_path / "next", tmp_path / "out/.tiedsave/out")
        return fill(*args)

    monkeypatch.setattr(LoadPlan, "run", while_the_next_save_begins)
    assert_same(loaded(tmp_path / "out"), weights(llama(1)))


@pytest.mark.parametrize("save", [dts.save_model, stock_save])
@pytest.mark.parametrize("command", ["consolidate", "verify", "diff"])
def test_a_command_whose_source_is_overwritten_says_so_and_writes_nothing(tmp_path, monkeypatch, command, save):
    from dist_tiedsave.foreign import read

    for name, seed in (("a", 1), ("b", 2)):
        save(llama(seed), tmp_path / name, max_shard_size="9KB")
    mapped = read.mapped
    monkeypatch.setattr(read, "mapped", lambda path: (mapped(path), replace_files(tmp_path / "b", tmp_path / "a"))[0])
    rest = {"consolidate": [tmp_path / "out"], "verify": [], "diff": [tmp_path / "a"]}[command]
    assert "overwritten while it was being read" in cli(command, tmp_path / "a", *rest, status=2)["error"]
    assert not (tmp_path / "out").exists()


RESAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
    "one line, with a byte-order mark": lambda text: json.dumps(json.loads(text)).encode("utf-8-sig"),
}


def test_json_that_was_only_saved_again_resumes_and_other_values_do_not(tmp_path):
    def work(rank):
        live = job("single", register={"max_shard_size": "12KB"}, scheduler=linear_decay(40))
        live.train([0])
        live.accelerator.save_state(tmp_path)
        unbroken = live.train([1, 2])
        texts = {path: path.read_text() for path in tmp_path.rglob("*.json")}
        for respell in RESAVED.values():
            for path, text in texts.items():
                path.write_bytes(respell(text))
            live.accelerator.load_state(tmp_path)
            assert live.train([1, 2]) == unbroken and not cli("verify", tmp_path)["findings"]
        groups = tmp_path / "optimizer/groups.json"
        groups.write_text(texts[groups].replace("0.999", "0.998"))
        with pytest.raises(dts.DamagedError, match=r"groups\.json was altered.*Restore it") as refusal:
            live.accelerator.load_state(tmp_path)
        assert "tiedsave.json" not in str(refusal.value)

    run(work, 1)


def test_the_first_releases_json_may_be_saved_again(tmp_path):
    from tests.storage.test_damage import FORMAT_1

    shutil.copytree(FORMAT_1 / "checkpoint", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(RESAVED["CRLF"](path.read_text()))
    index = tmp_path / "optimizer/state.safetensors.index.json"
    index.write_text(json.dumps(dict(reversed(json.loads(index.read_text()).items()))))
    verdict = cli("verify", tmp_path)
    assert verdict["checksums"] and not verdict["findings"]
