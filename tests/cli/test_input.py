"""The command line on input that is wrong, damaged or hostile."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_tiedsave as dts
from dist_tiedsave.core.errors import TiedSaveError
from tests.storage.test_damage import FORMAT_1, LFS, edit
from tests.support.cli import cli, text
from tests.support.models import TiedNet, assert_same, llama, weights


def test_help_and_inspect_do_not_import_torch():
    for args in (["--help"], ["inspect", FORMAT_1 / "checkpoint"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "dist_tiedsave", *args], capture_output=True, text=True
        )
        assert done.returncode == 0 and " torch" not in done.stderr
    assert "lm_head.weight = model.embed_tokens.weight" in done.stdout and "on any engine" in done.stdout


def test_inspect_counts_what_the_model_has(tmp_path):
    dts.save_model(llama(), tmp_path, dtype=torch.bfloat16)
    found, count = cli("inspect", tmp_path), llama().num_parameters()
    assert (found["dtypes"], found["bytes"], found["architecture"]) == (
        {"bfloat16": count},
        2 * count,
        "LlamaForCausalLM",
    )
    assert found["files"] == {"model.safetensors": (tmp_path / "model.safetensors").stat().st_size}
    assert cli("inspect", tmp_path / "model.safetensors")["ties"] == found["ties"] != {}


def test_bad_usage_exits_2_with_no_traceback(tmp_path):
    script = Path(sys.executable).with_name("dist-tiedsave")
    for args in (
        [],
        ["frobnicate"],
        ["inspect", tmp_path / "nowhere"],
        ["consolidate", tmp_path, tmp_path, "--dtype", "int8"],
    ):
        done = subprocess.run([script, *args], capture_output=True, text=True)
        assert done.returncode == 2 and done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "global_step1/mp_rank_00_model_states.pt", ".metadata"]
)
def test_an_empty_folder_and_a_git_lfs_pointer(tmp_path, name):
    assert "is an empty folder" in text("inspect", tmp_path, status=2)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(LFS)
    assert "Git LFS pointer" in text("inspect", tmp_path, status=2)
    assert "git lfs pull" in text("consolidate", tmp_path, tmp_path / "out", status=2)


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "legacy.bin", "mp_rank_00_model_states.pt", ".metadata"])
def test_a_pickle_never_runs(tmp_path, name):
    payload = {"weight": torch.ones(1), "evil": Touch(tmp_path / "ran")}
    if name == ".metadata":
        (tmp_path / name).write_bytes(pickle.dumps(payload["evil"]))
    else:
        torch.save(payload, tmp_path / name, _use_new_zipfile_serialization=name != "legacy.bin")
    if name == "pytorch_model.bin":
        assert cli("inspect", tmp_path)["tensors"] == 1
    else:
        message = "not laid out as DeepSpeed checkpoints are" if name.startswith("mp_rank") else name
        assert message in cli("verify", tmp_path / name if name == "legacy.bin" else tmp_path, status=2)["error"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["llama", "own"])
def test_remote_code_never_runs(tmp_path, model_type):
    llama().save_pretrained(tmp_path / "src")
    (tmp_path / "src/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}, "architectures": ["Own"]}
    edit(tmp_path / "src/config.json", lambda config: config.update(changes, model_type=model_type))
    assert "remote code is never run" in text("verify", tmp_path / "src")
    cli("consolidate", tmp_path / "src", tmp_path / "out")
    assert (tmp_path / "out/own.py").exists() and not (tmp_path / "ran").exists()


def test_names_are_escaped(tmp_path):
    bad = torch.tensor([float("nan")])
    dts.save_file({"a\x1b[2J\n\u202e": bad, "b\x07": bad}, tmp_path / "model.safetensors")
    for printed in (text("inspect", tmp_path), text("verify", tmp_path, status=1), text("inspect", tmp_path, "--json")):
        assert not set(printed) & set("\x1b\x07\u202e") and "[2J" in printed


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    dts.save_model(TiedNet(1), folder, max_shard_size=1100)
    return folder


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.text(max_size=4) | st.just("../x"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def mutated(data, value):
    """`value` with one thing somewhere inside it replaced or removed."""
    if not isinstance(value, (dict, list)) or not value or data.draw(st.integers(0, 5)) == 0:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 7)) == 0:
        del value[key]
    else:
        value[key] = mutated(data, value[key])
    return value


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.data())
def test_a_damaged_header_index_or_manifest_only_gives_our_own_errors(intact, data):
    folder = intact.with_name("damaged")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(intact, folder)
    name = data.draw(st.sampled_from(sorted(path.name for path in intact.iterdir())))
    checked = name == "tiedsave.json" or data.draw(st.booleans())
    if not checked:
        (folder / "tiedsave.json").unlink()
    raw = (folder / name).read_bytes()
    start, end = (8, 8 + int.from_bytes(raw[:8], "little")) if name.endswith("safetensors") else (0, len(raw))
    if data.draw(st.booleans()):
        at = data.draw(st.integers(0, end - 1))
        raw = raw[:at] + data.draw(st.binary(max_size=3)) + raw[at + data.draw(st.sampled_from([1, 2, len(raw)])) :]
    else:
        header = json.dumps(mutated(data, json.loads(raw[start:end]))).encode()
        raw = len(header).to_bytes(8, "little")[:start] + header + raw[end:]
    (folder / name).write_bytes(raw)

    model = TiedNet(2)
    try:
        dts.load_model(model, folder)
    except TiedSaveError as error:
        assert type(error) is not TiedSaveError, error  # the base class wraps what nothing here foresaw
        assert_same(weights(model), weights(TiedNet(2)))
    else:
        if checked:
            assert_same(weights(model), weights(TiedNet(1)))
    for command in ("inspect", "verify"):
        assert cli(command, folder, status=(0, 1, 2)).get("kind") != "TiedSaveError"


def test_a_url_of_no_bucket_is_refused_by_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, intact = "hdfs://host/x", FORMAT_1 / "checkpoint"
    for args in (
        ["inspect", url],
        ["verify", url],
        ["diff", intact, url],
        ["consolidate", intact, url],
        ["repair", url, "out"],
        ["consolidate", intact, "out", "--config", url],
    ):
        assert "is a URL" in cli(*args, status=2)["error"]
    assert not list(tmp_path.iterdir())


OTHER_FORMATS = {
    "model.gguf": (lambda path: path.write_bytes(b"GGUF\x03\0\0\0"), "format that is not read"),
    "unet/model.safetensors": (lambda path: dts.save_model(TiedNet(), path.parent), "such as unet"),
    "consolidated.00.pth": (lambda path: torch.save(weights(TiedNet()), path), "such as consolidated.00.pth"),
    "pytorch_model.bin": (lambda path: path.write_bytes(b"lmgg\x01\0\0\0"), "in another format"),
    "adapter_model.bin": (
        lambda path: torch.save(TiedNet(), path, _use_new_zipfile_serialization=False),
        "would run code",
    ),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_a_valid_folder_in_another_format_is_not_called_damaged(tmp_path, name):
    write, message = OTHER_FORMATS[name]
    write(tmp_path / name)
    found = cli("inspect" if "/" in name else "verify", tmp_path, status=2)  # verify looks into subfolders
    assert found["kind"] != "DamagedError" and message in found["error"]
