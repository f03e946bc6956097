"""The command line on what a checkpoint holds beside our own tensors."""

import json
import shutil
import zlib

import pytest
import torch
from transformers import LlamaForCausalLM

from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.storage.series import Series
from tests.hooks.test_trainer import train
from tests.storage.test_damage import FORMAT_1, edit
from tests.support.cli import cli, findings
from tests.support.models import assert_same, llama, stock_model, weights


@pytest.fixture(scope="module", params=["ours", "stock"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    train("single", 1, folder, register={} if request.param == "ours" else None)
    return folder


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text(""), "not valid JSON"),
        (lambda path: shutil.copy(path.parents[1] / "checkpoint-3" / path.name, path), "of step 3"),
    ],
)
def test_a_trainer_state_that_is_missing_empty_or_another_steps(trained, tmp_path, damage, message):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    newest, series = tmp_path / "checkpoint-6", Series(tmp_path, TRAINER)
    edit(newest / "trainer_state.json", lambda state: state.update(max_steps=9, log_history=[]))
    assert not cli("verify", newest)["findings"] and series.fault(newest) is None

    damage(newest / "trainer_state.json")
    finding = findings(newest)["training state"]
    assert finding["subjects"] == ["trainer_state.json"] and message in finding["problem"]
    assert message in series.fault(newest)


@pytest.mark.parametrize("change", [{"ranks": "two"}, {"ranks": 0}, {"optimizers": 3}, {"schedulers": [None]}])
def test_wrong_values_in_the_manifests_state(tmp_path, change):
    shutil.copytree(FORMAT_1 / "checkpoint", tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "tiedsave.json", lambda manifest: manifest["state"].update(change))
    finding = findings(tmp_path)["training state"]
    assert finding["subjects"] == ["tiedsave.json"] and "malformed state" in finding["problem"]


def write_manifest_with_no_sets(folder):
    """As docs/format.md describes a checkpoint whose weights are those of the stock save."""
    files = {
        path.name: None if path.suffix == ".json" else {"size": len(data), "crc32": zlib.crc32(data)}
        for path in folder.iterdir()
        for data in [path.read_bytes()]
    }
    state = {"engine": "plain", "ranks": 1, "native": "a reason", "models": [None], "optimizers": 0, "schedulers": []}
    manifest = {"format_version": 1, "id": "x", "written_by": {}, "sets": {}, "files": files, "replaces": []}
    (folder / "tiedsave.json").write_text(json.dumps(manifest | {"state": state | {"stock_weights": "a reason"}}))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_that_stock_code_wrote_into_our_checkpoint_are_read_and_checked(tmp_path, name):
    source = tmp_path / "src"
    llama().save_pretrained(source)
    if name.endswith(".bin"):
        (source / "model.safetensors").unlink()
        torch.save(llama().state_dict(), source / name)
    write_manifest_with_no_sets(source)
    assert cli("verify", source)["checksums"] and cli("inspect", source)["resumes"]["ranks"] == 1
    cli("consolidate", source, tmp_path / "out")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama()))

    data = bytearray((source / name).read_bytes())
    data[data.index(llama().model.norm.weight.detach().numpy().tobytes())] ^= 1
    (source / name).write_bytes(data)
    assert findings(source)["checksum"]["subjects"] == [name]
    assert "checksum" in cli("consolidate", source, tmp_path / "no", status=2)["error"]
