"""load_model from a hub id, against a hub on loopback."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.hub import BAD_TOKEN, COMMIT, GATED, client_of, serving
from tests.support.ranks import run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with serving() as hub, client_of(hub.url, tmp_path / "cache"):
        yield hub


def assert_loads(source, seed=0):
    model = models.llama(9)
    dts.load_model(model, source)
    models.assert_same(models.weights(model), models.weights(models.llama(seed)))


def test_only_the_weights_are_downloaded_and_only_once(hub, tmp_path):
    folder = hub.repos["acme/tiny"] = hub.repos["tiny"] = tmp_path / "repo"
    models.llama().save_pretrained(folder, max_shard_size="12KB")
    needed = sorted(path.name for path in folder.glob("model*"))
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_bytes(b"not needed")

    assert_loads("acme/tiny")
    assert_loads("acme/tiny")

    assert hub.downloads() == needed and len(needed) > 2
    assert {revision for _, _, revision, name in hub.requests if "-of-" in name} == {COMMIT}
    assert_loads("tiny")


def test_the_cache_serves_when_offline(hub):
    hub.repos["acme/tiny"] = models.llama().name_or_path
    assert_loads("acme/tiny")
    hub.requests.clear()
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
        assert_loads("acme/tiny")
        with pytest.raises(dts.DamagedError, match=r"cwd/acme/other does not exist.*out of reach.*HF_HUB_OFFLINE"):
            assert_loads("acme/other")
    assert not hub.requests


def test_pickles_are_downloaded_where_there_is_nothing_else(hub, tmp_path):
    weights = models.weights(models.llama())
    for name, files in (("single", ["pytorch_model.bin"]), ("split", ["part-1.bin", "part-2.bin"])):
        folder = hub.repos[f"acme/{name}"] = tmp_path / name
        folder.mkdir()
        weight_map = {key: files[index % len(files)] for index, key in enumerate(weights)}
        for file in files:
            torch.save({key: weights[key] for key in weights if weight_map[key] == file}, folder / file)
        if len(files) > 1:
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))

        assert_loads(f"acme/{name}")


def test_a_peft_model_gets_its_adapters(hub, tmp_path):
    def with_adapters():
        config = {"target_modules": ["q_proj"], "init_lora_weights": False}
        model = get_peft_model(models.llama(), LoraConfig(**config))
        model.add_adapter("second", LoraConfig(**config))
        return model

    saved, model = with_adapters(), with_adapters()
    saved.save_pretrained(tmp_path / "repo")
    hub.repos["acme/adapters"] = tmp_path / "repo"

    dts.load_model(model, "acme/adapters")

    models.assert_same(models.weights(model), models.weights(saved))
    assert hub.downloads() == ["adapter_model.safetensors", "second/adapter_model.safetensors"]


def test_a_local_folder_wins(hub):
    hub.repos["acme/tiny"] = models.llama().name_or_path
    shutil.copytree(models.llama(1).name_or_path, "acme/tiny")
    assert_loads("acme/tiny", seed=1)
    assert not hub.requests


@pytest.mark.parametrize(
    "path",
    [
        *("./tiny", "../tiny", "tiny/", "a/b/c", "runs/bset", "out/checkpoint-500", "model.safetensors"),
        *("acme/last.pt", "my model", Path("acme/tiny")),
    ],
)
def test_the_hub_is_not_asked_about_a_path(hub, path):
    Path("runs").mkdir()
    with pytest.raises(dts.DamagedError, match=r"does not exist\. Check the path\.$"):
        assert_loads(path)
    assert not hub.requests


def test_what_the_hub_lacks_is_named(hub, tmp_path):
    hub.repos["acme/empty"] = tmp_path / "cwd"
    hub.repos["acme/torn"] = tmp_path / "torn"
    models.llama().save_pretrained(tmp_path / "torn", max_shard_size="12KB")
    next((tmp_path / "torn").glob("model-00002-*")).unlink()
    for source, message in (
        ("acme/typo", r"cwd/acme/typo does not exist, and the hub has no model acme/typo.*HF_TOKEN"),
        ("acme/empty", r"acme/empty has no model\.safetensors, .*pytorch_model\.bin"),
        ("acme/torn", r"acme/torn has no model-00002-of"),
        (GATED, r"is a gated model.*HF_TOKEN"),
        (BAD_TOKEN, r"(?s)cwd/acme/bad-token does not exist.*Invalid credentials.*HF_TOKEN"),
    ):
        with pytest.raises(dts.TiedSaveError, match=message):
            assert_loads(source)


def test_rank_0_downloads_for_all_and_may_take_longer_than_the_timeout(hub, tmp_path):
    hub.repos["acme/tiny"], hub.seconds_a_file = models.llama().name_or_path, 4
    url = hub.url

    def work(rank):
        engines.start_process_group("ddp")
        os.chdir(tmp_path / "cwd")
        model = models.llama(9)
        with client_of(url, tmp_path / f"cache-{rank}"):
            with pytest.raises(dts.DamagedError, match="the hub has no model acme/typo"):
                dts.load_model(model, "acme/typo")
            dts.load_model(model, "acme/tiny", timeout=2)
        models.assert_same(models.weights(model), models.weights(models.llama()))

    run(work)
    assert hub.downloads() == ["model.safetensors"] and not (tmp_path / "cache-1").exists()


def test_an_adapted_base_is_loaded_at_the_revision_that_its_adapter_pins(hub):
    hub.repos["acme/tiny"] = models.llama().name_or_path
    model = get_peft_model(models.llama(1), LoraConfig(), revision="v1")
    model.peft_config["default"].base_model_name_or_path = "acme/tiny"
    dts.load_model(model.get_base_model(), "acme/tiny")
    assert {revision for _, _, revision, name in hub.requests if name == "model.safetensors"} <= {"v1", COMMIT}
