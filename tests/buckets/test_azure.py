"""Against Azurite, Microsoft's emulator, on loopback. `make test-azure` installs it."""

import base64
import os
import shutil
import subprocess

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.buckets.test_calls import large
from tests.support.cli import cli
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import free_port, run
from tests.support.scripts import script

pytestmark = pytest.mark.skipif(not shutil.which("azurite-blob"), reason="run by `make test-azure`")
KEY = base64.b64encode(b"dummy-key").decode()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    command += ["--skipApiVersionCheck", "--location", tmp_path_factory.mktemp("azurite")]
    accounts = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{KEY}"}
    with subprocess.Popen(command, env=accounts, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("successfully listens" in line for line in server.stdout)
            yield {"AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/dummy", "AZURE_STORAGE_ACCOUNT_KEY": KEY}
        finally:
            server.kill()


@pytest.fixture
def container(settings, monkeypatch):
    from azure.storage.blob import ContainerClient

    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    account = {"account_name": "dummy", "account_key": KEY}
    client = ContainerClient(settings["AZURE_STORAGE_ENDPOINT"], "runs", credential=account)
    client.create_container()
    yield client
    client.delete_container()


def test_an_export_is_saved_overwritten_and_downloaded(container, tmp_path):
    dts.save_model(llama(1), "az://runs/model", max_shard_size="9KB")
    report = dts.save_model(llama(2), "az://runs/model")
    assert sorted(container.list_blob_names()) == sorted(f"model/{name}" for name in report.files)
    for name in report.files:
        (tmp_path / name).write_bytes(container.download_blob(f"model/{name}").readall())
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))
    assert cli("verify", "az://runs/model")["checksums"]


def test_a_file_of_several_parts(container):
    dts.save_model(large(1), "az://runs/model")
    model = large(2)
    dts.load_model(model, "az://runs/model")
    assert_same(weights(model), weights(large(1)))


def test_a_run_rotates_and_resumes(container, settings):
    def work(seed):
        os.environ.update(settings)
        live = script("fsdp2", seed=seed)
        with dts.Checkpointer("az://runs/run", live.state(), keep=1, background=True) as checkpointer:
            for step in range(checkpointer.resume().step, 2):
                live.train([step])
                checkpointer.save(step + 1)
        return live.train([2, 3])

    assert run(lambda rank: work(0)) == run(lambda rank: work(1))
    assert {name.split("/")[1] for name in container.list_blob_names()} == {"checkpoint-2"}


def test_a_missing_container_and_a_wrong_key(container, monkeypatch):
    with pytest.raises(dts.TiedSaveError, match="The bucket does not exist"):
        dts.save_model(llama(), "az://absent/model")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"wrong").decode())
    with pytest.raises(dts.TiedSaveError, match="credentials"):
        dts.save_model(llama(), "az://runs/model")
