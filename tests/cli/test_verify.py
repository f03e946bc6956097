"""verify and repair, on the faults that stock calls really leave."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.storage.test_damage import DAMAGE, edit
from tests.support import models
from tests.support.cli import cli, findings, text
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job

INDEX = "model.safetensors.index.json"


def write(folder, tensors, model=None, **metadata):
    (model or llama()).save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt", **metadata})


def assert_repairs(source, model):
    before, out = digests(source, "*"), source.with_name("repaired")
    assert cli("repair", source, out)["mended"]
    assert digests(source, "*") == before and not cli("verify", out)["findings"]
    assert_same(weights(stock_model(type(model), out)), weights(model))


@pytest.mark.parametrize(
    "build", [llama, models.bert, models.t5, lambda: models.t5(flan=True), models.mixtral, models.neox, models.gemma3]
)
def test_no_false_alarm(tmp_path, build):
    build().save_pretrained(tmp_path / "stock", max_shard_size="9KB")
    dts.save_model(build(), tmp_path / "ours")
    for name in ("stock", "ours"):
        verdict = cli("verify", tmp_path / name)
        assert (verdict["architecture"], verdict["checksums"]) == (type(build()).__name__, name == "ours")
    assert cli("diff", tmp_path / "stock", tmp_path / "ours")["differences"] == []


def test_the_removed_shared_tensor_loss(tmp_path):
    def work(rank):
        live = job("zero2", register=None)
        live.accelerator.save_state(tmp_path / "src")
        live.accelerator.save(
            live.model.module.state_dict(), tmp_path / "src/model.safetensors", safe_serialization=True
        )

    run(work)
    llama().config.save_pretrained(tmp_path / "src")
    assert len(stock_read(tmp_path / "src")) == 1
    missing = findings(tmp_path / "src")["missing"]
    assert "Removed shared tensor" in missing["cause"] and "model.norm.weight" in missing["subjects"]
    assert "consolidate" in missing["remedy"]
    assert "NOT MENDED" in text("repair", tmp_path / "src", tmp_path / "partial", status=1)
    assert_same(stock_read(tmp_path / "partial"), stock_read(tmp_path / "src"))
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama()))
    shutil.rmtree(tmp_path / "src/pytorch_model")
    (tmp_path / "src/latest").unlink()
    assert "GONE FOR GOOD:" in text("repair", tmp_path / "src", tmp_path / "partial", status=1)


def test_a_file_of_zero3_placeholders(tmp_path):
    def work(rank):
        live = job("zero3", model=lambda seed: llama(tied=False), register=None)
        live.model.module.save_pretrained(tmp_path / "src", is_main_process=rank == 0)

    run(work)
    found = findings(tmp_path / "src")
    assert list(found) == ["placeholder"] and "ZeRO-3" in found["placeholder"]["cause"]
    assert set(found["placeholder"]["subjects"]) == set(weights(llama()))
    for command in ("consolidate", "repair"):
        assert "ZeRO-3 placeholders" in cli(command, tmp_path / "src", tmp_path / "out", status=2)["error"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("ours", [True, False])
def test_damaged_files_are_named(tmp_path, kind, ours):
    dts.save_model(llama(), tmp_path, max_shard_size="12KB")
    if not ours:
        (tmp_path / "tiedsave.json").unlink()
    DAMAGE[kind](tmp_path / "model-00002-of-00003.safetensors")
    if kind == "altered" and not ours:
        assert not cli("verify", tmp_path)["checksums"]
        return
    (finding,) = findings(tmp_path).values()
    assert finding["subjects"] == ["model-00002-of-00003.safetensors"]
    assert ("checksum" if kind == "altered" else kind) in finding["problem"]


def test_an_old_single_file_that_hides_new_shards(tmp_path):
    llama(1).save_pretrained(tmp_path / "src")
    os.utime(tmp_path / "src/model.safetensors", (1, 1))
    llama(2).save_pretrained(tmp_path / "src", max_shard_size="9KB")
    assert "hides the newer shards" in findings(tmp_path / "src")["stale files"]["problem"]
    assert_repairs(tmp_path / "src", llama(2))


@pytest.mark.parametrize("fault", ["wrong file", "lost", "of an old save", "names old shards"])
def test_a_stale_index(tmp_path, fault):
    source = tmp_path / "src"
    llama(1).save_pretrained(source, max_shard_size="5KB")
    old = (source / INDEX).read_text()
    llama().save_pretrained(source, max_shard_size="1GB" if fault == "of an old save" else "9KB")
    if fault == "wrong file":
        edit(source / INDEX, lambda i: i["weight_map"].update({"model.norm.weight": min(i["weight_map"].values())}))
    elif fault == "lost":
        (source / INDEX).unlink()
    else:
        (source / INDEX).write_text(old)
    assert list(findings(source)) == ["stale index"]
    assert_repairs(source, llama())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._fsdp_wrapped_module."])
def test_wrapper_prefixes(tmp_path, prefix):
    write(tmp_path / "src", {prefix + name: value for name, value in weights(llama()).items()})
    assert list(findings(tmp_path / "src")) == ["prefix"]
    assert_repairs(tmp_path / "src", llama())


def test_a_config_that_says_tied_over_weights_that_differ(tmp_path):
    model = llama()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() + 1)
    write(tmp_path / "src", weights(model))
    assert findings(tmp_path / "src")["tie flag"]["subjects"] == ["lm_head.weight", "model.embed_tokens.weight"]
    assert_repairs(tmp_path / "src", model)


def test_a_dropped_alias_comes_back_only_where_it_is_proved(tmp_path):
    untied, tensors = llama(tied=False), weights(llama())
    untied.load_state_dict(tensors)
    del tensors["model.embed_tokens.weight"]
    write(tmp_path / "src", tensors, untied, **{"model.embed_tokens.weight": "lm_head.weight"})
    assert findings(tmp_path / "src")["dropped alias"]["subjects"] == ["model.embed_tokens.weight"]
    assert_repairs(tmp_path / "src", untied)

    write(tmp_path / "src", tensors)  # the config ties them, and the wrong name was kept
    assert findings(tmp_path / "src")["dropped alias"]["subjects"] == ["model.embed_tokens.weight"]
    assert_repairs(tmp_path / "src", llama())

    write(tmp_path / "src", tensors, untied)
    assert cli("repair", tmp_path / "src", tmp_path / "out", status=1)["lost"][0]["subjects"] == [
        "model.embed_tokens.weight"
    ]
    assert_same(stock_read(tmp_path / "out"), tensors)


def test_flan_t5s_head_is_never_made_up_from_the_embedding(tmp_path):
    model = models.t5(flan=True)
    write(tmp_path, {name: value for name, value in weights(model).items() if name != "lm_head.weight"}, model)
    edit(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=False))
    assert findings(tmp_path)["missing"]["subjects"] == ["lm_head.weight"]


def test_bad_values_and_shapes(tmp_path):
    tensors = weights(llama(vocab_size=40))
    tensors["model.norm.weight"][3] = float("nan")
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = float("inf")
    write(tmp_path, tensors)
    found = findings(tmp_path)
    assert sorted(found["not finite"]["subjects"]) == ["model.layers.0.mlp.up_proj.weight", "model.norm.weight"]
    assert "(40, 20), not (37, 20)" in found["misshapen"]["problem"]


def test_repair_never_writes_into_its_source(tmp_path):
    llama().save_pretrained(tmp_path)
    for out in (tmp_path, tmp_path / "inside"):
        assert "never changed" in cli("repair", tmp_path, out, status=2)["error"]


def test_diff_gives_the_largest_first(tmp_path):
    llama().save_pretrained(tmp_path / "a")
    tensors = weights(llama())
    tensors["model.norm.weight"][:2] += 0.5
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] -= 2
    tensors["extra"] = tensors.pop("model.layers.0.input_layernorm.weight")
    torch.save(tensors, tmp_path / "b.bin")
    found = cli("diff", tmp_path / "a", tmp_path / "b.bin", status=1)
    assert [(d["name"], d["largest"], d["elements"]) for d in found["differences"]] == [
        ("model.layers.1.mlp.up_proj.weight", 2, 1),
        ("model.norm.weight", 0.5, 2),
    ]
    assert (found["only_in_a"], found["only_in_b"]) == (["model.layers.0.input_layernorm.weight"], ["extra"])
    assert "2 of the 20 tensors in both differ" in text("diff", tmp_path / "a", tmp_path / "b.bin", status=1)


def test_symlinks_a_read_only_source_and_json_from_windows(tmp_path):
    llama().save_pretrained(tmp_path / "blobs", max_shard_size="9KB")
    (tmp_path / "src").mkdir()
    for path in (tmp_path / "blobs").iterdir():
        if path.suffix == ".json":
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        path.chmod(0o444)
        (tmp_path / "src" / path.name).symlink_to(path)
    (tmp_path / "src").chmod(0o555)
    assert text("verify", f"{tmp_path}/src/").endswith("Healthy.\n")
    cli("consolidate", f"{tmp_path}/src/", f"{tmp_path}/out/")
    (tmp_path / "src").chmod(0o755)
    shutil.rmtree(tmp_path / "blobs")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama()))
    assert json.loads((tmp_path / "out/generation_config.json").read_text())
    assert "link to nothing" in text("inspect", tmp_path / "src", status=2)


def test_one_file_is_held_against_the_manifest_beside_it(tmp_path):
    dts.save_model(llama(), tmp_path, max_shard_size="9KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    data = bytearray(first.read_bytes())
    data[-4] ^= 1
    first.write_bytes(data)
    assert cli("verify", second)["checksums"]
    for path in (first, tmp_path / INDEX):
        assert [finding["kind"] for finding in cli("verify", path, status=1)["findings"]] == ["checksum"]
