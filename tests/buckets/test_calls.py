"""The calls and the commands, with a URL for their path."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support.buckets import Bucket, needs_minio
from tests.support.cli import cli, text
from tests.support.models import assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.proxy import Proxy
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job


@pytest.fixture(autouse=True)
def no_folder_named_after_the_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "s3:").exists()


def loaded(path):
    model = llama(9)
    dts.load_model(model, path)
    return weights(model)


def large(seed):
    """Its file takes several parts."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2500), torch.nn.Linear(2500, 1001))


@pytest.mark.parametrize("size", ["9KB", "1GB"])
def test_a_downloaded_prefix_is_the_folder_that_a_local_save_gives(bucket, tmp_path, size):
    report = dts.save_model(llama(1), bucket / "model", max_shard_size=size)
    dts.save_model(llama(1), tmp_path / "local", max_shard_size=size)
    copy = bucket.download("model", tmp_path / "copy")
    assert sorted(bucket.sizes("model/")) == sorted(report.files) == sorted(os.listdir(tmp_path / "local"))
    assert digests(copy) == digests(tmp_path / "local")
    assert_same(weights(stock_model(LlamaForCausalLM, copy)), weights(llama(1)))
    assert cli("verify", copy)["checksums"]
    assert_same(loaded(bucket / "model"), weights(llama(1)))


def test_an_overwrite_leaves_no_stale_shard_and_keeps_other_objects(bucket, tmp_path):
    dts.save_model(llama(1), bucket / "model", max_shard_size="9KB")
    bucket.put("model/notes.txt", b"mine")
    bucket.put("model-2/model.safetensors", b"a neighbour")
    report = dts.save_model(llama(2), bucket / "model")
    assert set(bucket.sizes()) == {"model-2/model.safetensors", *(f"model/{n}" for n in (*report.files, "notes.txt"))}
    assert_same(weights(stock_model(LlamaForCausalLM, bucket.download("model", tmp_path / "copy"))), weights(llama(2)))


@pytest.mark.parametrize("key", ["", "a b/ü+%20#x=1/", "a//b/../c", "lr=1e-4,[a]"])
def test_any_prefix_that_people_name(bucket, key):
    dts.save_model(llama(1), bucket / key)
    dts.save_model(llama(2), Path(bucket / key))
    assert os.path.normpath(os.path.join(key, "model.safetensors")) in bucket.sizes()
    assert_same(loaded(bucket / key), weights(llama(2)))


@pytest.mark.parametrize("engine", [pytest.param("zero3", marks=needs_minio), "fsdp2"])
def test_a_new_prefix_is_uploaded_once_and_downloaded_once(bucket, tmp_path, engine):
    def save(rank):
        through.use()
        live = job(engine, model=large)
        dts.save_model(live.model, bucket / "model", max_shard_size="25MB")

    def load(rank):
        through.use()
        live = job(engine, model=large, seed=1)
        dts.load_model(live.model, bucket / "model")
        assert_same(live.weights(), weights(large(0)))

    with Proxy(bucket.endpoint) as proxy:
        through = Bucket(proxy.endpoint, bucket.name)
        run(save)
        nbytes = sum(bucket.sizes().values())
        assert nbytes <= sum(request.sent for request in proxy.requests) < 1.01 * nbytes
        assert max(request.sent for request in proxy.requests) <= 8 << 20
        proxy.requests.clear()
        run(load, 3)
        assert sum(request.received for request in proxy.requests) < 1.02 * nbytes
        assert len(proxy.requests) < 50
    assert_same(stock_read(bucket.download("model", tmp_path / "copy")), weights(large(0)))


def test_a_file_too_large_for_the_server_to_copy_is_overwritten(bucket, monkeypatch):
    monkeypatch.setattr("dist_tiedsave.storage.stores.buckets.bucket_store.LARGEST_COPY", 1 << 20)
    for seed in range(2):
        dts.save_model(large(seed), bucket / "model")
    assert_same(safetensors.torch.load(bucket.read("model/model.safetensors")), weights(large(1)))


def test_the_file_pair(bucket):
    shared = torch.arange(6.0)
    dts.save_file({"a": shared, "b": shared}, bucket / "x/one.safetensors")
    assert list(bucket.sizes()) == ["x/one.safetensors"]
    assert len(safetensors.torch.load(bucket.read("x/one.safetensors"))) == 1
    found = dts.load_file(bucket / "x/one.safetensors")
    assert found["a"] is found["b"] and torch.equal(found["a"], shared)
    with pytest.raises(dts.DamagedError, match=f"s3://{bucket.name}/x/absent"):
        dts.load_file(bucket / "x/absent")


def test_save_pretrained_of_a_registered_model(bucket, tmp_path):
    class Own(LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            super().save_pretrained(folder, **options)
            Path(folder, "own.txt").write_text("own")

    model = llama(1)
    with dts.register(model):
        model.save_pretrained(bucket / "plain")
    model.__class__ = Own
    with dts.register(model):
        model.save_pretrained(bucket / "own")
    assert bucket.read("own/own.txt") == b"own"
    for name in ("plain", "own"):
        assert_same(weights(stock_model(LlamaForCausalLM, bucket.download(name, tmp_path / name))), weights(llama(1)))
        assert cli("verify", bucket / name)["checksums"]


def test_a_changed_byte_is_found_and_the_model_is_untouched(bucket):
    dts.save_model(llama(1), bucket / "model")
    data = bytearray(bucket.read("model/model.safetensors"))
    data[-5] ^= 1
    bucket.put("model/model.safetensors", bytes(data))
    model = llama(2)
    with pytest.raises(dts.DamagedError, match="checksum"):
        dts.load_model(model, bucket / "model")
    assert_same(weights(model), weights(llama(2)))
    assert "checksum" in text("verify", bucket / "model", status=1)


def test_what_stock_code_wrote_loads(bucket, tmp_path):
    llama(1).save_pretrained(tmp_path / "stock/sharded", max_shard_size="9KB")
    torch.save(llama(2).state_dict(), tmp_path / "stock/pickled.pt")
    bucket.upload(tmp_path / "stock", "stock")
    assert_same(loaded(bucket / "stock/sharded"), weights(llama(1)))
    assert_same(loaded(bucket / "stock/pickled.pt"), weights(llama(2)))
    with pytest.raises(dts.DamagedError, match=f"s3://{bucket.name}/absent"):
        loaded(bucket / "absent")


def test_every_command(bucket, tmp_path):
    def work(rank):
        live = script("zero3")
        live.train([0])
        live.model.save_checkpoint(str(tmp_path / "zero"))
        return live.weights()

    trained = run(work)[0]
    llama().config.save_pretrained(tmp_path / "zero")
    bucket.upload(tmp_path / "zero", "zero")
    assert cli("inspect", bucket / "zero")["format"] == cli("inspect", tmp_path / "zero")["format"]
    cli("consolidate", bucket / "zero", bucket / "out")
    assert_same(loaded(bucket / "out"), trained)
    cli("consolidate", bucket / "zero", bucket / "portable", "--with-optimizer")
    assert cli("verify", bucket / "portable")["checksums"]
    cli("diff", bucket / "out", tmp_path / "zero")
    cli("repair", bucket / "out", bucket / "repaired")
    assert bucket.read("repaired/model.safetensors") == bucket.read("out/model.safetensors")

    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(stock_model(LlamaForCausalLM, bucket.download("out", tmp_path / "out")), config)
    dts.save_model(adapted, bucket / "adapter")
    cli("consolidate", bucket / "adapter", bucket / "merged", "--merge", bucket / "out")
    assert_same(loaded(bucket / "merged"), weights(adapted.merge_and_unload()))


def test_the_doctor(bucket):
    def work(rank):
        bucket.use()
        return text("doctor", bucket / "runs", "--json", "--size", "8MB")

    assert f"s3://{bucket.name}/runs" in json.dumps(json.loads(run(work)[0]))
    assert not bucket.sizes()
