"""A damaged checkpoint is refused by file name, and the live state is not touched."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage.checksums import advanced, crc32
from tests.support.models import as_bytes, assert_same, llama, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job, linear_decay

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-3] + bytes(b ^ 1 for b in path.read_bytes()[-3:])),
    "missing": Path.unlink,
    "Git LFS pointer": lambda path: path.write_bytes(LFS),
}
FILES = ["model-00002-of-00003.safetensors", "optimizer/groups.json", "scheduler.bin", "random_states_1.pkl"]
FILES += ["model.safetensors.index.json", "optimizer/state.rank1-1.safetensors", "optimizer/state.stripes.json"]


def test_each_file_with_each_kind_of_damage(tmp_path):
    def work(rank):
        live = job("zero3", register={"max_shard_size": "12KB"}, scheduler=linear_decay(40))
        live.train([0])
        live.accelerator.save_state(tmp_path / "intact")
        live.train([1])
        live.accelerator.save_state(tmp_path / "later")
        unbroken = live.train([2, 3])
        live.accelerator.load_state(tmp_path / "later")
        for name in FILES:
            for kind, damage in DAMAGE.items():
                if rank == 0:
                    shutil.rmtree(tmp_path / "damaged", ignore_errors=True)
                    damage(shutil.copytree(tmp_path / "intact", tmp_path / "damaged") / name)
                with pytest.raises(dts.DamagedError, match=f"{name} .*{kind}"):
                    live.accelerator.load_state(tmp_path / "damaged")
                live.accelerator.wait_for_everyone()
        assert live.train([2, 3]) == unbroken

    run(work)


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def oversize(path):
    with open(path, "ab") as file:
        file.truncate(100_000_001)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tiedsave.json", lambda path: path.write_text("{"), "not valid JSON"),
        ("tiedsave.json", lambda path: path.write_text("[" * 100_000), "not valid JSON"),
        ("tiedsave.json", lambda path: edit(path, lambda m: m.update(files=[])), "malformed"),
        ("tiedsave.json", lambda path: edit(path, lambda m: m.update(format_version=3)), "version 3.*Upgrade"),
        ("tiedsave.json", lambda path: edit(path, lambda m: m["files"].update({"../x": None})), "not a file inside"),
        ("tiedsave.json", oversize, "over the limit"),
        ("model.safetensors.index.json", oversize, "over the limit"),
        ("model.safetensors.index.json", lambda path: path.write_text("{}"), "no weight_map"),
        (
            "model.safetensors.index.json",
            lambda p: edit(p, lambda i: i["weight_map"].update(x="/etc/x")),
            "not a file in",
        ),
    ],
)
def test_a_bad_manifest_or_index(tmp_path, name, damage, message):
    dts.save_model(llama(1), tmp_path, max_shard_size="9KB")
    if name != "tiedsave.json":
        (tmp_path / "tiedsave.json").unlink()
    damage(tmp_path / name)
    model = llama()
    with pytest.raises(dts.TiedSaveError, match=f"{name}.*{message}"):
        dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(llama()))


def test_a_config_may_be_edited(tmp_path):
    dts.save_model(llama(1), tmp_path)
    edit(tmp_path / "config.json", lambda config: config.update(use_cache=True))
    model = llama()
    dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(llama(1)))


def test_the_checksums_are_zlibs_whoever_wrote_the_bytes(tmp_path):
    run(lambda rank: dts.save_model(job("zero3").model, tmp_path), 3)
    recorded = json.loads((tmp_path / "tiedsave.json").read_text())["sets"]["model"]["crc32"]
    assert recorded == {name: zlib.crc32(as_bytes(value).numpy()) for name, value in stock_read(tmp_path).items()}


def test_checksums_combine_past_four_gigabytes():
    zeros, count = bytes(1 << 20), 4100
    whole, tail = crc32(b"head"), 0
    for _ in range(count):
        whole, tail = crc32(zeros, whole), crc32(zeros, tail)
    assert advanced(crc32(b"head"), count * len(zeros)) ^ tail == whole


FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero3", 2)])
def test_format_version_1_keeps_loading(engine, ranks):
    """Never write this folder again: it stands for every checkpoint that the first release wrote."""
    expected = json.loads((FORMAT_1 / "expected.json").read_text())

    def work(rank):
        def build(seed):
            return llama(seed, **expected["config"])

        live = job(engine, "bf16" if ranks == 2 else "no", model=build, seed=1, scheduler=linear_decay(40))
        live.accelerator.load_state(FORMAT_1 / "checkpoint")
        return live.train(range(3, 7))

    assert run(work, ranks)[0] == pytest.approx(expected["losses"], abs=1e-3)
    model = stock_model(LlamaForCausalLM, FORMAT_1 / "checkpoint")
    assert model.dtype == torch.bfloat16 and model.model.norm.weight.tolist() == expected["norm"]
